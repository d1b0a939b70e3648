"""Where the bytes of images lie, in the form that the native decoder takes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The columns of `Places.table`.
DESCRIPTOR, NAME_START, NAME_END, OFFSET, SIZE, CHECKSUM, INFLATED = range(7)


class Places(NamedTuple):
    """Where the bytes of some images lie, for the native pass.

    Attributes:
        table: an int64 row for each image, from `place_table`.
        names, base: files' paths end to end, and the folder that the relative ones start from.
        note_intact: is told the rows of `table` whose checksums were right.
    """

    table: np.ndarray
    names: bytes | np.ndarray
    base: bytes = b""
    note_intact: Callable[[np.ndarray], None] | None = None


def place_table(name_starts: np.ndarray, name_ends: np.ndarray) -> np.ndarray:
    """For whole files. -1 stands for a file that is not open, for its size, and for no checksum.

    With an `INFLATED` size, a row is an entry of a zip archive, whose header is at `OFFSET`.
    """
    table = np.full((len(name_starts), INFLATED + 1), -1, np.int64)
    table[:, NAME_START], table[:, NAME_END], table[:, OFFSET] = name_starts, name_ends, 0
    return table
