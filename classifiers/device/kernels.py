"""Runs float32 linear layers with oneDNN on the CPUs where PyTorch's default, MKL, is slow."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# oneDNN works on copies in its own format, which only a large product repays.
_MIN_ROWS, _MIN_WEIGHTS = 128, 128 * 256


@functools.cache
def is_mkl_slow() -> bool:
    """Whether this is an AMD CPU with AVX-512, which MKL does not use there."""
    description = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and description.exists()
        and "AuthenticAMD" in description.read_text()
    )


def inference_kernels() -> contextlib.AbstractContextManager[Any]:
    """Returns a context for forward passes without gradients. Results differ only by rounding."""
    return _OneDnnLinear() if is_mkl_slow() else contextlib.nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _suits_onednn(*args):
            return func(args[0].to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


def _suits_onednn(inputs: torch.Tensor, weight: torch.Tensor, _bias: Any = None) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_grad_enabled())
        and not torch.is_autocast_enabled("cpu")
        and all(
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.is_cpu
            and tensor.dtype == torch.float32
            and tensor.layout == torch.strided
            and not tensor.is_nested
            for tensor in (inputs, weight)
        )
        and weight.dim() == 2
        and weight.is_contiguous()
        and weight.numel() >= _MIN_WEIGHTS
        and inputs.numel() >= _MIN_ROWS * weight.shape[1]
    )
