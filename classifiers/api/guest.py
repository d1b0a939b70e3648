"""Working inside another's process: leaving it as it was, and speaking its language."""

import contextlib
import functools
import html
import importlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from classifiers.errors import UserError
from classifiers.interrupts import HAS_CALLER, sparing_imports

_P = ParamSpec("_P")
_R = TypeVar("_R")
_TURN = threading.RLock()  # jobs share the random generators, the loggers and `EventStorage`
# What libraries set as they load or work. Other variables may be another thread's doing.
_VARIABLES = re.compile(r"TORCH|TRITON|KMP_|OPENCV_|TF_|CUDA_MODULE")
_ARGUMENTS = {
    "--resume": "resume=True",
    "--overwrite": "overwrite=True",
    "--aim": "aim=",
    "--class": "classes=",
    "--ema": "ema=True",
    "--config-file (config_file= in Python)": "config_file=",
    "--config-file": "config_file=",
    "--corrections": "proposals=",
    "--html": "html=",
    "--json": "json=",
    "train.output_dir": "output_dir",
    "dataloader.train.dataset.root=PATH": "root=PATH",
}
_FLAGS = re.compile(rf"(?<![^\s(])({'|'.join(map(re.escape, _ARGUMENTS))})(?=[.,;]?(\s|$))")


def as_guest(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function` for a caller in Python. Its errors name arguments rather than flags."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with _TURN, loading_politely():
            import torch

            from classifiers.device.state import preserving_state

            before = HAS_CALLER.set(True)
            try:
                with preserving_state(), torch.inference_mode(False), torch.enable_grad():
                    return function(*args, **kwargs)
            except UserError as error:
                error.args = (_FLAGS.sub(lambda flag: _ARGUMENTS[flag[1]], str(error)),)
                # A notebook would show our frames, and keep the model in them alive.
                raise error.with_traceback(None) from error.__cause__
            finally:
                HAS_CALLER.reset(before)

    return call


@contextlib.contextmanager
def loading_politely() -> Iterator[None]:
    """For code that may import torch and its kin for the first time."""
    with sparing_imports(), _preserving_variables():
        if "tqdm.auto" not in sys.modules:
            with warnings.catch_warnings(action="ignore"):  # it asks a notebook for widgets
                importlib.import_module("tqdm.auto")
        yield


@contextlib.contextmanager
def _preserving_variables() -> Iterator[None]:
    before = {name: value for name, value in os.environ.items() if _VARIABLES.match(name)}
    try:
        yield
    finally:
        for name in set(filter(_VARIABLES.match, os.environ)) - set(before):
            del os.environ[name]
        os.environ.update(before)


def framed(page: str, title: str) -> str:
    """A page within a notebook's, whose styles it neither takes nor changes."""
    style = "width: 100%; height: 720px; border: 1px solid #e3e8ef; resize: vertical"
    return f'<iframe sandbox title="{title}" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
