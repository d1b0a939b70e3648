"""Turns a DICOM file into the picture that a viewer would show.

Grey values pass through the standard's three steps. The rescale (modality LUT) gives physical
units, such as Hounsfield's. The window (VOI LUT) chooses black and white among those, unless an
intensity range replaces it. Last, MONOCHROME1 is inverted.
"""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from . import dicom_file, memory
from .colour import RgbView
from .deep import DeepView, Span
from .general import check_size

_PEAK_BYTES_PER_PIXEL = 25
# The tags that decide how grey values are shown. None of them describes the patient.
_DISPLAY_KEYWORDS = (
    *("Modality", "RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence", "PresentationLUTShape"),
)


class Window(NamedTuple):
    """Black and white as a file states them. `curve` maps values to 0..1, if not linearly."""

    range: Span
    curve: Callable[[np.ndarray], np.ndarray] | None = None


class DicomView(DeepView):
    """A grey DICOM image. Its `values` are rescaled, but not yet windowed or inverted.

    Without a window, black and white are the image's own lowest and highest value.

    Attributes:
        depth: the bits that are stored, or None for CT, whose units do not depend on them.
    """

    def __init__(self, values: np.ndarray, dataset: Any) -> None:
        super().__init__(values)
        window = _window(dataset)
        self.white, self.has_window = None, window is not None
        self.range, self._curve = window or Window(self.span)
        self.depth = None if dataset.get("Modality") == "CT" else dataset.get("BitsStored")
        self._is_inverted = (
            dataset.PhotometricInterpretation == "MONOCHROME1"
            or dataset.get("PresentationLUTShape") == "INVERSE"
        )

    def ranged(self, wanted: Span | str) -> "DicomView":
        view = super().ranged(wanted)
        view._curve = None
        return view

    def _brightness(self, values: np.ndarray) -> np.ndarray:
        brightness = self._curve(values) if self._curve else super()._brightness(values)
        return 1 - brightness if self._is_inverted else brightness


def view_of(data: bytes) -> RgbView:
    """Decodes a DICOM file. The view is a `DicomView` for grey values of more than 8 bits."""
    with dicom_file.parsed(io.BytesIO(data)) as dataset:
        stored = _decode(dataset, len(data))
        if stored.ndim == 3 or dataset.PhotometricInterpretation == "PALETTE COLOR":
            return RgbView(Image.fromarray(_colours(stored, dataset)))
        view = DicomView(_rescaled(stored, dataset), dataset)
        if stored.dtype != np.uint8 or view.values is not stored:
            return view
        # As in any other format, no intensity range applies to 8 bits.
        view = view if view.has_window else view.ranged((0, 2**dataset.BitsStored - 1))
        return RgbView(Image.fromarray(view.region((0, 0, *view.size))))


def shrunk(data: bytes, size: tuple[int, int]) -> bytes | None:
    """Returns a smaller file that is shown as the grey image `data` is, and names no patient.

    The result is None for floats and for more than 16 bits, which pydicom does not write.
    """
    with dicom_file.parsed(io.BytesIO(data)) as dataset:
        stored = _decode(dataset, len(data))
        if stored.itemsize > 2 or not dataset.original_encoding[1]:  # big-endian lookup tables
            return None
        image = Image.fromarray(stored.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
        values = np.asarray(image).clip(stored.min(), stored.max()).round().astype(stored.dtype)
        return dicom_file.with_other_pixels(dataset, values, _DISPLAY_KEYWORDS)


def _decode(dataset: Any, file_size: int) -> np.ndarray:
    dicom_file.require_one_image(dataset)
    check_size(dataset.Columns, dataset.Rows)
    memory.claim(2 * file_size + _PEAK_BYTES_PER_PIXEL * dataset.Columns * dataset.Rows)
    # The "enhanced" kinds of DICOM keep the rescale and the window in groups of tags.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (dataset.get(groups) or [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(name) or [])[:1]:
                    dataset.update(item)
    stored = dicom_file.stored_pixels(dataset)
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    return _without_padding(stored, dataset.get("PixelPaddingValue"))


def _without_padding(stored: np.ndarray, padding: int | None) -> np.ndarray:
    """Moves the value that fills a scan's corners to the nearest real one.

    It is often far from them, such as -2000, and would stretch a range that is taken from the data.
    """
    if padding is None or stored.itemsize == 1 or not (real := stored[stored != padding]).size:
        return stored
    low, high = int(real.min()), int(real.max())
    is_far = not low - (high - low) / 10 <= padding <= high + (high - low) / 10
    return stored.clip(low, high) if is_far and padding else stored


def _colours(stored: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    if stored.ndim == 3:
        colours, bits = stored, dataset.BitsStored
    else:
        colours = apply_color_lut(stored, dataset)
        bits = 8 * colours.itemsize
    return (colours >> max(bits - 8, 0)).astype(np.uint8)


def _rescaled(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """Applies the modality LUT. Returns `stored` itself if that changes nothing."""
    if tables := dataset.get("ModalityLUTSequence"):
        return np.interp(stored, *_lookup_table(tables[0], dataset)).astype(np.float32)
    slope, intercept = _number(dataset, "RescaleSlope"), _number(dataset, "RescaleIntercept")
    if slope in (None, 0, 1) and not intercept:
        return stored
    return stored.astype(np.float32) * np.float32(slope or 1) + np.float32(intercept or 0)


def _window(dataset: Any) -> Window | None:
    """Returns the first of the file's windows. A table goes before a centre and a width."""
    if (tables := dataset.get("VOILUTSequence")) and tables[0].get("LUTData"):
        inputs, outputs = _lookup_table(tables[0], dataset)
        shares = (outputs / (2 ** tables[0].LUTDescriptor[2] - 1)).clip(0, 1)
        span = float(inputs[0]), float(inputs[-1])
        return Window(span, lambda values: np.interp(values, inputs, shares))
    centre, width = _number(dataset, "WindowCenter"), _number(dataset, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return None
    low, high = centre - width / 2, centre + width / 2
    if (function := dataset.get("VOILUTFunction")) == "SIGMOID":
        return Window((low, high), lambda values: (1 + np.tanh(2 * (values - centre) / width)) / 2)
    return Window((low, high if function == "LINEAR_EXACT" or width <= 1 else high - 1))


def _lookup_table(table: Any, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns a table's inputs and outputs. pydicom's own lookup overflows on long 8-bit tables."""
    (count, first, _), entries = table.LUTDescriptor, table.LUTData
    count = count or 2**16
    if isinstance(entries, bytes):
        words = "<u2" if dataset.original_encoding[1] else ">u2"
        entries = np.frombuffer(entries, words if len(entries) >= 2 * count else "u1")
    return first + np.arange(count), np.asarray(entries)[:count]


def _number(dataset: Any, keyword: str) -> float | None:
    """Returns the first number of a tag, or None if it is missing or blank."""
    if keyword not in dataset or (element := dataset[keyword]).is_empty:
        return None
    number = float(element.value[0] if element.VM > 1 else element.value)
    return number if np.isfinite(number) else None
