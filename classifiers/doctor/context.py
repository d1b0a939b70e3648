"""`CheckContext`, the argument of every check. It imports torch only when a check needs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from classifiers.device import Device


@dataclass
class CheckContext:
    """Tells a check which rank it runs on, and which device to use.

    All ranks share the scratch `folder`, which is deleted at the end. They connect at `url`.
    """

    folder: Path
    device_name: str = "auto"
    rank: int = 0
    world_size: int = 1
    url: str = ""

    def device(self) -> "Device":
        """Returns this rank's device, set up as for training."""
        from classifiers.device import select_device

        device = select_device(self.device_name, self.rank, self.world_size)
        device.activate()
        return device

    def join(self) -> "Device":
        """Returns this rank's device, after connecting to the other ranks if not yet connected."""
        from detectron2.utils import comm

        from classifiers.device.distributed import join_job

        device = self.device()
        if comm.get_world_size() < self.world_size:
            join_job(device, self.url, self.rank, self.world_size, self.world_size)
        return device
