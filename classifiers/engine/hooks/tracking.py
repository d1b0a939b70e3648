"""The hook that passes a run's settings, metrics.json and results on to `train.trackers`."""

import contextlib
import importlib.util
import json
import math
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

from detectron2.utils import comm
from omegaconf import DictConfig, ListConfig, OmegaConf

from classifiers.config import build, dump_config, flatten
from classifiers.config.save import is_tracker_key
from classifiers.credentials import hide_credentials
from classifiers.device.distributed import on_main
from classifiers.engine.trackers import TRACKERS, Tracker
from classifiers.engine.trackers.process import TrackerProcess
from classifiers.engine.trackers.tracker import Row, Status, TrackedRun
from classifiers.engine.trainer import Hook
from classifiers.errors import UserError, install_hint, require, suggestion
from classifiers.files import explain_write_errors, write_text

_KEY_FILE = ".tracked_run"


def build_trackers(config: Any) -> list[Tracker]:
    """From `train.trackers`. All ranks must call it, and only rank 0 needs the packages."""
    items = [config] if isinstance(config, str) else list(config or ())
    trackers = []
    for item in items:
        tracker = TRACKERS[item]() if isinstance(item, str) and item in TRACKERS else build(item)
        require(
            isinstance(tracker, Tracker),
            f"train.trackers takes {', '.join(TRACKERS)} and lazy calls of a tracker, not "
            f"{hide_credentials(str(item))!r:.80}.{suggestion(str(item).lower(), TRACKERS)}",
        )
        require(0 < tracker.timeout < 1e9, "A tracker's timeout must be positive and finite.")
        trackers.append(tracker)
    names = [tracker.package for tracker in trackers]
    require(len(set(names)) == len(names), "train.trackers has the same tracker twice.")
    if trackers:
        on_main(lambda: _check_installed(trackers))
    return trackers


def _check_installed(trackers: list[Tracker]) -> None:
    for tracker in trackers:
        found = importlib.util.find_spec(tracker.package)
        if not (found and found.origin):  # a mere folder of that name has no origin
            hint = install_hint(tracker.package, tracker.requirements)
            raise UserError(
                f"train.trackers needs {tracker.package}, which is not installed: {hint}."
            )


def settings_of(cfg: DictConfig) -> dict[str, Any]:
    """A resolved config's values by dotted key. Environment variables stay unread."""
    settings = {k: v for k, v in flatten(dump_config(cfg)).items() if not is_tracker_key(k)}
    for key, value in settings.items():
        if isinstance(value, str) and "${" in value and "oc.env" not in value:
            found = OmegaConf.select(cfg, key, throw_on_resolution_failure=False)
            found = list(found) if isinstance(found, ListConfig) else found
            with contextlib.suppress(TypeError):  # an object, or a group of keys
                value = json.loads(json.dumps(found))
        settings[key] = hide_credentials(value) if isinstance(value, str) else value
    return settings


class Tracking(Hook):
    """Follows `Begin`, so that a run which cannot take a step leaves the tracked one alone.

    It is needed even with no trackers, to make a new run forget the old one's key.
    """

    def __init__(
        self,
        trackers: list[Tracker],
        folder: Path,
        cfg: DictConfig,
        is_new: bool = False,
        kind: Literal["train", "eval"] = "train",
    ) -> None:
        self.trackers = trackers if comm.is_main_process() else []
        self.folder, self.is_new, self.kind = folder.absolute(), is_new, kind
        self.settings = settings_of(cfg) if self.trackers else {}
        self._processes: list[TrackerProcess] | None = None
        self._metrics: IO[bytes] | None = None

    def after_step(self) -> None:
        self.open()
        self._send_rows()

    def open(self) -> None:
        if self._processes is not None:
            return
        self._processes = []
        if self.is_new and comm.is_main_process():
            with explain_write_errors(self.folder):
                (self.folder / _KEY_FILE).unlink(missing_ok=True)
        if self.trackers:
            run = TrackedRun(self._key(), self.folder, self.kind, self.settings)
            self._processes = [TrackerProcess(tracker, run) for tracker in self.trackers]

    def _key(self) -> str:
        key, file = uuid.uuid4().hex, self.folder / _KEY_FILE
        if self.kind == "train":
            with contextlib.suppress(OSError, ValueError):
                return uuid.UUID(file.read_text().strip()).hex
            write_text(file, key)
        return key

    def _call(self, method: str, *arguments: Any) -> None:
        for process in self._processes or ():
            process.call(method, *arguments)

    def _send_rows(self) -> None:
        if not (self._processes and self.kind == "train"):
            return
        rows = []
        with contextlib.suppress(OSError):  # a new run has no file until its first step is over
            self._metrics = self._metrics or (self.folder / "metrics.json").open("rb")
            for line in self._metrics.readlines():
                with contextlib.suppress(ValueError):  # cut off by a full disk
                    rows.append(json.loads(line))
        if rows:
            self._call("write", rows)

    def _send_results(self) -> None:
        results, report = {}, self.folder / "report.html"
        with contextlib.suppress(OSError, ValueError):
            results = json.loads((self.folder / "eval.json").read_bytes())
        if self.kind == "train" and "weights" in results:  # of `--eval-only`, since the run ended
            return
        scores: Row = {
            f"final/{name}": value
            for name, value in results.items()
            if type(value) in (int, float) and math.isfinite(value) and name != "iteration"
        }
        self._call("write_results", scores, report if report.is_file() else None)

    @contextlib.contextmanager
    def running(self, stop_signal: Callable[[], int]) -> Iterator[None]:
        """Ends the tracked runs as its block ends. A signal cuts the wait for them short."""
        status: Status = "stopped"
        try:
            yield
            status = "finished"
            self.open()  # for a job with no step to take
        except Exception:
            status = "failed"
            raise
        finally:
            self._send_rows()
            if self._metrics:
                self._metrics.close()
            if self._processes and status == "finished":
                self._send_results()
            self._call("close", status)
            since, before = time.monotonic(), stop_signal()
            for process in self._processes or ():
                process.wait(since, lambda: stop_signal() != before)
