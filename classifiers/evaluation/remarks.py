"""Describes an evaluation's results in words, for the log and the progress line."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from classifiers.evaluation.custom_metrics import describe_custom_metrics, has_builtin_metrics
from classifiers.tasks import Predictions

_OUTPUTS_IN_LOG = 20


def describe_scores(results: Mapping[str, Any], kind: type[Predictions]) -> str:
    """Returns a line with the task's first two metrics, the loss, and the first custom metrics."""
    custom = describe_custom_metrics(results, kind)
    if not has_builtin_metrics(results, kind):
        return ", ".join(custom) or str(results)

    def scores(prefix: str) -> str:
        return f"{kind.headline(results, prefix)}, loss {results[prefix + 'loss']:.4f}"

    text = f"{', '.join([scores(''), *custom])} on {results['num_images']:,} images"
    if results["num_unreadable"]:
        text += f" ({results['num_unreadable']:,} more are unreadable)"
    return text + (f"; EMA weights: {scores('ema_')}" if "ema_loss" in results else "")


def describe_outputs(results: Mapping[str, Any], kind: type[Predictions]) -> list[str]:
    """Returns a line for each output, if the model has several."""
    headlines = kind.output_headlines(results) if has_builtin_metrics(results, kind) else {}
    lines = [f"  {name}: {text}" for name, text in headlines.items()]
    if len(lines) > _OUTPUTS_IN_LOG:
        lines[_OUTPUTS_IN_LOG:] = [f"  and {len(lines) - _OUTPUTS_IN_LOG:,} more in eval.json"]
    return lines


def progress_figures(
    results: Mapping[str, Any], kind: type[Predictions], best_metric: str
) -> list[str]:
    """Returns the scores for the progress line. A custom `best_metric` is always among them."""
    if not has_builtin_metrics(results, kind):
        # The progress line already shows a custom `loss`, as the validation loss.
        others = {
            name: value for name, value in results.items() if name not in ("loss", "ema_loss")
        }
        return describe_custom_metrics(others, kind, first=best_metric)
    titles = kind.PROGRESS_TITLES.items()
    builtin = [
        f"{title} {kind.format_score(name, results[name])}"
        for name, title in titles
        if math.isfinite(results[name])
    ]
    return builtin + describe_custom_metrics(results, kind, first=best_metric)


def overlap_remarks(counts: Mapping[str, Any]) -> Iterator[str]:
    """Says how the scored images overlap with the training images, from the counts in eval.json."""
    if count := counts.get("num_left_out"):
        yield f"{count:,} more left out, since the model was trained on them"
    if count := counts.get("num_trained_on"):
        yield f"{count:,} are training images, so the scores are too good"
    if count := counts.get("num_divided_groups"):
        yield f"{count:,} of their groups also have training images, so new groups may score lower"
