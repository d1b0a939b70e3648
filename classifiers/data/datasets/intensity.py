"""Chooses and checks the values that mean black and white in images of more than 8 bits.

A file rarely states its range: 12-bit data, for example, is usually stored in 16 bits. Training
therefore takes the range from its data. If a model has no range, an image whose values leave the
range in doubt is refused.
"""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.images import open_picture
from classifiers.runtime.images import general
from classifiers.runtime.images.deep import OWN_RANGE, IntensityRange, Span
from classifiers.runtime.images.dicom_file import is_dicom
from classifiers.runtime.images.extent import OVERSHOOT, WHITES, Extent, check_extent
from classifiers.runtime.images.picture import DeepPicture
from classifiers.utils.errors import require

_NAMES_SEARCHED, _FILES_READ, _IMAGES_DECODED = 20_000, 256, 64
_ENOUGH_TO_JUDGE = 8


def sample_extents(dataset: Any) -> dict[str, Extent]:
    """Returns the `Extent` of an even sample of the images of more than 8 bits, by path."""
    if not isinstance(dataset, ImageSource):
        return {}
    # Names only narrow the search, so that a few deep files among many JPEGs are found.
    indices = _spread(range(len(dataset)), _NAMES_SEARCHED)
    others = [n for n in indices if not dataset.path(n).lower().endswith((".jpg", ".jpeg"))]
    chosen = _spread(others or indices, _FILES_READ if others else _IMAGES_DECODED // 2)
    step = -(-len(chosen) // _IMAGES_DECODED)
    interleaved = [n for first in range(step) for n in chosen[first::step]]
    return dict(islice(_extents(dataset, interleaved), _IMAGES_DECODED))


def _spread(indices: Any, limit: int) -> list[int]:
    """Returns up to `limit` of `indices`, evenly spaced."""
    count = min(len(indices), limit)
    return [indices[n * len(indices) // count] for n in range(count)]


def _extents(dataset: ImageSource, indices: list[int]) -> Iterator[tuple[str, Extent]]:
    for index in indices:
        with contextlib.suppress(OSError, NotImplementedError):
            if is_dicom(data := dataset.read(index)) or general.is_deep(data):
                picture = open_picture(data)
                if isinstance(picture, DeepPicture):
                    yield dataset.path(index), Extent.of(picture.view)


def choose_range(extents: list[Extent], inherited: IntensityRange = None) -> IntensityRange:
    """Returns the intensity range for training on images with these extents.

    The range `inherited` from the initial weights is kept if it suits the images.
    """
    if not extents or inherited == OWN_RANGE:
        return inherited
    if any(e.is_unit_float and e.low < e.high for e in extents) and any(
        not e.is_float and e.high > OVERSHOOT for e in extents
    ):
        require(
            all(e.implied_white for e in extents),
            "Some images hold floats up to 1 and others whole numbers of an unknown depth, so no "
            "one range suits all. Convert them to one kind, or set "
            f"dataloader.intensity_range={OWN_RANGE} for each image's own range.",
        )
        return None  # each image is scaled by the range of its data type
    span = _range_of(extents)
    if isinstance(inherited, tuple):
        low, high = min(e.low for e in extents), max(e.high for e in extents)
        overlap = min(high, inherited[1]) - max(low, inherited[0])
        is_visible = overlap >= (inherited[1] - inherited[0]) / 4
        if is_visible and not any(e.contradicts(inherited) for e in extents):
            return inherited
    return None if _suit_their_own_windows(extents) else span


def _suit_their_own_windows(extents: list[Extent]) -> bool:
    """Whether the images are DICOM that mostly have windows, or that share no scale."""
    return all(e.is_dicom for e in extents) and (
        2 * sum(e.has_window for e in extents) >= len(extents)
        or len({e.depth for e in extents}) > 1
    )


def _range_of(extents: list[Extent]) -> Span:
    """Returns 0 to the white of a common bit depth, or a tighter range if little of it is used."""
    low, high = min(e.low for e in extents), max(e.high for e in extents)
    if all(e.implied_white == 4095 for e in extents):  # TIFFs that state their 12 bits
        return 0.0, 4095.0
    are_floats = all(e.is_float for e in extents)
    whites, slack = ((1, *WHITES), OVERSHOOT) if are_floats else (WHITES, 1)
    white = next((n for n in whites if high <= n * slack), None)
    if white and low >= white * (1 - slack) and (high - low >= white / 8 or low == high):
        return 0.0, float(white)
    margin = (high - low) / 10 or 1  # for the images outside the sample
    return low - margin, high + margin


def require_known_range(dataset: Any, key: str) -> None:
    """Checks a sample of the dataset's images against the model's intensity range.

    Args:
        key: the key with which the user can state a range, for the error message.

    Raises:
        UserError: if the images do not suit the range, or need one and the model has none.
    """
    extents, span = sample_extents(dataset), getattr(dataset, "range_in_use", None)
    for path, extent in extents.items():
        check_extent(path, extent, span, f"{key}=[{{}}]", f"{key}={OWN_RANGE}")
    # One image may be dark. If all of them are, they have fewer bits than the training images.
    if len(extents) >= _ENOUGH_TO_JUDGE and isinstance(span, tuple) and span[0] == 0:
        high = max(extent.high for extent in extents.values())
        require(
            high > span[1] / 15,
            f"The images of more than 8 bits reach only {high:g}, but the model was trained on "
            f"values up to {span[1]:g}. State their range with {key}=[LOW,HIGH], such as [0,4095] "
            "for 12-bit data.",
        )
