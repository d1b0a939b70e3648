"""The clock that `auto` works against."""

import contextlib
import time
from collections.abc import Iterator

from classifiers.device.distributed import on_main


class Budget:
    """A number of seconds, of which some may have been spent by an earlier call.

    Args:
        started: the `time.monotonic()` at which this call began.
    """

    def __init__(self, seconds: float, started: float, spent_earlier: float = 0.0) -> None:
        self.seconds, self._origin = seconds, started - spent_earlier

    def spent(self) -> float:
        """The seconds spent so far, by this process's clock."""
        return time.monotonic() - self._origin

    def left(self) -> float:
        """The seconds left by rank 0's clock, so that all ranks decide alike. All must call it."""
        return on_main(lambda: self.seconds - self.spent())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Does not count the time of a block, such as a download."""
        start = time.monotonic()
        try:
            yield
        finally:
            self._origin += time.monotonic() - start
