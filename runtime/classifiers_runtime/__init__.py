"""Runs the ONNX files that `classifiers export` writes, without PyTorch.

The training package includes this one as `classifiers.runtime`, and decodes images with it. That is
why all imports here are relative.
"""

from typing import TYPE_CHECKING, Any

from .errors import UnreadableImage, UserError
from .results import MultiOutputPrediction, NumberPrediction, Prediction, ThresholdedPrediction

if TYPE_CHECKING:
    from .model import Model

__all__ = [
    "Model",
    "MultiOutputPrediction",
    "NumberPrediction",
    "Prediction",
    "ThresholdedPrediction",
    "UnreadableImage",
    "UserError",
]


def __getattr__(name: str) -> Any:
    """Imports `Model` on first use, so that a command's `--help` does not wait for NumPy."""
    if name != "Model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .model import Model

    return Model
