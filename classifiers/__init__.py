"""Image classification as a detectron2 LazyConfig project."""

import importlib
from typing import TYPE_CHECKING, Any

from classifiers.api.isolation import isolated_imports
from classifiers.utils.errors import UserError
from classifiers.utils.interrupts import sparing_imports

if TYPE_CHECKING:
    from classifiers.api.calibrating import calibrate
    from classifiers.api.checking import check
    from classifiers.api.exporting import export
    from classifiers.api.fitting import fit
    from classifiers.api.result import Run
    from classifiers.api.searching import auto
    from classifiers.api.suggesting import suggest
    from classifiers.config import get_config
    from classifiers.data import build_data_loader, read_image
    from classifiers.deploy import Predictor
    from classifiers.evaluation import ClassificationAcc, evaluate
    from classifiers.modeling import ClassificationNet

__version__ = "0.3.0"
__all__ = [
    "ClassificationAcc",
    "ClassificationNet",
    "Predictor",
    "Run",
    "UserError",
    "auto",
    "build_data_loader",
    "calibrate",
    "check",
    "evaluate",
    "export",
    "fit",
    "get_config",
    "read_image",
    "suggest",
]

# Imported on first use, so that `--help` does not wait for torch.
_MODULES = {
    "ClassificationAcc": "evaluation",
    "ClassificationNet": "modeling",
    "Predictor": "deploy",
    "Run": "api.result",
    "auto": "api.searching",
    "build_data_loader": "data",
    "calibrate": "api.calibrating",
    "check": "api.checking",
    "evaluate": "evaluation",
    "export": "api.exporting",
    "fit": "api.fitting",
    "get_config": "config",
    "read_image": "data",
    "suggest": "api.suggesting",
}

# `classifiers.auto` is the function. Python binds the subpackage of that name here only when it is
# first imported, so import it now, while it is still empty, and remove that binding.
importlib.import_module(f"{__name__}.auto")
del globals()["auto"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with isolated_imports() if _MODULES[name].startswith("api.") else sparing_imports():
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
