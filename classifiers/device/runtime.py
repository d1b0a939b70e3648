"""`Device`, which hides the differences between CPU, CUDA, XPU and MPS, and `select_device`."""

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
from classifiers.utils.errors import UserError, require

# What each kind of device needs, in the order in which `auto` tries them. PyTorch presents ROCm
# devices as CUDA.
_NEEDS = {
    "cuda": "an NVIDIA or AMD GPU, its driver, and a CUDA or ROCm build of PyTorch (see "
    "docs/devices.md)",
    "xpu": "an Intel GPU, its driver, and an XPU build of PyTorch (see docs/devices.md)",
    "mps": "an Apple-silicon Mac and a macOS build of PyTorch",
}


@dataclass(frozen=True)
class Device:
    """The device that this process computes on. `torch` is its `torch.device`."""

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
        """PyTorch's module for this kind of device, such as `torch.cuda`."""
        return torch.get_device_module(self.kind)

    @property
    def backend(self) -> str:
        """The `torch.distributed` backend that averages gradients."""
        if self.kind == "xpu":
            require(dist.is_xccl_available(), "Several XPUs need PyTorch 2.8 or later, with XCCL.")
        return {"cuda": "nccl", "xpu": "xccl"}.get(self.kind, "gloo")

    @property
    def jpeg_decoder(self) -> Any:
        """The `torch.device` for `torchvision.io.decode_jpeg`, or None if it has no decoder."""
        has_nvjpeg = self.kind == "cuda" and torch.version.hip is None
        return self.torch if has_nvjpeg or self.kind == "cpu" else None

    @property
    def has_fp64(self) -> bool:
        """Whether it can compute in float64. Intel's Arc A cards and MPS cannot."""
        if self.kind == "xpu":
            return bool(torch.xpu.get_device_properties(self.torch).has_fp64)
        return self.kind != "mps"

    def __str__(self) -> str:
        name = f" ({self.api.get_device_name(self.torch)})" if self.is_gpu else ""
        return self.kind + name

    def activate(self, tf32: bool = True, autotune: bool = True) -> None:
        """Makes this the process's current device, and applies the settings that make it fast."""
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), cores_per_process()))
        if self.is_gpu:
            self.api.set_device(self.torch)
        if self.kind == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
            torch.backends.cudnn.benchmark = autotune

    def seed(self, seed: int) -> None:
        """Seeds every global random generator. It is cheap enough to call at every step."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.kind != "cpu":
            self.api.manual_seed(seed)

    def place(self, model: nn.Module, channels_last: bool | None = None) -> nn.Module:
        """Moves the model to this device. On a GPU, the default layout is channels-last."""
        model.to(self.torch)
        if self.is_gpu if channels_last is None else channels_last:
            for parameter in model.parameters():
                if parameter.dim() == 4:  # `Module.to` would fail on 5-D weights
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return model

    def compile(self, model: nn.Module) -> None:
        """Compiles the model in place, so that the names of its weights stay the same."""
        if not type(model).__module__.startswith("torch.nn."):
            model.compile()
            return
        # The compiler does not start tracing in torch's own code, such as `Sequential.forward`, so
        # wrap the call in a function of ours.
        forward = model.forward
        model.forward = torch.compile(lambda *inputs: forward(*inputs))

    def upload(self, tensor: Any) -> Any:
        """Copies a tensor to the device on a side stream, overlapping the work already queued."""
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
        """Returns the tensors of `make()`, in memory that no queued work is still using.

        This is for a library that writes on its own stream without waiting for ours. PyTorch's
        allocator reuses freed memory at once, but only on the stream that allocated it. Calling
        `make` on an idle stream therefore avoids memory that is still in use.
        """
        if not self.is_gpu:
            return make()
        side, main = _idle_stream(self), self.api.current_stream(self.torch)
        with self.api.stream(side):
            tensors = make()
        main.wait_stream(side)
        for tensor in tensors:
            tensor.record_stream(main)  # keeps the memory from reuse until it has been read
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
    """Lists the kinds of device that PyTorch can use, best first. The last is always `cpu`."""
    return [kind for kind in _NEEDS if count_devices(kind)] + ["cpu"]


def select_device(name: str = "auto", local_rank: int = 0, local_size: int = 1) -> Device:
    """Chooses the device for one of the processes on this machine.

    Args:
        name: `auto`, `cpu`, `cuda`, `xpu` or `mps`. An index, as in `cuda:2`, names the first
            device to use.
        local_rank: this process's number on this machine.
        local_size: the number of processes on this machine.

    Returns:
        The device, not yet activated.

    Raises:
        UserError: if the name is not recognised, or there are too few such devices.
    """
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", *_NEEDS) or (index and not index.isdecimal()):
        raise UserError(f"Unknown device {name!r}. Use auto, cpu, cuda, xpu or mps.")
    kind = available_kinds()[0] if kind == "auto" else kind
    if kind == "cpu":
        return CPU
    num_devices, first = count_devices(kind), int(index or 0)
    require(
        num_devices,
        f"No {kind} device is available to PyTorch {torch.__version__}. It needs {_NEEDS[kind]}. "
        "Or choose the device `auto` or `cpu`.",
    )
    require(
        first + local_size <= num_devices,
        f"The job needs {first + local_size} {kind} devices, but this machine has {num_devices}. "
        "Lower --num-gpus, or set train.device=cpu.",
    )
    return Device(torch.device(kind, first + local_rank))
