"""Restores random state, torch's settings and the environment after a call from Python."""

import contextlib
import functools
import importlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from classifiers.utils.errors import UserError
from classifiers.utils.interrupts import sparing_imports

_P = ParamSpec("_P")
_R = TypeVar("_R")
_JOB_LOCK = threading.RLock()  # jobs share the random generators, the loggers and `EventStorage`
# Libraries set these environment variables. Others are left alone: another thread may set them.
_VARIABLES = re.compile(r"TORCH|TRITON|KMP_|OPENCV_|TF_|CUDA_MODULE")


def isolated(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Wraps `function` for a caller in Python.

    Calls from several threads take turns, and each restores the process's state afterwards. A
    `UserError` comes in its Python wording, which names arguments instead of flags.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with _JOB_LOCK, isolated_imports():
            import torch

            from classifiers.device.state import preserving_state

            try:
                with preserving_state(), torch.inference_mode(False), torch.enable_grad():
                    return function(*args, **kwargs)
            except UserError as error:
                failure = UserError(error.python_message) if error.python_message else error
                # A notebook would show our frames, and keep the model in them alive.
                raise failure.with_traceback(None) from error.__cause__

    return call


@contextlib.contextmanager
def isolated_imports() -> Iterator[None]:
    """Keeps a first import of torch or a similar library from disturbing the caller's process."""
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
