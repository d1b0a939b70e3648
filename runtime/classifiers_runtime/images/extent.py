"""Checks that an image of more than 8 bits suits a model's values of black and white."""

from typing import NamedTuple

from ..errors import UserError
from .deep import OWN_RANGE, DeepView, IntensityRange, Span
from .dicom import DicomView
from .picture import DeepPicture, Picture

WHITES = (255, 1023, 4095, 16383, 65535)  # of 8, 10, 12, 14 and 16 bits
OVERSHOOT = 1.25  # resampling leaves floats a little beyond their range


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
        if white == 65535 and high <= WHITES[-2]:
            is_widened = low < high and not (view.values[::4, ::4] % 257).any()  # from 8 bits
            white = white if is_widened or high == 0 else None
        return cls(low, levels.median, high, view.values.dtype.kind == "f", white)

    @property
    def is_unit_float(self) -> bool:
        """Whether the image holds floats between about -1 and 1."""
        return self.is_float and max(-self.low, self.high) <= OVERSHOOT

    def contradicts(self, span: Span) -> bool:
        """Whether the image is clearly on a different scale from `span`.

        A span that is only a narrow window within the image's values does not count.
        """
        black, white = span
        if self.is_unit_float and self.low < self.high and white >= WHITES[0]:
            return True
        width = white - black
        if self.low < self.high and (self.high < black - width or self.low > white + width):
            return True
        return black == 0 and white in (1, *WHITES) and self.median > OVERSHOOT * white


def check_picture(path: str, picture: Picture, span: IntensityRange) -> None:
    """Raises `UserError` if an image to predict does not suit `span`, or needs one."""
    if isinstance(picture, DeepPicture):
        setting = "--intensity-range={0} (in Python, intensity_range=[{0}])"
        check_extent(path, Extent.of(picture.view), span, setting, f"`{OWN_RANGE}`")


def check_extent(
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
