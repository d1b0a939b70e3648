"""Finds the metrics that a user's evaluator has added to an evaluation's results."""

import itertools
from collections.abc import Mapping
from typing import Any

from detectron2.evaluation.testing import flatten_results_dict

from classifiers.tasks import Predictions
from classifiers.tasks.metrics import format_number

MAX_IN_A_LINE = 4
# The entries of eval.json that describe an evaluation rather than score it.
_DESCRIPTIVE_KEYS = frozenset(
    {
        *("weights", "iteration", "dataset", "root", "task", "calibration", "flip_averaging"),
        *("end_of_training", "selected_best", "test", "test_not_scored"),
        *("num_left_out", "num_trained_on", "num_divided_groups"),
    }
)


def has_builtin_metrics(results: Mapping[str, Any], kind: type[Predictions]) -> bool:
    """Whether the results hold all that `ClassificationAcc` gives for a task."""
    return {*kind.TITLES, "loss", "num_images", "num_unreadable"} - kind.OPTIONAL <= results.keys()


def custom_entries(results: Mapping[str, Any], kind: type[Predictions]) -> dict[str, Any]:
    """Returns what a user's evaluator put in `results`, which may be the content of eval.json.

    Nested results get names such as `group/metric`, as in metrics.json. If `ClassificationAcc`
    took no part, then a built-in name such as `accuracy` is the user's own metric.
    """
    excluded = set(_DESCRIPTIVE_KEYS)
    if kind.detail_keys()[0] in results:
        excluded |= set(kind.detail_keys())
    if has_builtin_metrics(results, kind):
        excluded |= {"num_images", "num_unreadable"}
        excluded |= {prefix + name for name in (*kind.TITLES, "loss") for prefix in ("", "ema_")}
    return flatten_results_dict({k: v for k, v in results.items() if k not in excluded})


def custom_metrics(results: Mapping[str, Any], kind: type[Predictions]) -> dict[str, float]:
    """Returns the `custom_entries` that are numbers."""
    return {k: value for k, value in custom_entries(results, kind).items() if is_number(value)}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def describe_custom_metrics(
    results: Mapping[str, Any], kind: type[Predictions], first: str | None = None
) -> list[str]:
    """Returns `name value` for as many custom metrics as fit in a line, starting with `first`."""
    metrics = custom_metrics(results, kind)
    names = sorted(metrics, key=lambda name: name != first)
    shown = (n for n in names if n == first or not (n.startswith("ema_") and n[4:] in metrics))
    return [f"{n} {format_number(metrics[n])}" for n in itertools.islice(shown, MAX_IN_A_LINE)]
