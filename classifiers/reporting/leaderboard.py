"""Adds the leaderboard of `auto` to a run's report, with a plot of score against latency."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from classifiers.outputs import run_output
from classifiers.reporting.html import render
from classifiers.tasks import Task
from classifiers.tasks.label_groups import round_step
from classifiers.utils.files import write_text

_PLACE = "<!-- leaderboard -->"  # in report.html. Users' text is escaped, so it cannot imitate it
LEFT, TOP, WIDTH, HEIGHT = 56, 12, 330, 200


def add_to_report(report: Path, rows: Sequence[dict[str, Any]], task: type[Task]) -> None:
    """Takes the rows of leaderboard.json, of which the first is the winner's."""
    kind, metric = task.predictions_type, task.best_metric
    section = render(
        "leaderboard.html",
        rows=rows,
        title=kind.TITLES[metric],
        show=lambda value: kind.format_score(metric, value),
        plot=_plot(rows),
        box={"left": LEFT, "top": TOP, "width": WIDTH, "height": HEIGHT},
    )
    write_text(run_output(report), report.read_text("utf-8").replace(_PLACE, section))


def _plot(rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Lays out a numbered dot for each scored row. Latency is on a logarithmic scale."""
    scores = [row["score" if row["status"] == "winner" else "first_score"] for row in rows]
    dots = [
        (n, row["latency_ms"], y)
        for n, (row, y) in enumerate(zip(rows, scores), 1)
        if y is not None
    ]
    if not dots:
        return None
    _, times, values = zip(*dots)
    left, right = math.log10(min(times)) - 0.2, math.log10(max(times)) + 0.2
    step = round_step(max(values) - min(values) or 0.05, 4)
    first, last = math.ceil(min(values) / step) - 1, math.ceil(max(values) / step - 1e-9)

    def x_at(milliseconds: float) -> float:
        return round(LEFT + WIDTH * (math.log10(milliseconds) - left) / (right - left), 1)

    def y_at(value: float) -> float:
        return round(TOP + HEIGHT * (last - value / step) / max(last - first, 1), 1)

    round_times = (digit * 10.0**power for power in range(-2, 6) for digit in (1, 2, 5))
    return {
        "dots": [(number, x_at(time), y_at(value)) for number, time, value in dots],
        "x_ticks": [(x_at(t), f"{t:g}") for t in round_times if left <= math.log10(t) <= right],
        "y_ticks": [(y_at(n * step), n * step) for n in range(first, last + 1)],
    }
