"""The output folder: one job at a time, and never a mix of two runs."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import time
from pathlib import Path

from classifiers.checkpoint import CheckpointStore
from classifiers.checkpoint.store import POINTER
from classifiers.errors import UserError, require
from classifiers.files import PARTIAL_SUFFIX, explain_write_errors, write_text

logger = logging.getLogger(__name__)
_RESULTS = ("metrics.json", "eval.json", "predictions.csv", "suspects.csv", "report.html")
_LOCK_WAIT_SECONDS = 2  # the ranks of a killed job need a moment to notice


class RunFolder:
    """Only rank 0 calls the methods that write."""

    def __init__(self, path: str, max_to_keep: int | None = None) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = CheckpointStore(self.path, max_to_keep)
        self.metrics = self.path / "metrics.json"
        self._lock: int | None = None

    def lock(self) -> None:
        """The kernel drops the lock when its process dies, so there is never a stale one."""
        with explain_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:  # lockf, since forked workers would inherit flock's
                return fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    return logger.warning(
                        f"{self.path} cannot be locked: start only one job in it."
                    )
                require(
                    time.monotonic() < deadline,
                    f"Another job is running in {self.path}. Wait for it, or set train.output_dir.",
                )
                time.sleep(0.1)

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def holds_run(self) -> bool:
        has_metrics = self.metrics.is_file() and self.metrics.stat().st_size > 0
        return has_metrics or bool(self.checkpoints.files())

    def is_elastic_restart(self) -> bool:
        """Whether torchrun has restarted the very job that began the run in this folder."""
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        return restarted and self._lock is not None and os.pread(self._lock, 4096, 0) == _job_id()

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
            doomed = list(self.path.glob(f".*{PARTIAL_SUFFIX}"))
            if keep_metrics_before is None:
                doomed += self.checkpoints.files()
                doomed += [self.path / name for name in (POINTER, *_RESULTS)]
                doomed += self.path.glob("events.out.tfevents.*")
            else:
                lines = (json.dumps(line) for line in self.read_metrics(keep_metrics_before))
                write_text(self.metrics, "".join(f"{line}\n" for line in lines))
            for file in doomed:
                file.unlink(missing_ok=True)
            write_text(self.path / "config.yaml", config)
            if self._lock is not None:
                os.ftruncate(self._lock, 0)
                os.pwrite(self._lock, _job_id(), 0)

    def read_metrics(self, before: float = float("inf")) -> list[dict[str, float]]:
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # cut off by a kill
                if (line := json.loads(text))["iteration"] < before:
                    lines.append(line)
        return lines


def _job_id() -> bytes:
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return (f"{socket.gethostname()} {os.getppid()}" if run_id == "none" else run_id).encode()
