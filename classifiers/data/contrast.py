"""Noticing that images of more than 8 bits would lose their contrast."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from classifiers.data.images import general, open_picture
from classifiers.data.images.deep import OWN_RANGE, IntensityRange, Levels
from classifiers.data.images.picture import DeepPicture
from classifiers.data.sources import ImageSource

logger = logging.getLogger(__name__)
_SAMPLES = 32
_KEY = "dataloader.intensity_range"


def contrast_warning(images: Sequence[Levels], stated: IntensityRange) -> str | None:
    """`images` are the deep ones of a dataset, shown in the range `stated`."""
    images = [levels for levels in images if levels.low < levels.high]
    if not images or stated == OWN_RANGE:
        return None
    low, high = min(levels.low for levels in images), max(levels.high for levels in images)
    black, white = images[0].black, images[0].white
    contrast = float(np.median([levels.contrast for levels in images]))
    is_clipped = np.mean([not black <= levels.median <= white for levels in images]) > 0.5
    shown = f"are shown from {black:g} to {white:g}"
    if len({(levels.black, levels.white) for levels in images}) > 1:
        fault = "each gets a range that is guessed from its own values"
    elif is_clipped and (not stated or np.median([levels.median for levels in images]) > white):
        fault = f"{shown}, which cuts most of them off"
    elif contrast < 1 / 16 or (not stated and high - low < 0.26 * (white - black)):  # 14 bits
        fault = f"{shown}, which leaves a typical one {round(255 * contrast)} of 255 grey levels"
    else:
        return None
    return (
        f"Images of more than 8 bits hold values from about {low:g} to {high:g}, but {fault}. "
        f"Set {_KEY}=[LOW,HIGH] to the values for black and white, or {_KEY}={OWN_RANGE} for "
        "each image's own."
    )


def warn_of_lost_contrast(dataset: Any) -> str | None:
    """From an even sample, of which only the deep images are decoded."""
    if not isinstance(dataset, ImageSource):
        return None
    found, stated = [], dataset.range_in_use
    for index in range(0, len(dataset), -(-len(dataset) // _SAMPLES)):
        with contextlib.suppress(OSError, NotImplementedError):
            if general.is_deep(data := dataset.read(index)):
                picture = open_picture(data).ranged(stated)
                found += [picture.view.levels()] if isinstance(picture, DeepPicture) else []
    if warning := contrast_warning(found, stated):
        logger.warning(warning)
    return warning
