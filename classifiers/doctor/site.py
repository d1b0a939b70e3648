"""What every check is given. Nothing heavy is imported until a check asks for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from classifiers.device import Device


@dataclass
class Site:
    """This process's place among the ranks. They share `folder`, which is deleted at the end."""

    folder: Path
    device_name: str = "auto"
    rank: int = 0
    world_size: int = 1
    url: str = ""

    def device(self) -> "Device":
        """Set up as for training."""
        from classifiers.device import select_device

        device = select_device(self.device_name, self.rank, self.world_size)
        device.activate()
        return device

    def join(self) -> "Device":
        """The same, and connected to the other ranks from now on."""
        from detectron2.utils import comm

        from classifiers.device.distributed import join_job

        device = self.device()
        if comm.get_world_size() < self.world_size:
            join_job(device, self.url, self.rank, self.world_size, self.world_size)
        return device
