"""Intel Extension for PyTorch."""

import importlib.util
from typing import Any

import torch
from torch import nn

from classifiers.device.precision import Precision
from classifiers.device.runtime import Device
from classifiers.errors import UserError, install_hint, require

_TORCH = "2.8"  # of the last release of IPEX, which imports beside no other


def _is_usable() -> bool:
    installed = importlib.util.find_spec("intel_extension_for_pytorch")
    return bool(installed) and torch.__version__.startswith(f"{_TORCH}.")


def wants_ipex(setting: bool | None, device: Device) -> bool:
    """None means: on an XPU, where it is installed."""
    if not setting:
        return setting is None and device.kind == "xpu" and _is_usable()
    require(device.kind in ("cpu", "xpu"), f"train.ipex needs a CPU or an XPU, not {device.kind}.")
    require(
        _is_usable(),
        f"train.ipex needs PyTorch {_TORCH} (this is {torch.__version__}) and IPEX {_TORCH}: "
        f"{install_hint('ipex', 'intel-extension-for-pytorch==2.8.0')}. "
        "`make setup-ipex` builds such an environment in .conda-ipex/.",
    )
    return True


def _optimize(model: nn.Module, precision: Precision, **arguments: Any) -> Any:
    try:
        import intel_extension_for_pytorch as ipex
    except Exception as error:  # beside the wrong torch, it is not even an ImportError
        raise UserError(f"IPEX is installed but does not import: {error}") from error
    if precision.device.kind == "cpu" and precision.dtype != torch.float32:
        is_bf16 = precision.dtype == torch.bfloat16
        arguments["weights_prepack"] = is_bf16 and ipex._C.onednn_has_bf16_support()
    return ipex.optimize(model, dtype=precision.dtype, inplace=True, **arguments)


def optimize_for_training(
    model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Call it after loading any weights, which would otherwise turn to NaN, and before DDP."""
    require(precision.dtype != torch.float16, "IPEX trains in fp32 or bfloat16, not in float16.")
    return _optimize(model.train(), precision, optimizer=optimizer)


def optimize_for_inference(model: nn.Module, precision: Precision) -> nn.Module:
    return _optimize(model.eval(), precision)
