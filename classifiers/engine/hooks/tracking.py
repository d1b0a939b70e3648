"""The hook that passes a run's settings, metrics.json and results on to `train.trackers`."""

import contextlib
import importlib.util
import math
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

from detectron2.utils import comm
from omegaconf import DictConfig

from classifiers.config import build
from classifiers.device.distributed import on_main
from classifiers.engine.tester import is_of_eval_only
from classifiers.engine.trackers import TRACKERS, Tracker
from classifiers.engine.trackers.outgoing import settings_of, without_images, without_link_paths
from classifiers.engine.trackers.process import TrackerProcess
from classifiers.engine.trackers.tracker import Row, Status, TrackedRun
from classifiers.engine.trainer import Hook
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.errors import UserError, install_hint, require, suggestion
from classifiers.utils.files import explain_write_errors, write_text
from classifiers.utils.validation import parse_json

_KEY_FILE = ".tracked_run"


def build_trackers(config: Any) -> list[Tracker]:
    """Builds `train.trackers`. All ranks must call it, and only rank 0 needs the packages."""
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
        require(
            isinstance(tracker.send_images, bool),
            f"A tracker's send_images is true or false, not {tracker.send_images!r}.",
        )
        trackers.append(tracker)
    names = [tracker.package for tracker in trackers]
    require(len(set(names)) == len(names), "train.trackers has the same tracker twice.")
    if trackers:
        on_main(lambda: _check_installed(trackers))
    return trackers


def _check_installed(trackers: list[Tracker]) -> None:
    for tracker in trackers:
        spec = importlib.util.find_spec(tracker.package)
        if not (spec and spec.origin):  # a mere folder of that name has no origin
            hint = install_hint(tracker.package, tracker.requirements)
            raise UserError(
                f"train.trackers needs {tracker.package}, which is not installed: {hint}."
            )


class Tracking(Hook):
    """Sends the run to the trackers. It comes after `Begin`, so a failed first step sends nothing.

    It is needed even without trackers, since a new run must delete the previous run's key.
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
                    rows.append(parse_json(dict[str, float], line))
        if rows:
            self._call("write", rows)

    def _send_results(self) -> None:
        results, report = {}, None
        with contextlib.suppress(OSError, ValueError):
            report = without_link_paths((self.folder / "report.html").read_text(encoding="utf-8"))
        with contextlib.suppress(OSError, ValueError):
            results = parse_json(dict[str, object], (self.folder / "eval.json").read_bytes())
        if self.kind == "train" and is_of_eval_only(results):  # written since the run ended
            return
        scores = _scores_in(results, "final")
        if isinstance(test := results.get("test"), dict):
            scores |= _scores_in(test, "test")
        for tracker, process in zip(self.trackers, self._processes or ()):
            page = without_images(report) if report and not tracker.send_images else report
            process.call("write_results", scores, page)

    @contextlib.contextmanager
    def running(self, stop_signal: Callable[[], int]) -> Iterator[None]:
        """Closes the tracked runs when the block ends. A signal shortens the wait for uploads."""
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


def _scores_in(results: dict[str, Any], prefix: str) -> Row:
    """Returns the finite numbers in a part of eval.json, with those of each of several outputs."""
    scores: Row = {
        f"{prefix}/{name}": value
        for name, value in results.items()
        if type(value) in (int, float) and math.isfinite(value) and name != "iteration"
    }
    if isinstance(outputs := results.get("outputs"), dict):
        for name, output in outputs.items():
            scores |= _scores_in(output, f"{prefix}/outputs/{name}") if type(output) is dict else {}
    return scores
