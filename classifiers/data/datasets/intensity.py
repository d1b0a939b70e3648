"""Chooses and checks the values that mean black and white in images of more than 8 bits.

A file rarely states its range: 12-bit data, for example, is usually stored in 16 bits. Training
therefore takes the range from its data. If a model has no range, an image whose values leave the
range in doubt is refused.
"""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.images import Picture, general, open_picture
from classifiers.data.images.deep import OWN_RANGE, DeepView, IntensityRange, Span
from classifiers.data.images.dicom import DicomView
from classifiers.data.images.dicom_file import is_dicom
from classifiers.data.images.picture import DeepPicture
from classifiers.utils.errors import UserError, require

_NAMES_SEARCHED, _FILES_READ, _IMAGES_DECODED = 20_000, 256, 64
_ENOUGH_TO_JUDGE = 8
_WHITES = (255, 1023, 4095, 16383, 65535)  # of 8, 10, 12, 14 and 16 bits
_OVERSHOOT = 1.25  # resampling leaves floats a little beyond their range


class Extent(NamedTuple):
    """Statistics of the pixel values of one image.

    Attributes:
        low, high: the smallest and largest values, ignoring far outliers such as hot pixels.
        implied_white: the value of white, if the file and its values leave no doubt about it.
        is_dicom: DICOM needs no range, since it has a window or else is shown in its own range.
        has_window, depth: as in `DicomView`.
    """

    low: float
    median: float
    high: float
    is_float: bool
    implied_white: int | None
    is_dicom: bool = False
    has_window: bool = False
    depth: int | None = None

    @classmethod
    def of(cls, view: DeepView) -> "Extent":
        levels, (low, high) = view.levels(), view.span
        reach = 3 * max(abs(levels.low), abs(levels.high))
        low = low if levels.low - low <= reach else levels.low
        high = high if high - levels.high <= reach else levels.high
        if isinstance(view, DicomView):  # rescaling gives floats, but they are in physical units
            return cls(low, levels.median, high, False, None, True, view.has_window, view.depth)
        white = view.white
        if white == 65535 and high <= _WHITES[-2]:
            is_widened = low < high and not (view.values[::4, ::4] % 257).any()  # from 8 bits
            white = white if is_widened or high == 0 else None
        return cls(low, levels.median, high, view.values.dtype.kind == "f", white)

    @property
    def is_unit_float(self) -> bool:
        """Whether the image holds floats between about -1 and 1."""
        return self.is_float and max(-self.low, self.high) <= _OVERSHOOT

    def contradicts(self, span: Span) -> bool:
        """Whether the image is clearly on a different scale from `span`.

        A span that is only a narrow window within the image's values does not count.
        """
        black, white = span
        if self.is_unit_float and self.low < self.high and white >= _WHITES[0]:
            return True
        width = white - black
        if self.low < self.high and (self.high < black - width or self.low > white + width):
            return True
        return black == 0 and white in (1, *_WHITES) and self.median > _OVERSHOOT * white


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
        not e.is_float and e.high > _OVERSHOOT for e in extents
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
    whites, slack = ((1, *_WHITES), _OVERSHOOT) if are_floats else (_WHITES, 1)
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
        _check(path, extent, span, f"{key}=[{{}}]", f"{key}={OWN_RANGE}")
    # One image may be dark. If all of them are, they have fewer bits than the training images.
    if len(extents) >= _ENOUGH_TO_JUDGE and isinstance(span, tuple) and span[0] == 0:
        high = max(extent.high for extent in extents.values())
        require(
            high > span[1] / 15,
            f"The images of more than 8 bits reach only {high:g}, but the model was trained on "
            f"values up to {span[1]:g}. State their range with {key}=[LOW,HIGH], such as [0,4095] "
            "for 12-bit data.",
        )


def check_picture(path: str, picture: Picture, span: IntensityRange) -> None:
    """Does the check of `require_known_range` for a single image that is to be predicted."""
    if isinstance(picture, DeepPicture):
        setting = "--intensity-range={0} (in Python, intensity_range=[{0}])"
        _check(path, Extent.of(picture.view), span, setting, f"`{OWN_RANGE}`")


def _check(
    path: str, extent: Extent, span: IntensityRange, setting: str, own_range_setting: str
) -> None:
    if isinstance(span, tuple) and extent.contradicts(span):
        fault = f"the model was trained on values from {span[0]:g} to {span[1]:g}"
    elif span is None and not (extent.implied_white or extent.is_dicom):
        fault = "neither the image nor the model says which values are black and white"
    else:
        return
    raise UserError(
        f"{path} has more than 8 bits, with values from {extent.low:g} to {extent.high:g}, but "
        f"{fault}. State these images' range with {setting.format('LOW,HIGH')}: 0,4095 for 12-bit "
        f"data, 0,65535 for 16-bit, 0,1 for most floats. Or give {own_range_setting} for each "
        "image's own range."
    )
