"""The interface that an experiment tracker implements."""

import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Row = dict[str, float]  # a line of metrics.json
Status = Literal["finished", "stopped", "failed"]
TIMEOUT = 30.0


@dataclass(frozen=True)
class TrackedRun:
    key: str  # the same each time that the run is resumed
    folder: Path
    kind: Literal["train", "eval"]
    settings: dict[str, Any]

    @property
    def group(self) -> str | None:
        """The cross-validation that this is a fold of."""
        is_fold = self.settings.get("dataloader.train.dataset.fold") is not None
        return self.folder.parent.name if is_fold and self.folder.name.startswith("fold_") else None

    def name(self, given: str | None) -> str:
        name = given or self.group or self.folder.name
        name += f"/{self.folder.name}" if self.group else ""
        return name + (" (eval)" if self.kind == "eval" else "")


class Tracker(abc.ABC):
    """An experiment tracker.

    It is created in the job's process and pickled to a process of its own, where its methods
    are called in the order below.
    """

    package: str  # the client's module, our extra, and the name in `train.trackers`
    requirements: str
    timeout: float  # the seconds that a job waits for it at the end
    send_images = False  # whether the report goes with its images and their names
    has_run = False  # `open` sets it as soon as there is a tracked run that `close` must end

    @abc.abstractmethod
    def open(self, run: TrackedRun) -> str:
        """Begins or continues the tracked run. Returns where to find it."""

    @abc.abstractmethod
    def write(self, rows: list[Row]) -> None:
        """Sends rows of metrics. A resumed job gives all rows again, so skip those already sent."""

    @abc.abstractmethod
    def write_results(self, scores: Row, report: str | None) -> None:
        """`report` is the HTML of the page, with only what may be sent."""

    @abc.abstractmethod
    def close(self, status: Status) -> None:
        """Ends the tracked run. It is called even if an earlier call has failed."""

    def mark_ended(self, status: Status) -> None:  # noqa: B027 (it is optional)
        """Called from another thread if the job has ended and an earlier call is still busy, since
        the process may be ended before it gets to `close`."""
