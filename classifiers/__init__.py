"""Image classification as a detectron2 LazyConfig project."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from classifiers.config import get_config
    from classifiers.data import build_data_loader, read_image
    from classifiers.deploy import Predictor
    from classifiers.evaluation import ClassificationAcc, evaluate
    from classifiers.modeling import ClassificationNet

__version__ = "0.2.0"
__all__ = [
    "ClassificationAcc",
    "ClassificationNet",
    "Predictor",
    "build_data_loader",
    "evaluate",
    "get_config",
    "read_image",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "ClassificationAcc": "evaluation",
    "ClassificationNet": "modeling",
    "Predictor": "deploy",
    "build_data_loader": "data",
    "evaluate": "evaluation",
    "get_config": "config",
    "read_image": "data",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
