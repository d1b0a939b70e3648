"""Checks and converts image sizes, which are either one side or a height and a width."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from classifiers.utils.errors import require

Size = int | tuple[int, int]
GivenSize = int | Sequence[int]  # as a config has it


def as_size(value: Any, name: str = "dataloader.image_size") -> Size:
    """Validates a size. Returns one number for a square, and (height, width) otherwise."""
    sides = list(value) if isinstance(value, Sequence) else [value, value]
    require(
        len(sides) == 2 and all(isinstance(side, Integral) and int(side) > 0 for side in sides),
        f"{name} must be positive and whole: a side or [height, width], not {value}.",
    )
    height, width = map(int, sides)
    return height if height == width else (height, width)


def shape_of(size: GivenSize) -> tuple[int, int]:
    """The height and the width."""
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)


def in_words(size: GivenSize) -> str:
    return "{} x {}".format(*shape_of(size))
