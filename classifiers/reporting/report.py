"""Writes a run's `report.html`, and `suspects.csv`, which ranks the labels most likely wrong."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from classifiers.checkpoint import Calibration, ModelCard
from classifiers.data.loading.loader import Loader
from classifiers.data.splits import Split
from classifiers.evaluation.custom_metrics import custom_entries, is_number
from classifiers.outputs import run_output
from classifiers.reporting import charts
from classifiers.reporting.html import write_page
from classifiers.reporting.output_report import describe_outputs
from classifiers.reporting.preview import View, views_of
from classifiers.tasks import DEFAULT_TASK, Predictions, task_type

logger = logging.getLogger(__name__)
_VIEWS_SHOWN = 6
_CUSTOM_ENTRIES_SHOWN, _CUSTOM_CURVES_SHOWN = 1000, 6


def write_report(
    folder: Path,
    results: dict[str, Any],
    metrics: Sequence[dict[str, float]],
    predictions: Predictions | None,
    dataset: Any,
    views: dict[str, list[View]] | None = None,
    model: nn.Module | None = None,
    calibration: Calibration | None = None,
) -> Path:
    """Writes the report into `folder`, and returns its path.

    Args:
        results: the content of eval.json.
        metrics: the lines of metrics.json.
        predictions: None if only a custom evaluator was used, or none.
        views: the `few_views` of training and of evaluation.
        model: the evaluated model, for the heatmaps.
    """
    kind = task_type(results.get("task", DEFAULT_TASK)).predictions_type
    kind = type(predictions) if predictions else kind
    custom, test = custom_entries(results, kind), results.get("test")
    custom_test = custom_entries(test, kind) if isinstance(test, dict) else {}
    values: dict[str, Any] = dict(
        results=results,
        predictions=predictions,
        custom=list(custom.items())[:_CUSTOM_ENTRIES_SHOWN],
        custom_test=list(custom_test.items())[:_CUSTOM_ENTRIES_SHOWN],
        curves=_training_curves(metrics, kind, custom) if len(metrics) > 1 else [],
        custom_curves=_custom_curves(metrics, custom),
        box=charts,
        seen=views or {},
        words=class_in_words,
        outputs=[],
    )
    if predictions:
        predictions.write_suspects(run_output(folder / "suspects.csv"))
        values["summary"] = predictions.summary()
        values["outputs"] = describe_outputs(predictions, dataset, model, calibration)
    write_page(run_output(folder / "report.html"), "report.html", **values)
    return folder / "report.html"


def few_views(split: Split, card: ModelCard, model: Any = None) -> list[View]:
    """Returns a few images as the network sees them. A custom loader gives none, because
    reading from it would change its position."""
    try:
        is_builtin = isinstance(split.loader, Loader)
        return views_of(split, card, _VIEWS_SHOWN, model) if is_builtin else []
    except Exception as error:  # the user's code may fail here, which must not fail the run
        logger.debug(f"The report cannot show what the network sees: {error}")
        return []


def class_in_words(name: str) -> str:
    """Appends its meaning to a WordNet id, such as ImageNet's n01440764."""
    meaning = _wordnet().get(name) if re.fullmatch(r"n\d{8}", name) else None
    return f"{name} {meaning.partition(',')[0]}" if meaning else name


@functools.cache
def _wordnet() -> Any:
    from timm.data import ImageNetInfo

    subsets: list[Any] = [ImageNetInfo(name) for name in ("imagenet-1k", "imagenet-22k")]
    return {k: v for subset in subsets for k, v in subset.label_descriptions(as_dict=True).items()}


def _series(
    metrics: Sequence[dict[str, float]], titles: dict[str, str]
) -> dict[str, charts.Points]:
    """Returns, by its title, the values of each metric over the iterations."""
    return {
        title: [(line["iteration"] + 1, line[name]) for line in metrics if name in line]
        for name, title in titles.items()
    }


def _training_curves(
    metrics: Sequence[dict[str, float]], kind: type[Predictions], custom: dict[str, Any]
) -> list[charts.Chart]:
    losses = {"total_loss": "training", "val_loss": "validation", "ema_val_loss": "EMA"}
    scores = {name: title for name, title in kind.CURVE_TITLES.items() if name not in custom}
    scores_title = kind.REPORT_WORDS["curve_title"]
    y_format = "{:,.6g}" if scores.keys() & kind.PLAIN_NUMBERS else "{:.0%}"
    curves = [
        charts.line_chart("Loss", "iteration", _series(metrics, losses), clip=True),
        charts.line_chart(scores_title, "iteration", _series(metrics, scores), y_format),
        charts.line_chart("Learning rate", "iteration", _series(metrics, {"lr": "lr"})),
    ]
    return [chart for chart in curves if chart]


def _custom_curves(
    metrics: Sequence[dict[str, float]], custom: dict[str, Any]
) -> list[charts.Chart]:
    """Charts the first few custom metrics that were evaluated more than once.

    A chart's axis starts at 0, so a metric with negative values gets no chart.
    """
    names = [name for name in custom if is_number(custom[name]) and not name.startswith("ema_")]
    curves = []
    for name in names[:_CUSTOM_CURVES_SHOWN]:
        series = _series(metrics, {name: "validation", f"ema_{name}": "EMA"})
        is_positive = all(value >= 0 for points in series.values() for _, value in points)
        if len(series["validation"]) > 1 and is_positive:
            curves.append(charts.line_chart(name, "iteration", series))
    return [chart for chart in curves if chart]
