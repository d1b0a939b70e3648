"""The worst mistakes, as the report shows them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from classifiers.data import ImageSource
from classifiers.data.sources.files import LooseImages
from classifiers.data.workers import keep_random_state
from classifiers.evaluation.heatmaps import explain, overlay
from classifiers.evaluation.predictions import Scored
from classifiers.pages import THUMBNAIL_SIDE, data_uri, thumbnail

logger = logging.getLogger(__name__)
EXPLAINED = 6  # each costs a pass forward and back


def describe_mistakes(
    found: Scored, rows: Sequence[int], dataset: Any, model: nn.Module | None
) -> list[dict[str, Any]]:
    """With the `model` that was scored, the first few get a heatmap."""
    mistakes = [_mistake(found, row, dataset) for row in rows]
    for row, mistake in zip(rows[:EXPLAINED], mistakes):
        if model is not None and isinstance(dataset, ImageSource) and not found.is_broken[row]:
            target = found.mistaken_class(row)
            mistake["heatmap"] = _heatmap(model, dataset, int(found.indices[row]), target)
            mistake["explained"] = found.name(target)
    return mistakes


def _mistake(found: Scored, row: int, dataset: Any) -> dict[str, Any]:
    path, label, prediction, _ = found.row(row)
    if isinstance(dataset, ImageSource):
        picture = thumbnail(dataset, int(found.indices[row]))
    else:
        picture = thumbnail(LooseImages(path), 0) if Path(path).is_file() else "data:,"
    return {
        "thumbnail": picture,
        "heatmap": None,
        "path": path,
        "label": label or "none",
        "prediction": prediction or "none",
        "confidence": float(found.confidence[row]),
        "trained_on": found.trained_on is not None and found.trained_on[row],
    }


def _heatmap(model: nn.Module, dataset: ImageSource, index: int, target: int) -> str | None:
    try:
        picture, stated = dataset.open(index), dataset.range_in_use
        with keep_random_state():
            heat = explain(model, picture, dataset.transform, target, THUMBNAIL_SIDE)
        shown = picture.ranged(stated) if stated else picture
        return data_uri(np.asarray(overlay(shown, heat, THUMBNAIL_SIDE)))
    except Exception as error:  # of the user's own network, and no reason to lose a finished run
        logger.debug(f"The report cannot show a heatmap: {error}")
        return None
