"""Restores the global settings that a job changes, for a program that continues afterwards."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def preserving_state() -> Iterator[None]:
    """Undoes the effects of `Device.activate` and `Device.seed` on exit."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        for api in (torch.cuda, torch.xpu):
            if api.is_initialized():  # reading its state would initialise it, even for a CPU job
                undo.callback(api.set_device, api.current_device())
                undo.callback(api.set_rng_state_all, api.get_rng_state_all())
        if torch.cuda.is_available():
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            for flag in ("allow_tf32", "benchmark"):
                cudnn = torch.backends.cudnn
                undo.callback(setattr, cudnn, flag, getattr(cudnn, flag))
        yield
