"""The output folder: one job at a time, never a mix of two runs, and nothing of the user's lost."""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Iterable
from pathlib import Path

from classifiers.checkpoint import CheckpointStore
from classifiers.checkpoint.store import BEST, FINAL, POINTER
from classifiers.errors import require
from classifiers.evaluation.tester import PROBABILITIES
from classifiers.files import explain_write_errors, locked, partial_files, write_text
from classifiers.outputs import Place, claim, has_content, is_ours, set_aside

logger = logging.getLogger(__name__)
_RESULTS = {
    "eval.json": "evaluation",
    "predictions.csv": "scored images",
    "suspects.csv": "suspects",
    "report.html": "report",
}
_LOCK_WAIT_SECONDS = 2  # the ranks of a killed job need a moment to notice
ADVICE = "Move it or set train.output_dir; or, except to resume training, add --overwrite."


class RunFolder:
    """Only rank 0 calls the methods that write."""

    def __init__(self, path: str, max_to_keep: int | None = None) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = CheckpointStore(self.path, max_to_keep)
        self.metrics, self.config = self.path / "metrics.json", self.path / "config.yaml"
        self._job_file = self.path / ".classifiers_job"  # says which job began the run
        self._lock = contextlib.ExitStack()

    @property
    def _results(self) -> dict[Path, str]:
        """Few runs write probabilities, so another file of that name is left alone."""
        files = {self.path / name: kind for name, kind in _RESULTS.items()}
        optional = self.path / PROBABILITIES
        return files | ({optional: "probabilities"} if is_ours(optional, "probabilities") else {})

    def lock(self) -> None:
        busy = f"Another job is running in {self.path}. Wait for it, or set train.output_dir."
        with explain_write_errors(self.path):
            if not self._lock.enter_context(locked(self.path / ".lock", _LOCK_WAIT_SECONDS, busy)):
                logger.warning(f"{self.path} cannot be locked: start only one job in it.")

    def unlock(self) -> None:
        self._lock.close()

    def holds_run(self) -> bool:
        files = self.checkpoints.files()
        return is_ours(self.metrics, "metrics") or any(is_ours(f, "checkpoint") for f in files)

    def is_elastic_restart(self) -> bool:
        """Whether torchrun has restarted the very job that began the run in this folder."""
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" or not self._job_file.is_file():
            return False
        return self._job_file.read_text("utf-8") == _job_id()

    def check_free(self, overwrite: bool) -> None:
        require(
            overwrite or not self.holds_run(),
            f"{self.path} already holds a run. Add --resume to continue it or --overwrite to "
            "replace it, or set train.output_dir.",
        )

    def claim_for_training(
        self, is_new: bool, overwrite: bool, inputs: list[Place | None], images: Iterable[Place]
    ) -> None:
        files = self._results | {self.config: "config", self.metrics: "metrics"}
        if is_new:
            names = [self.path / BEST, self.path / FINAL, *self.checkpoints.files()]
            files |= dict.fromkeys(names, "checkpoint") | {
                self.path / POINTER: "checkpoint pointer"
            }
        self._claim(files, overwrite, inputs, images)

    def claim_for_scoring(
        self, overwrite: bool, inputs: list[Place | None], images: Iterable[Place]
    ) -> None:
        config = {} if self.holds_run() else {self.config: "config"}
        self._claim(self._results | config, overwrite, inputs, images)

    def _claim(
        self,
        files: dict[Path, str],
        overwrite: bool,
        inputs: list[Place | None],
        images: Iterable[Place],
    ) -> None:
        was_used = self.holds_run() or is_ours(self.path / "eval.json", "evaluation")
        if (was_used or self._job_file.exists()) and is_ours(self.config, "config"):
            files.pop(self.config, None)  # a job here wrote it, so it may be run and replaced
        claim(files, overwrite, inputs, images, ADVICE)

    def begin(self, config: str) -> None:
        """Clears the folder for a new run."""
        if not self.holds_run():
            self.set_results_aside()
        self.clear()
        self._note_start(config)

    def clear(self) -> None:
        events = self.path.glob("events.out.tfevents.*")
        old = [*self.checkpoints.files(), self.path / POINTER, self.metrics, *self._results]
        with explain_write_errors(self.path):
            for file in [*old, *(file for file in events if is_ours(file, "events"))]:
                if has_content(file):  # a link to an empty file stays, to be written through
                    file.unlink()

    def rewind(self, config: str, iteration: int) -> None:
        """Winds the folder back to before `iteration`, for a resumed run."""
        if has_content(self.path / "report.html"):  # of a finished run, or of --eval-only
            self.set_results_aside()
        set_aside(self.path, (f for f in self.checkpoints.files() if not is_ours(f, "checkpoint")))
        lines = (json.dumps(line) for line in self.read_metrics(iteration))
        write_text(self.metrics, "".join(f"{line}\n" for line in lines))
        self._note_start(config)

    def begin_scoring(self, config: str) -> None:
        """Makes room for the results of `--eval-only`."""
        self.set_results_aside()
        if not self.holds_run():
            write_text(self.config, config)

    def set_results_aside(self) -> None:
        """With their config, unless that is a run's."""
        if any(map(has_content, self._results)):
            set_aside(self.path, [*self._results, *([] if self.holds_run() else [self.config])])

    def _note_start(self, config: str) -> None:
        with explain_write_errors(self.path):
            for file in partial_files(self.path):
                file.unlink(missing_ok=True)
        write_text(self.config, config)
        write_text(self._job_file, _job_id())

    def read_metrics(self, before: float = float("inf")) -> list[dict[str, float]]:
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # cut off by a kill
                if (line := json.loads(text))["iteration"] < before:
                    lines.append(line)
        return lines


def _job_id() -> str:
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return f"{socket.gethostname()} {os.getppid()}" if run_id == "none" else run_id
