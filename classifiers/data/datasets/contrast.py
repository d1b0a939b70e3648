"""Warns when the configured intensity range clips the images or leaves them little contrast."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from classifiers.data.datasets.intensity import sample_extents
from classifiers.runtime.images.deep import IntensityRange, Levels
from classifiers.runtime.images.extent import Extent

logger = logging.getLogger(__name__)


def contrast_warning(images: Sequence[Levels | Extent], stated: IntensityRange) -> str | None:
    """Returns a warning if the range `stated` does not suit `images`, and otherwise None.

    `images` holds the statistics of images of more than 8 bits. Without a stated range there is
    nothing to warn of, because training then chooses one from the data.
    """
    if not images or not isinstance(stated, tuple):
        return None
    low, high = min(image.low for image in images), max(image.high for image in images)
    black, white = stated
    if np.median([image.median for image in images]) > white:
        fault = "cuts most of them off"
    elif low < high and min(high, white) - max(low, black) < (white - black) / 15:
        fault = "leaves them few grey levels"
    else:
        return None
    return (
        f"Images of more than 8 bits hold values from about {low:g} to {high:g}, so "
        f"dataloader.intensity_range=[{black:g},{white:g}] {fault}. Without that key, training "
        "takes the range from the data."
    )


def warn_of_lost_contrast(dataset: Any) -> str | None:
    """Logs and returns the `contrast_warning` for a sample of the dataset's images, if any."""
    stated = getattr(dataset, "range_in_use", None)
    images = list(sample_extents(dataset).values()) if isinstance(stated, tuple) else []
    if warning := contrast_warning(images, stated):
        logger.warning(warning)
    return warning
