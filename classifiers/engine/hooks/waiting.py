"""The hook that keeps the ranks from starting a step while one of them is still in a hook."""

from classifiers.device.distributed import wait_for_all
from classifiers.engine.trainer import Hook


class WaitForRanks(Hook):
    """Waits for all ranks before the first step, since averaging gradients has a timeout.

    Args:
        every_step: wait before each step. Our hooks wait after their slow work, but a user's hook
            may be slow on one rank at any step.
    """

    def __init__(self, every_step: bool) -> None:
        self.every_step = every_step

    def before_step(self) -> None:
        if self.every_step or self.trainer.iter == self.trainer.start_iter:
            wait_for_all()
