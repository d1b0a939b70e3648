"""Optional support for Intel Extension for PyTorch (IPEX).

IPEX is archived and has known security issues. An XPU needs only PyTorch.
"""

import importlib.metadata
from typing import Any

import torch
from torch import nn

from classifiers.device.precision import Precision
from classifiers.device.runtime import Device
from classifiers.utils.errors import UserError, install_hint, require

_TORCH = "2.8"  # the only PyTorch version that the last release of IPEX works with
_XPU_BUILD = "2.8.10"  # the build for CPUs has the same package name, and the version 2.8.0


def _is_usable(device: Device) -> bool:
    packages = importlib.metadata.distributions(name="intel_extension_for_pytorch")
    version_prefix = _XPU_BUILD if device.kind == "xpu" else ""
    installed = any(package.version.startswith(version_prefix) for package in packages)
    return installed and torch.__version__.startswith(f"{_TORCH}.")


def wants_ipex(setting: bool | None, device: Device) -> bool:
    """Decides whether to use IPEX, or raises `UserError` if it is asked for but unusable.

    With `setting=None`, it is used only on an XPU, and only if its XPU build is installed.
    """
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
    except Exception as error:  # with the wrong torch, it raises other errors than ImportError
        raise UserError(f"IPEX is installed but does not import: {error}") from error
    if precision.device.kind == "cpu" and precision.dtype != torch.float32:
        is_bf16 = precision.dtype == torch.bfloat16
        arguments["weights_prepack"] = is_bf16 and ipex._C.onednn_has_bf16_support()
    return ipex.optimize(model, dtype=precision.dtype, inplace=True, **arguments)


def optimize_for_training(
    model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Applies IPEX's optimisations to the model and the optimizer.

    Call this before wrapping the model in DDP, and after loading any weights: weights that are
    loaded later turn into NaN.
    """
    require(precision.dtype != torch.float16, "IPEX trains in fp32 or bfloat16, not in float16.")
    return _optimize(model.train(), precision, optimizer=optimizer)


def optimize_for_inference(model: nn.Module, precision: Precision) -> nn.Module:
    return _optimize(model.eval(), precision)
