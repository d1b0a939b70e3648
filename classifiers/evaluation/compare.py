"""Compares the evaluations of two runs: image by image, by custom metrics, and by settings."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.evaluation.testing import flatten_results_dict

from classifiers.evaluation.custom_metrics import custom_metrics, is_number
from classifiers.evaluation.settings import differing_settings
from classifiers.tasks import DEFAULT_TASK, task_type
from classifiers.tasks.metrics import format_number
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import read_csv
from classifiers.utils.validation import parse_json

_CUSTOM_METRICS_SHOWN = 30


@dataclass(frozen=True)
class _Description:
    """The entries of eval.json that say what was scored."""

    task: str = DEFAULT_TASK
    root: str | None = None
    weights: str | None = None


class _Evaluation(NamedTuple):
    """What a run's folder holds about its latest evaluation."""

    task: str
    scores: dict[str, float]  # every number in eval.json, by its flattened name
    custom_names: list[str]
    outcomes: Any  # from `Predictions.read_outcomes`; None without predictions.csv


def _read_evaluation(run: Path) -> _Evaluation:
    try:
        content = (run / "eval.json").read_bytes()
        description = parse_json(_Description, content, "eval.json")
        results = parse_json(dict[str, object], content, "eval.json")
        kind = task_type(description.task).predictions_type
        scores = {k: v for k, v in flatten_results_dict(results).items() if is_number(v)}
        custom_names, outcomes = list(custom_metrics(results, kind)), None
        # A custom evaluator on its own writes no predictions.csv.
        if not custom_names or (run / "predictions.csv").exists():
            root = os.path.join(description.root or "", "")
            rows = {
                row["path"].removeprefix(root): row for row in read_csv(run / "predictions.csv")
            }
            outcomes = kind.read_outcomes(rows, results)
        return _Evaluation(description.task, scores, custom_names, outcomes)
    except (OSError, ValueError, KeyError, RecursionError) as error:
        raise UserError(
            f"{run} holds no evaluation to compare ({error}). Give a run's output folder, with its "
            "eval.json and predictions.csv."
        ) from error


def compare_runs(run_a: Path, run_b: Path) -> dict[str, Any]:
    """Compares two runs on the images that both scored under the same label.

    Returns:
        What `classifiers compare --json` writes. If either run has custom metrics, the entry
        `custom_metrics` has both runs' values. If either has no predictions.csv because it used
        only a custom evaluator, the entries about images are left out.

    Raises:
        UserError: a folder holds no evaluation, or the runs differ in task or share no image.
    """
    a, b = _read_evaluation(run_a), _read_evaluation(run_b)
    require(
        a.task == b.task,
        f"The runs cannot be compared, because their tasks differ: {a.task} and {b.task}.",
    )
    kind, result = task_type(a.task).predictions_type, {}
    if a.outcomes is not None and b.outcomes is not None:
        result = kind.compare(a.outcomes, b.outcomes)
    result["task"] = a.task
    for name in kind.COMPARED_TITLES:
        for side, evaluation in (("a", a), ("b", b)):
            if name in evaluation.scores:
                result[f"{name}_{side}"] = evaluation.scores[name]
    if names := dict.fromkeys(a.custom_names + b.custom_names):
        result["custom_metrics"] = {n: {"a": a.scores.get(n), "b": b.scores.get(n)} for n in names}
    has_configs = all((run / "config.yaml").is_file() for run in (run_a, run_b))
    return result | {"config": differing_settings(run_a, run_b) if has_configs else None}


def describe_comparison(result: dict[str, Any], run_a: Path, run_b: Path) -> str:
    """Formats the result of `compare_runs` for the console."""
    if result.keys() & {"num_images", "outputs"}:
        kind = task_type(result["task"]).predictions_type
        lines = list(kind.describe_comparison(result, [_title(run_a), _title(run_b)]))
        lines.append(
            "The test allows for the choice of images, but not for the effect of the training seed."
        )
    else:
        lines = [f"A  {_title(run_a)}", f"B  {_title(run_b)}"]
        lines.append(
            "The images are not compared, because a run has no predictions.csv. To get one, list "
            "ClassificationAcc beside your own evaluator in dataloader.evaluator."
        )
    if metrics := result.get("custom_metrics"):
        lines += ["", "Custom metrics, A -> B (each on all of its run's images):"]
        lines += _describe_custom_metrics(metrics)
    config = result["config"]
    no_changes = "A config.yaml is missing." if config is None else "The configs are the same."
    lines += ["", "Config, A -> B:" if config else no_changes]
    lines += [f"  {key}: {old!r} -> {new!r}" for key, (old, new) in (config or {}).items()]
    return "\n".join(lines)


def _title(run: Path) -> str:
    """Also names the scored weights, since after `--eval-only` they need not be the run's last."""
    weights = parse_json(_Description, (run / "eval.json").read_bytes(), "eval.json").weights
    return f"{run} (scoring {weights})" if weights else str(run)


def _describe_custom_metrics(metrics: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, values in list(metrics.items())[:_CUSTOM_METRICS_SHOWN]:
        a, b = values["a"], values["b"]
        old, new = ("none" if value is None else format_number(value) for value in (a, b))
        change = "" if a is None or b is None else f" ({'+' * (b >= a)}{format_number(b - a)})"
        yield f"  {name}: {old} -> {new}{change}"
    if len(metrics) > _CUSTOM_METRICS_SHOWN:
        yield f"  and {len(metrics) - _CUSTOM_METRICS_SHOWN:,} more, which --json lists"
