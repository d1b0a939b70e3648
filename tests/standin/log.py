"""What the stand-in has seen, counted by the line that caused it."""

import sys
from collections import Counter
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_PROJECT = tuple(f"{_ROOT / name}/" for name in ("classifiers", "configs", "tests"))
_MACHINERY = tuple(
    f"{Path(__file__).resolve().parent / name}.py"
    for name in ("log", "backend", "kernels", "memory", "streams")
)

waits = Counter()
races = Counter()


def caller():
    """The innermost line of this project that is running, as `path:number`."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_PROJECT) and file not in _MACHINERY:
            return f"{Path(file).relative_to(_ROOT)}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"
