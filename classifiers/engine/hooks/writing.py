"""The hook that writes metrics and shows progress."""

import contextlib
import dataclasses
import logging
import secrets
from pathlib import Path

from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter

from classifiers.engine.folder import record_log
from classifiers.engine.hooks.evaluation import Evaluation
from classifiers.engine.progress import ProgressWriter
from classifiers.engine.setup.length import Length
from classifiers.engine.trainer import Hook, Meter
from classifiers.outputs import RUN_FILE, is_ours
from classifiers.utils.errors import UserError
from classifiers.utils.files import explain_write_errors

logger = logging.getLogger(__name__)


class Logging(Hook):
    """Writes one line each period, and one for each step that has an evaluation."""

    _STEPS_TO_JUDGE_WAITING = 50

    def __init__(
        self,
        folder: Path,
        length: Length,
        period: int,
        eval_period: int | None = 0,
        evaluation: Evaluation | None = None,
    ) -> None:
        self.folder, self.length, self.period = folder, length, period
        self.eval_period, self.evaluation = eval_period, evaluation
        self._writers: list[EventWriter] = []
        self._progress: ProgressWriter | None = None
        self._written = self._first = Meter()
        self._warned = False
        self._events_suffix = f".{secrets.token_hex(4)}"  # tells our events file from others'
        self._inodes: dict[Path, int] = {}  # of the files that are being appended to

    def before_train(self) -> None:
        if comm.is_main_process():
            self._progress = ProgressWriter(self.length, self.trainer.start_iter, self._scores)
            self._writers = [self._progress]

    def _scores(self) -> list[str]:
        return self.evaluation.progress_figures if self.evaluation else []

    def _open_files(self) -> None:
        """Runs after the first step. Until then, the files still belong to the previous run."""
        start = self.trainer.start_iter
        events = dict(purge_step=start or None, filename_suffix=self._events_suffix)
        with explain_write_errors(self.folder):
            self._writers.append(JSONWriter(str(self.folder / "metrics.json")))
            self._writers.append(TensorboardXWriter(str(self.folder), **events))
            self._record_new_files()

    def _record_new_files(self) -> None:
        """Records our log files. detectron2's main branch creates the events file late."""
        for file in [self.folder / "metrics.json", *self.folder.glob(f"*{self._events_suffix}")]:
            if file not in self._inodes:
                record_log(file)
                self._inodes[file] = file.stat().st_ino

    def after_step(self) -> None:
        trainer = self.trainer
        if self._writers == [self._progress]:
            self._open_files()
        evaluated = self.length.is_evaluation_due(trainer.iter, self.eval_period)
        evaluated |= self.length.is_start(trainer.iter)
        if evaluated or trainer.is_last or (trainer.iter + 1) % self.period == 0:
            scalars = trainer.take_losses() | {"lr": trainer.lr} | self._speed()
            trainer.storage.put_scalars(**scalars, smoothing_hint=False)
            trainer.split.share_unreadable()
            with explain_write_errors(self.folder / "metrics.json"):
                for writer in self._writers:
                    writer.write()
                if len(self._inodes) == 1:
                    self._record_new_files()
        if self._progress:
            self._progress.advance(trainer.iter + 1)

    def _speed(self) -> dict[str, float]:
        now = dataclasses.replace(self.trainer.meter)
        recent, steady, self._written = now - self._written, now - self._first, now
        self._first = self._first if self._first.steps else now  # the first period is warm-up
        if not recent.steps:
            return {"eta_seconds": 0.0}
        if steady.steps >= self._STEPS_TO_JUDGE_WAITING and not self._warned:
            self._warned = (share := steady.data_seconds / steady.seconds) > 0.5
            if self._warned:
                logger.warning(
                    f"Training waits for data {share:.0%} of the time. Try more workers, a packed "
                    "dataset or dataloader.pipeline=gpu; `classifiers benchmark-loader` times them."
                )
        steps_left = self.trainer.max_iter - self.trainer.iter - 1
        return {
            "time": recent.seconds / recent.steps,
            "data_time": recent.data_seconds / recent.steps,
            "images_per_second": recent.images / recent.seconds,
            "eta_seconds": steps_left * steady.seconds / steady.steps,
        }

    def after_train(self) -> None:
        for writer in self._writers:
            with contextlib.suppress(OSError):
                writer.close()
        for file, inode in self._inodes.items():
            with contextlib.suppress(OSError, UserError):
                if file.stat().st_ino == inode and is_ours(file, RUN_FILE):  # no editor saved it
                    record_log(file, is_growing=False)
