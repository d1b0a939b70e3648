"""Describes a device for a bug report: its memory, driver and library versions."""

import contextlib
from pathlib import Path

import torch

from classifiers.device.runtime import Device


def describe(device: Device) -> dict[str, str]:
    if not device.is_gpu:
        return {"instructions": torch.backends.cpu.get_cpu_capability()}
    properties = device.api.get_device_properties(device.torch)
    facts = {"memory": f"{properties.total_memory / 2**30:.0f} GiB"}
    if device.kind == "xpu":
        facts |= {"driver": properties.driver_version, "oneAPI": str(torch.version.xpu)}
    elif device.kind == "cuda":
        hip = torch.version.hip
        with contextlib.suppress(OSError):  # WSL and the kernel's own amdgpu have no such file
            file = Path("/sys/module", "amdgpu" if hip else "nvidia", "version")
            facts["driver"] = file.read_text().strip()
        facts["architecture"] = (
            properties.gcnArchName if hip else f"{properties.major}.{properties.minor}"
        )
        facts["ROCm" if hip else "CUDA"] = str(hip or torch.version.cuda)
        facts["MIOpen" if hip else "cuDNN"] = str(torch.backends.cudnn.version())
        if torch.distributed.is_nccl_available():
            facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts
