"""Image classification as a detectron2 LazyConfig project."""

import importlib
from typing import TYPE_CHECKING, Any

from classifiers.api.guest import loading_politely
from classifiers.errors import UserError
from classifiers.interrupts import sparing_imports

if TYPE_CHECKING:
    from classifiers.api.calibrating import calibrate
    from classifiers.api.checking import check
    from classifiers.api.exporting import export
    from classifiers.api.fitting import fit
    from classifiers.api.result import Run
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
    "Run",
    "UserError",
    "build_data_loader",
    "calibrate",
    "check",
    "evaluate",
    "export",
    "fit",
    "get_config",
    "read_image",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "ClassificationAcc": "evaluation",
    "ClassificationNet": "modeling",
    "Predictor": "deploy",
    "Run": "api.result",
    "build_data_loader": "data",
    "calibrate": "api.calibrating",
    "check": "api.checking",
    "evaluate": "evaluation",
    "export": "api.exporting",
    "fit": "api.fitting",
    "get_config": "config",
    "read_image": "data",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with loading_politely() if _HOMES[name].startswith("api.") else sparing_imports():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
