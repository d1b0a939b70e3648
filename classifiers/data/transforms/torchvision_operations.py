"""Augmentation operations through torchvision, for a GPU or when the C extension is missing."""

import math
from collections.abc import Callable
from typing import Any

from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from classifiers.data.transforms.device_operations import MEAN_COLOUR

_BILINEAR = InterpolationMode.BILINEAR


def _shear(image: Any, x: float, y: float, fill: Any = None) -> Any:
    degrees = [math.degrees(math.atan(slope)) for slope in (x, y)]
    return F.affine(image, 0.0, [0, 0], 1.0, degrees, _BILINEAR, fill, center=[0, 0])


def _translate(image: Any, x: float, y: float) -> Any:
    return F.affine(image, 0.0, [int(x), int(y)], 1.0, [0.0, 0.0], _BILINEAR)


def _translate_on_mean(image: Any, x: float, y: float) -> Any:
    return F.affine(image, 0.0, [x, y], 1.0, [0.0, 0.0], _BILINEAR, MEAN_COLOUR, center=[0, 0])


def _solarize_add(image: Any, levels: float) -> Any:
    add = min(max(int(levels), 0), 128)
    if isinstance(image, Image.Image):
        return image.point(lambda value: value + add * (value < 128))
    return image.where(image >= 128, image + add)


# Each takes a Pillow image or a tensor, and an amount.
BY_NAME: dict[str, Callable[[Any, float], Any]] = {
    "Identity": lambda image, _: image,
    "ShearX": lambda image, slope: _shear(image, slope, 0),
    "ShearY": lambda image, slope: _shear(image, 0, slope),
    "TranslateX": lambda image, pixels: _translate(image, pixels, 0),
    "TranslateY": lambda image, pixels: _translate(image, 0, pixels),
    "Rotate": lambda image, degrees: F.rotate(image, degrees, _BILINEAR),
    "Brightness": lambda image, gain: F.adjust_brightness(image, 1.0 + gain),
    "Color": lambda image, gain: F.adjust_saturation(image, 1.0 + gain),
    "Contrast": lambda image, gain: F.adjust_contrast(image, 1.0 + gain),
    "Sharpness": lambda image, gain: F.adjust_sharpness(image, 1.0 + gain),
    "Posterize": lambda image, bits: F.posterize(image, int(bits)),
    "Solarize": lambda image, threshold: F.solarize(image, 255.0 * threshold),
    "AutoContrast": lambda image, _: F.autocontrast(image),
    "Equalize": lambda image, _: F.equalize(image),
    "FlipVertical": lambda image, _: F.vertical_flip(image),
    "Invert": lambda image, _: F.invert(image),
    "SolarizeAdd": _solarize_add,
    "ShearXOnMean": lambda image, slope: _shear(image, slope, 0, MEAN_COLOUR),
    "ShearYOnMean": lambda image, slope: _shear(image, 0, slope, MEAN_COLOUR),
    "TranslateXOnMean": lambda image, pixels: _translate_on_mean(image, pixels, 0),
    "TranslateYOnMean": lambda image, pixels: _translate_on_mean(image, 0, pixels),
    "RotateOnMean": lambda image, degrees: F.rotate(image, degrees, _BILINEAR, fill=MEAN_COLOUR),
}
