"""Finds GPUs that are on the PCI bus but that PyTorch cannot use, and explains why."""

import contextlib
import os
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import torch

from classifiers.device import runtime
from classifiers.utils.errors import UserError

_PCI = Path("/sys/bus/pci/devices")
_DEV = Path("/dev")
_GPU_CLASSES = (0x03, 0x12)  # display controllers, and processing accelerators such as the MI300


@dataclass(frozen=True)
class _Vendor:
    name: str
    pci_id: int
    build: str  # the PyTorch build that it needs, which is also a heading in docs/devices.md
    kind: str
    driver_file: str  # a pattern in /dev
    masks: tuple[str, ...]  # the variables that hide its devices
    cards: Container[int]  # PCI device ids of the generations that PyTorch has builds for
    integrated: Container[int] = ()  # the same for integrated graphics


_VENDORS = (
    _Vendor(
        "NVIDIA", 0x10DE, "CUDA", "cuda", "nvidiactl", ("CUDA_VISIBLE_DEVICES",),
        range(0x1340, 0x10000),  # Maxwell and later
    ),
    _Vendor(
        "AMD", 0x1002, "ROCm", "cuda", "kfd",
        ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        {*range(0x66A0, 0x66B0), *range(0x7380, 0x7600)},  # Vega 20; CDNA, RDNA 2 and later
        (0x150E, 0x1586),  # Strix Point and Halo
    ),
    _Vendor(
        "Intel", 0x8086, "XPU", "xpu", "dri/renderD*",
        ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
        {*range(0x0BD0, 0x0BDC), *range(0x5690, 0x56C3), *range(0xE200, 0xE230)},  # Max, Arc A, B
        (0x7D55, 0x7D51, 0x64A0),  # the Arc graphics of Meteor, Arrow and Lunar Lake
    ),
)  # fmt: skip


def unusable_hardware() -> list[str]:
    """Returns the problem and its fix for each vendor whose GPUs this PyTorch cannot use.

    Integrated graphics are reported only if no other GPU works. On systems other than Linux, the
    list is empty.
    """
    present, build = _pci_gpus(), _torch_build()
    working = [v for v in _VENDORS if v.build == build and runtime.count_devices(v.kind)]
    messages = []
    for vendor in _VENDORS:
        models = [model for maker, model in present if maker == vendor.pci_id]
        count = sum(m in vendor.cards or (m in vendor.integrated and not working) for m in models)
        if count and vendor not in working:
            messages.append(
                f"This machine has {count} {vendor.name} GPU{'s' * (count > 1)} that PyTorch "
                f"{torch.__version__} cannot use. {_cause_and_fix(vendor, build)}"
            )
    return messages


def require_no_unusable_hardware() -> None:
    """Stops a job that asked for several GPUs, and would get CPUs beside GPUs that do not work."""
    if problems := unusable_hardware():
        raise UserError(
            f"{' '.join(problems)} To train with several processes on the CPU, which is far "
            "slower, set train.device=cpu."
        )


def _pci_gpus() -> list[tuple[int, int]]:
    """Returns each GPU's vendor id and model id. The bus lists a GPU even without a driver."""
    gpus = []
    for folder in _PCI.glob("*"):
        with contextlib.suppress(OSError, ValueError):
            if _read_id(folder / "class") >> 16 in _GPU_CLASSES:
                gpus.append((_read_id(folder / "vendor"), _read_id(folder / "device")))
    return gpus


def _read_id(file: Path) -> int:
    return int(file.read_text(), 16)


def _torch_build() -> str:
    versions = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda, "XPU": torch.version.xpu}
    return next((name for name, version in versions.items() if version), "CPU")


def _cause_and_fix(vendor: _Vendor, build: str) -> str:
    see_docs = f'as "{vendor.build}" in docs/devices.md says'
    files = list(_DEV.glob(vendor.driver_file))
    no_driver = (
        f"The driver's /dev/{vendor.driver_file} is missing: install the {vendor.name} driver, or "
        "give this container or job access to the GPUs."
    )
    if build != vendor.build:
        wrong_build = f"It is built for {build}: install the {vendor.build} build, {see_docs}."
        return wrong_build if files else f"{wrong_build} {no_driver}"
    if not files:
        return no_driver
    if not any(os.access(file, os.R_OK | os.W_OK) for file in files):
        return f"You may not open {files[0]}: join the group that owns it, and log in again."
    for name in vendor.masks:
        if name in os.environ:
            return f"{name}={os.environ[name]!r} may be the cause: correct it, or unset it."
    return f"The driver may be too old for this build: update it, or install another, {see_docs}."


if __name__ == "__main__":  # the end of `make setup`
    for problem in unusable_hardware():
        print(f"warning: {problem}")
