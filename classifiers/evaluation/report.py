"""`report.html` and `suspects.csv`."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from classifiers.checkpoint import ModelCard
from classifiers.data.loader import Loader
from classifiers.data.splits import Split
from classifiers.evaluation import charts
from classifiers.evaluation.metrics import confusions, reliability
from classifiers.evaluation.mistakes import EXPLAINED, describe_mistakes
from classifiers.evaluation.predictions import Scored
from classifiers.evaluation.preview import View, views_of
from classifiers.files import atomic_write, write_csv
from classifiers.pages import write_page

logger = logging.getLogger(__name__)
_VIEWS_SHOWN = 6
_FEW_CLASSES = 10  # the page has as many colours, and a phone has room for such a matrix
_MAX_MATRIX_CLASSES, _PAIRS_SHOWN, _IMAGES_SHOWN, _CLASSES_SHOWN = 20, 25, 24, 1000
_SHARES: dict[str, Any] = dict(y_format="{:.0%}", unit=True)


def write_report(
    folder: Path,
    results: dict[str, Any],
    metrics: Sequence[dict[str, float]],
    found: Scored | None,
    dataset: Any,
    seen: dict[str, list[View]] | None = None,
    model: nn.Module | None = None,
) -> Path:
    """`results` is the content of eval.json, and `metrics` the lines of metrics.json. `seen`
    has the `few_views` of training and of evaluation. `model` gives the heatmaps."""
    values: dict[str, Any] = dict(
        results=results,
        curves=_curves(metrics) if len(metrics) > 1 else [],
        found=found,
        box=charts,
    )
    values |= dict(seen=seen or {}, words=class_in_words)
    if found:
        ranking = found.most_disputed()
        write_suspects(folder / "suspects.csv", found, ranking)
        bins = reliability(found)
        series = {"model": [row[:2] for row in bins], "perfect": [(0.0, 0.0), (1.0, 1.0)]}
        worst = sorted(
            results["per_class"].items(), key=lambda item: (not item[1]["support"], item[1]["f1"])
        )
        wrong = [row for row in ranking[:_IMAGES_SHOWN] if not found.correct[row]]
        is_single = found.labels.ndim == 1
        values |= (_confusion(found) if is_single else {}) | dict(
            is_single=is_single,
            reliability=charts.line_chart(
                "Reliability", "confidence", series, y_label="share that came true", **_SHARES
            ),
            class_curves=_class_curves(found),
            bin_sizes=[size for _, _, size in bins],
            summary=found.summary(),
            classes=worst[:_CLASSES_SHOWN],
            mistakes=describe_mistakes(found, wrong, dataset, model),
            mistakes_unfolded=EXPLAINED,
        )
    write_page(folder / "report.html", "report.html", **values)
    return folder / "report.html"


def few_views(split: Split, card: ModelCard, model: Any = None) -> list[View]:
    """None of another's loader, which would lose its place."""
    try:
        is_ours = isinstance(split.loader, Loader)
        return views_of(split, card, _VIEWS_SHOWN, model) if is_ours else []
    except Exception as error:  # of the user's own code, and no reason to lose a finished run
        logger.debug(f"The report cannot show what the network sees: {error}")
        return []


def class_in_words(name: str) -> str:
    """A WordNet id, such as ImageNet's n01440764, with its meaning beside it."""
    meaning = _wordnet().get(name) if re.fullmatch(r"n\d{8}", name) else None
    return f"{name} {meaning.partition(',')[0]}" if meaning else name


@functools.cache
def _wordnet() -> Any:
    from timm.data import ImageNetInfo

    subsets: list[Any] = [ImageNetInfo(name) for name in ("imagenet-1k", "imagenet-22k")]
    return {k: v for subset in subsets for k, v in subset.label_descriptions(as_dict=True).items()}


def write_suspects(path: Path, found: Scored, ranking: np.ndarray) -> None:
    header = ["path", "label", "prediction", "confidence", "label_probability", "trained_on"]
    probability = found.label_probability
    rows = (
        (
            *found.row(n),
            f"{probability[n]:.6f}",
            "" if found.trained_on is None else bool(found.trained_on[n]),
        )
        for n in ranking.tolist()
    )
    with atomic_write(path, text=True) as file:
        write_csv(file, header, rows)


def _curves(metrics: Sequence[dict[str, float]]) -> list[charts.Chart]:
    def series(**keys: str) -> dict[str, charts.Points]:
        return {
            name: [(line["iteration"] + 1, line[key]) for line in metrics if key in line]
            for name, key in keys.items()
        }

    losses = series(training="total_loss", validation="val_loss", EMA="ema_val_loss")
    accuracies = series(
        **{"top-1": "accuracy", "top-5": "top5_accuracy", "EMA top-1": "ema_accuracy"}
    )
    precision = "mean_average_precision"
    scores = series(mAP=precision, F1="f1_macro", EMA=f"ema_{precision}")
    curves = [
        charts.line_chart("Loss", "iteration", losses, clip=True),
        charts.line_chart("Validation accuracy", "iteration", accuracies, "{:.0%}")
        or charts.line_chart("Validation scores", "iteration", scores, "{:.0%}"),
        charts.line_chart("Learning rate", "iteration", series(lr="lr")),
    ]
    return [chart for chart in curves if chart]


def _class_curves(found: Scored) -> list[charts.Chart]:
    """None for many classes. Both charts have the same lines, so that they share a legend."""
    if len(found.rankings) > _FEW_CLASSES:
        return []
    ranked = {found.name(n): r for n, r in found.rankings.items() if r.roc_auc is not None}
    roc = {name: ranking.roc_curve() for name, ranking in ranked.items()}
    precision = {name: ranking.precision_recall_curve() for name, ranking in ranked.items()}
    curves = [
        charts.line_chart("ROC", "false positive rate", roc, y_label="recall", **_SHARES),
        charts.line_chart("Precision-recall", "recall", precision, y_label="precision", **_SHARES),
    ]
    return [chart for chart in curves if chart]


def _confusion(found: Scored) -> dict[str, Any]:
    """The most confused pairs, and a matrix unless there are many classes."""
    pairs, support = confusions(found), np.bincount(found.labels)
    used = sorted({label for pair in pairs for label in pair[:2]})
    wrong = [pair for pair in pairs if pair[0] != pair[1]][:_PAIRS_SHOWN]
    named = [(found.name(a), found.name(b), n, n / support[a]) for a, b, n in wrong]
    if len(used) > _MAX_MATRIX_CLASSES:
        return {"matrix": None, "pairs": named}
    counts = {pair[:2]: pair[2] for pair in pairs}
    rows = [
        (found.name(a), [(n := counts.get((a, b), 0), n / support[a], a == b) for b in used])
        for a in np.flatnonzero(support).tolist()
    ]
    columns, is_small = list(map(found.name, used)), len(used) <= _FEW_CLASSES
    return {"matrix": {"columns": columns, "rows": rows, "is_small": is_small}, "pairs": named}
