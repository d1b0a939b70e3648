"""Choosing a device, and everything that is done differently on each kind."""

import functools
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from classifiers.device.host import cores_per_process
from classifiers.errors import UserError, require

# In the order that `auto` tries them. ROCm presents itself as CUDA.
_NEEDS = {
    "cuda": "an NVIDIA or AMD GPU, its driver, and a CUDA or ROCm build of PyTorch (see "
    "docs/devices.md)",
    "xpu": "an Intel GPU, its driver, and an XPU build of PyTorch (see docs/devices.md)",
    "mps": "an Apple-silicon Mac and a macOS build of PyTorch",
}


@dataclass(frozen=True)
class Device:
    torch: torch.device

    @property
    def kind(self) -> str:
        return self.torch.type

    @property
    def is_gpu(self) -> bool:
        """Whether it has its own memory and streams. MPS shares the host's memory."""
        return self.kind in ("cuda", "xpu")

    @property
    def api(self) -> Any:
        return torch.get_device_module(self.kind)

    @property
    def backend(self) -> str:
        """The `torch.distributed` backend that averages gradients."""
        if self.kind == "xpu":
            require(dist.is_xccl_available(), "Several XPUs need PyTorch 2.8 or later, with XCCL.")
        return {"cuda": "nccl", "xpu": "xccl"}.get(self.kind, "gloo")

    @property
    def jpeg_decoder(self) -> Any:
        """The `torch.device` for `torchvision.io.decode_jpeg`. None where it has no decoder."""
        has_nvjpeg = self.kind == "cuda" and torch.version.hip is None
        return self.torch if has_nvjpeg or self.kind == "cpu" else None

    @property
    def has_fp64(self) -> bool:
        """Whether its kernels can compute in double. Those of Intel's Arc A cards cannot."""
        if self.kind == "xpu":
            return bool(torch.xpu.get_device_properties(self.torch).has_fp64)
        return self.kind != "mps"

    def __str__(self) -> str:
        name = f" ({self.api.get_device_name(self.torch)})" if self.is_gpu else ""
        return self.kind + name

    def activate(self, tf32: bool = True, autotune: bool = True) -> None:
        """Makes this the process's device, with the settings that are fast on it."""
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), cores_per_process()))
        if self.is_gpu:
            self.api.set_device(self.torch)
        if self.kind == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
            torch.backends.cudnn.benchmark = autotune

    def seed(self, seed: int) -> None:
        """Seeds every process-wide generator. Cheap enough for every step."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.kind != "cpu":
            self.api.manual_seed(seed)

    def place(self, model: nn.Module, channels_last: bool | None = None) -> nn.Module:
        model.to(self.torch)
        if self.is_gpu if channels_last is None else channels_last:
            for parameter in model.parameters():
                if parameter.dim() == 4:  # `Module.to` would fail on 5-D weights
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return model

    def compile(self, model: nn.Module) -> None:
        """In place, so that the names of the weights stay the same."""
        if not type(model).__module__.startswith("torch.nn."):
            model.compile()
            return
        forward = model.forward  # the compiler never starts in torch's own code, as Sequential's is
        model.forward = torch.compile(lambda *inputs: forward(*inputs))

    def upload(self, tensor: Any) -> Any:
        """Copies a tensor on a side stream, beside the work already queued on the device."""
        if not self.is_gpu or tensor.device == self.torch:
            return tensor.to(self.torch)
        if not tensor.is_pinned():
            tensor = tensor.pin_memory()
        side, main = _copy_stream(self), self.api.current_stream(self.torch)
        with self.api.stream(side):
            copy = tensor.to(self.torch, non_blocking=True)
        main.wait_stream(side)
        copy.record_stream(main)
        return copy

    def allocate_apart(self, make: Callable[[], Any]) -> Any:
        """The tensors from `make`, in memory that no work still queued on the device has used.

        For a library that writes on a stream of its own without waiting for ours. The allocator
        gives freed memory out again at once, but only on the stream that it was allocated on.
        """
        if not self.is_gpu:
            return make()
        side, main = _idle_stream(self), self.api.current_stream(self.torch)
        with self.api.stream(side):
            tensors = make()
        main.wait_stream(side)
        for tensor in tensors:
            tensor.record_stream(main)  # nor are these reused until we have read them
        return tensors

    def synchronize(self) -> None:
        self.api.synchronize()


CPU = Device(torch.device("cpu"))


@functools.cache
def _copy_stream(device: Device) -> Any:
    return device.api.Stream(device.torch)


@functools.cache
def _idle_stream(device: Device) -> Any:
    return device.api.Stream(device.torch)


def count_devices(kind: str) -> int:
    api = torch.get_device_module(kind)
    return api.device_count() if api.is_available() else 0


def available_kinds() -> list[str]:
    return [kind for kind in _NEEDS if count_devices(kind)] + ["cpu"]


def select_device(name: str = "auto", local_rank: int = 0, local_size: int = 1) -> Device:
    """The device for one of the `local_size` processes on this machine."""
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", *_NEEDS) or (index and not index.isdecimal()):
        raise UserError(f"Unknown device {name!r}. Use auto, cpu, cuda, xpu or mps.")
    kind = available_kinds()[0] if kind == "auto" else kind
    if kind == "cpu":
        return CPU
    present, first = count_devices(kind), int(index or 0)
    require(
        present,
        f"No {kind} device is available to PyTorch {torch.__version__}. It needs {_NEEDS[kind]}. "
        "Or choose the device `auto` or `cpu`.",
    )
    require(
        first + local_size <= present,
        f"The job needs {first + local_size} {kind} devices, but this machine has {present}. "
        "Lower --num-gpus, or set train.device=cpu.",
    )
    return Device(torch.device(kind, first + local_rank))
