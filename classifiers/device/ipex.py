"""Intel Extension for PyTorch."""

import importlib.metadata
from typing import Any

import torch
from torch import nn

from classifiers.device.precision import Precision
from classifiers.device.runtime import Device
from classifiers.errors import UserError, install_hint, require

_TORCH = "2.8"  # of the last release of IPEX, which imports beside no other
_XPU_BUILD = "2.8.10"  # the CPU's build is 2.8.0, under the same name


def _is_usable(device: Device) -> bool:
    found = importlib.metadata.distributions(name="intel_extension_for_pytorch")
    wanted = _XPU_BUILD if device.kind == "xpu" else ""
    installed = any(package.version.startswith(wanted) for package in found)
    return installed and torch.__version__.startswith(f"{_TORCH}.")


def wants_ipex(setting: bool | None, device: Device) -> bool:
    """None means: on an XPU, where its build for XPUs is installed."""
    if not setting:
        return setting is None and device.kind == "xpu" and _is_usable(device)
    require(device.kind in ("cpu", "xpu"), f"train.ipex needs a CPU or an XPU, not {device.kind}.")
    hints = {
        "cpu": f"{install_hint('ipex', 'intel-extension-for-pytorch==2.8.0')}. "
        "`make setup-ipex` builds such an environment in .conda-ipex/.",
        "xpu": f"install intel-extension-for-pytorch=={_XPU_BUILD}+xpu from Intel's own index, as "
        "IPEX's installation guide says. Or set train.ipex=false: an XPU works without it.",
    }
    require(
        _is_usable(device),
        f"train.ipex needs PyTorch {_TORCH} (this is {torch.__version__}) and IPEX {_TORCH} for "
        f"the {device.kind.upper()}: {hints[device.kind]}",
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
