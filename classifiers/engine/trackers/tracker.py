"""What a tracker is told, and what it must do."""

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
    """Made in the job's process and pickled. Its methods are called in its own, in this order."""

    package: str  # the client's module, our extra, and the name in `train.trackers`
    requirements: str
    timeout: float  # the seconds that a job waits for it at the end

    @abc.abstractmethod
    def open(self, run: TrackedRun) -> str:
        """Begins or continues the tracked run. Returns where to find it."""

    @abc.abstractmethod
    def write(self, rows: list[Row]) -> None:
        """Every job gives all rows from the first, so those that were sent must be left out."""

    @abc.abstractmethod
    def write_results(self, scores: Row, report: Path | None) -> None: ...

    @abc.abstractmethod
    def close(self, status: Status) -> None: ...
