"""Prepares the report's gallery of mistakes, with thumbnails and heatmaps."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from classifiers.data import ImageSource
from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.data.loading.workers import keep_random_state
from classifiers.inference.heatmaps import explain, overlay
from classifiers.modeling.feature_maps import Layouts
from classifiers.reporting.html import THUMBNAIL_SIDE, data_uri, thumbnail
from classifiers.tasks.predictions.output import OutputPredictions

logger = logging.getLogger(__name__)
EXPLAINED = 6  # mistakes that get a heatmap; each costs a forward and a backward pass


def describe_mistakes(
    predictions: OutputPredictions,
    rows: Sequence[int],
    dataset: Any,
    model: nn.Module | None = None,
    first_logit: int = 0,
    num_explained: int = EXPLAINED,
) -> list[dict[str, Any]]:
    """Returns the template's values for each row. With a `model`, the first few get a heatmap.

    Args:
        first_logit: where the logits of this output start, among the model's.
    """
    mistakes = [_mistake(predictions, row, dataset) for row in rows]
    layouts: Layouts = {}
    for row, mistake in zip(rows[:num_explained], mistakes):
        if (
            model is not None
            and isinstance(dataset, ImageSource)
            and not predictions.is_broken[row]
        ):
            index, logit = int(predictions.indices[row]), predictions.explained_logit(row)
            mistake["heatmap"] = _heatmap(model, dataset, index, first_logit + logit, layouts)
            mistake["explained"] = predictions.name(logit)
    return mistakes


def _mistake(predictions: OutputPredictions, row: int, dataset: Any) -> dict[str, Any]:
    path = predictions.paths[row]
    if isinstance(dataset, ImageSource):
        picture = thumbnail(dataset, int(predictions.indices[row]))
    else:
        picture = thumbnail(LooseImages(path), 0) if Path(path).is_file() else "data:,"
    return {
        "thumbnail": picture,
        "heatmap": None,
        "path": path,
        **predictions.caption(row),
        "trained_on": predictions.trained_on is not None and predictions.trained_on[row],
    }


def _heatmap(
    model: nn.Module, dataset: ImageSource, index: int, target: int, layouts: Layouts
) -> str | None:
    try:
        picture, intensity_range = dataset.open(index), dataset.range_in_use
        with keep_random_state():
            heat = explain(
                model, picture, dataset.transform, target, THUMBNAIL_SIDE, layouts=layouts
            )
        shown = picture.ranged(intensity_range) if intensity_range else picture
        return data_uri(np.asarray(overlay(shown, heat, THUMBNAIL_SIDE)))
    except Exception as error:  # a custom network may fail here, which must not fail the run
        logger.debug(f"The report cannot show a heatmap: {error}")
        return None
