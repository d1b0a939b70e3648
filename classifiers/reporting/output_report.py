"""The report's charts and galleries for each of a model's outputs."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from classifiers.checkpoint import Calibration
from classifiers.reporting import charts
from classifiers.reporting.aim_report import OperatingPoint, describe_aim
from classifiers.reporting.mistakes import EXPLAINED, describe_mistakes
from classifiers.tasks import Predictions

_FEW_CLASSES = 10  # the page has this many colours
_OUTPUTS_SHOWN = 50
# How many mistakes an output shows, and how many of those get a heatmap.
_ALONE, _AMONG_SEVERAL = (24, EXPLAINED), (12, 3)
_SHARES: dict[str, Any] = dict(y_format="{:.0%}", unit=True)


def describe_outputs(
    whole: Predictions, dataset: Any, model: nn.Module | None, calibration: Calibration | None
) -> list[dict[str, Any]]:
    """Returns the values that the macros of `output.html` take, for each output."""
    outputs = whole.outputs()[:_OUTPUTS_SHOWN]
    num_shown, num_explained = _ALONE if len(outputs) == 1 else _AMONG_SEVERAL
    described = []
    for name, predictions, logits in outputs:
        disputed = predictions.most_disputed()[:num_shown]
        wrong = disputed[~predictions.correct[disputed]].tolist()
        aim = describe_aim(predictions, calibration and calibration.part(logits), dataset)
        points, bins = aim["points"] if aim else [], predictions.reliability()
        series = {"model": [row[:2] for row in bins], "perfect": [(0.0, 0.0), (1.0, 1.0)]}
        reliability = charts.line_chart(
            "Reliability", "confidence", series, y_label="share that came true", **_SHARES
        )
        mistakes = describe_mistakes(
            predictions, wrong, dataset, model, logits.start, num_explained
        )
        described.append(
            {
                "name": name,
                "predictions": predictions,
                "sections": predictions.report_sections(),
                "aim": aim,
                "aim_curves": _class_curves(predictions, points[:_FEW_CLASSES], only_marked=True),
                "class_curves": _class_curves(predictions, points),
                "reliability": reliability if bins else None,
                "bin_sizes": [size for _, _, size in bins],
                "mistakes": mistakes,
                "mistakes_unfolded": num_explained,
            }
        )
    return described


def _class_curves(
    predictions: Predictions, points: Sequence[OperatingPoint], only_marked: bool = False
) -> list[charts.Chart]:
    """Returns the ROC and precision-recall charts, which share a legend; none for many classes."""
    if len(predictions.rankings) > _FEW_CLASSES and not only_marked:
        return []
    ranked = {
        predictions.name(n): r for n, r in predictions.rankings.items() if r.roc_auc is not None
    }
    if only_marked:
        ranked = {point.name: ranked[point.name] for point in points if point.name in ranked}
    on_roc = {p.name: (p.false_positive_rate.value, p.recall.value) for p in points}
    on_precision = {p.name: (p.recall.value, p.precision.value) for p in points}
    roc = {name: ranking.roc_curve() for name, ranking in ranked.items()}
    precision = {name: ranking.precision_recall_curve() for name, ranking in ranked.items()}
    curves = [
        charts.line_chart(
            "ROC", "false positive rate", roc, y_label="recall", marks=on_roc, **_SHARES
        ),
        charts.line_chart(
            "Precision-recall",
            "recall",
            precision,
            y_label="precision",
            marks=on_precision,
            **_SHARES,
        ),
    ]
    return [chart for chart in curves if chart]
