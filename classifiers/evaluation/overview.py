"""The table that `compare` ends with: each run's main score, speed and size."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from classifiers.evaluation.custom_metrics import is_number
from classifiers.tasks import DEFAULT_TASK, task_type
from classifiers.utils.validation import parse_json


def main_score(run: Path) -> dict[str, Any]:
    """Reads the task's main metric from a run's eval.json. A custom evaluator may give none."""
    results = parse_json(dict[str, object], (run / "eval.json").read_bytes(), "eval.json")
    task = task_type(results.get("task", DEFAULT_TASK))
    score, count = (
        value if is_number(value := results.get(key)) else None
        for key in (task.best_metric, "num_images")
    )
    return {"task": task.name, "metric": task.best_metric, "score": score, "num_images": count}


def describe_runs(rows: Sequence[Mapping[str, Any]], has_scores: bool) -> str:
    """Formats the runs as a table. Scores are left out if the runs predict different outputs."""
    kind, metric = task_type(rows[0]["task"]).predictions_type, rows[0]["metric"]
    table = [["run", "network", kind.TITLES[metric], "images", "ms an image", "MB"]]
    for row in rows:
        figures = (("num_images", ",.0f"), ("latency_ms", ",.1f"), ("megabytes", ",.1f"))
        cells = ["–" if row[key] is None else format(row[key], form) for key, form in figures]
        table.append(
            [row["run"], row["network"] or "–", kind.format_score(metric, row["score"]), *cells]
        )
    if not has_scores:
        table = [line[:2] + line[3:] for line in table]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = [
        "  ".join(
            format(cell, f"{side}{width}") for cell, side, width in zip(line, "<<>>>>", widths)
        )
        for line in table
    ]
    note = (
        "Each score covers its own run's images. Times are of the network alone, on this machine."
    )
    return "\n".join([*lines, note])
