"""Chooses whether to use mixed precision, in which type, and whether to scale the loss."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from classifiers.device.runtime import Device
from classifiers.utils.errors import require

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


@dataclass(frozen=True)
class Precision:
    """The floating-point type that a device computes in. float32 means no mixed precision."""

    device: Device
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.kind, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        """Returns a gradient scaler, enabled only for float16, whose gradients can underflow."""
        return torch.amp.GradScaler(self.device.kind, enabled=self.dtype == torch.float16)

    def optimizer_options(self, target: Any, given: Any) -> dict[str, bool]:
        """Returns `fused=True` on a GPU, if the optimizer supports it and the recipe allows it.

        `target` is the optimizer's class, and `given` holds the options that the recipe sets.
        """
        if not self.device.is_gpu or target not in _FUSABLE:
            return {}
        if not self.device.has_fp64:  # the XPU's fused kernels take their settings as doubles
            require(
                not given.get("fused"),
                "A fused optimizer needs fp64, which this XPU lacks. Set optimizer.fused=false.",
            )
            return {}
        is_set_by_recipe = any(given.get(key) is not None for key in ("fused", "foreach"))
        # Fused SGD needs its momentum to start at zero. With dampening, that would change the first
        # update.
        return {} if is_set_by_recipe or given.get("dampening") else {"fused": True}


def has_native_bf16(device: Device) -> bool:
    if device.is_gpu:
        return bool(device.api.is_bf16_supported(including_emulation=False))
    return device.kind == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_precision(device: Device, enabled: bool | None, dtype: str = "auto") -> Precision:
    """Resolves `train.amp.enabled` and `train.amp.dtype` for a device.

    With `enabled=None`, mixed precision is used only if the hardware makes it fast.

    Raises:
        UserError: if `dtype` is not recognised, or the device cannot train in it.
    """
    name = dtype.removeprefix("torch.")
    require(
        name == "auto" or name in _DTYPES,
        f"train.amp.dtype must be auto, bfloat16 or float16, not {dtype!r}. "
        "For float32, set train.amp.enabled=false.",
    )
    if name != "auto":
        chosen = _DTYPES[name]
    else:
        chosen = torch.bfloat16 if device.kind != "cuda" or has_native_bf16(device) else torch.half
    if enabled is None:
        wants_bf16 = _DTYPES.get(name) == torch.bfloat16
        enabled = has_native_bf16(device) if wants_bf16 else device.is_gpu
    if enabled and chosen == torch.float16 and device.kind == "xpu":
        require(
            device.has_fp64,
            "float16 needs a gradient scaler, which needs fp64, which this XPU lacks. "
            "Set train.amp.dtype=bfloat16.",
        )
    return Precision(device, chosen if enabled else torch.float32)
