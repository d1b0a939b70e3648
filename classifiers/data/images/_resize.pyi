import ctypes

import numpy as np

SOURCE_DIGEST: str

def resize(
    source: np.ndarray,
    box: tuple[float, float, float, float],
    target: np.ndarray,
    flip: bool,
    cubic: bool,
    simd: bool = True,
    /,
) -> None: ...
def operate(image: np.ndarray, operation: int, amount: float, simd: bool = True, /) -> None:
    """Applies the operation at that position of `augment.OPERATIONS`, in place."""

def draw(
    settings: ctypes.Structure,
    base: bytes,
    names: bytes | np.ndarray,
    places: np.ndarray,
    seeds: np.ndarray,
    images: np.ndarray,
    done: bytearray,
    start: int,
    step: int,
    /,
) -> float:
    """Fills the slots `start::step`, and marks in `done` those that it could.

    Returns the CPU seconds that it spent without the GIL.
    """
