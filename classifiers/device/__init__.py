"""Devices, precision and process groups. This is the only package with vendor-specific code."""

from classifiers.device.buffers import BufferPool
from classifiers.device.host import cores_per_process, default_workers
from classifiers.device.precision import Precision, choose_precision
from classifiers.device.runtime import CPU, Device, select_device

__all__ = [
    "CPU",
    "BufferPool",
    "Device",
    "Precision",
    "choose_precision",
    "cores_per_process",
    "default_workers",
    "select_device",
]
