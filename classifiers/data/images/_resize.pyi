import numpy as np

def resize(
    source: np.ndarray,
    box: tuple[float, float, float, float],
    target: np.ndarray,
    flip: bool,
    cubic: bool,
    simd: bool = True,
    /,
) -> None: ...
