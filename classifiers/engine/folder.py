"""The output folder: one job at a time, and never a mix of two runs."""

import contextlib
import json
import logging
import os
import socket
from pathlib import Path

from classifiers.checkpoint import CheckpointStore
from classifiers.checkpoint.store import POINTER
from classifiers.errors import UserError, require
from classifiers.files import PARTIAL_SUFFIX, explain_write_errors, locked, write_text

logger = logging.getLogger(__name__)
_RESULTS = ("metrics.json", "eval.json", "predictions.csv", "suspects.csv", "report.html")
_LOCK_WAIT_SECONDS = 2  # the ranks of a killed job need a moment to notice


class RunFolder:
    """Only rank 0 calls the methods that write."""

    def __init__(self, path: str, max_to_keep: int | None = None) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = CheckpointStore(self.path, max_to_keep)
        self.metrics = self.path / "metrics.json"
        self._job_file = self.path / ".job_id"  # of the job that began the run
        self._lock = contextlib.ExitStack()

    def lock(self) -> None:
        busy = f"Another job is running in {self.path}. Wait for it, or set train.output_dir."
        with explain_write_errors(self.path):
            if not self._lock.enter_context(locked(self.path / ".lock", _LOCK_WAIT_SECONDS, busy)):
                logger.warning(f"{self.path} cannot be locked: start only one job in it.")

    def unlock(self) -> None:
        self._lock.close()

    def holds_run(self) -> bool:
        has_metrics = self.metrics.is_file() and self.metrics.stat().st_size > 0
        return has_metrics or bool(self.checkpoints.files())

    def is_elastic_restart(self) -> bool:
        """Whether torchrun has restarted the very job that began the run in this folder."""
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        return (
            restarted
            and self._job_file.is_file()
            and self._job_file.read_text("utf-8") == _job_id()
        )

    def check_free(self, overwrite: bool, init_checkpoint: str | None) -> None:
        require(
            overwrite or not self.holds_run(),
            f"{self.path} already holds a run. Add --resume to continue it or --overwrite to "
            "replace it, or set train.output_dir.",
        )
        start = Path(init_checkpoint).expanduser().resolve() if init_checkpoint else None
        if start in [file.resolve() for file in self.checkpoints.files()]:
            raise UserError(
                f"--overwrite would delete train.init_checkpoint ({init_checkpoint}). "
                "Set another train.output_dir."
            )

    def begin(self, config: str, keep_metrics_before: int | None) -> None:
        """Clears the folder for a new run or, given an iteration, winds it back to there."""
        with explain_write_errors(self.path):
            to_delete = list(self.path.glob(f".*{PARTIAL_SUFFIX}"))
            if keep_metrics_before is None:
                to_delete += self.checkpoints.files()
                to_delete += [self.path / name for name in (POINTER, *_RESULTS)]
                to_delete += self.path.glob("events.out.tfevents.*")
            else:
                lines = (json.dumps(line) for line in self.read_metrics(keep_metrics_before))
                write_text(self.metrics, "".join(f"{line}\n" for line in lines))
            for file in to_delete:
                file.unlink(missing_ok=True)
            write_text(self.path / "config.yaml", config)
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
