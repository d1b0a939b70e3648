"""Manages a run's output folder, so that runs never mix and no file of the user's is lost."""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from classifiers.checkpoint import CheckpointStore
from classifiers.checkpoint.store import BEST, CHECKPOINT, FINAL, POINTER
from classifiers.config.save import HEADER
from classifiers.engine.tester import PROBABILITIES, holds_probabilities
from classifiers.outputs import (
    RUN_FILE,
    Output,
    Place,
    claim,
    entry_of,
    has_content,
    is_ours,
    record_of,
    run_output,
    set_aside,
)
from classifiers.utils.errors import Spelling, require
from classifiers.utils.files import explain_write_errors, locked, remove_partial_files, write_text
from classifiers.utils.validation import parse_json

logger = logging.getLogger(__name__)
_RESULTS = ("eval.json", "predictions.csv", "suspects.csv", "report.html")
_EVENTS = "events.out.tfevents.*"
_LOCK_WAIT_SECONDS = 2  # the ranks of a killed job need a moment to notice


def overwrite_advice(say: Spelling) -> str:
    return f"Move it or set {say.output_dir}; or, except to resume training, add {say.overwrite}."


class RunFolder:
    """A run's output folder. Only rank 0 calls the methods that write.

    A file that the run would overwrite, and that we did not write, is set aside if a job has
    used the folder before. Otherwise the job is refused, since the folder may have been named
    by mistake.
    """

    def __init__(self, path: str, max_to_keep: int | None = None) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = CheckpointStore(self.path, max_to_keep)
        self.metrics, self.config = self.path / "metrics.json", self.path / "config.yaml"
        self._job_file = self.path / ".classifiers_job"  # says which job began the run
        self._lock = contextlib.ExitStack()

    @property
    def _results(self) -> list[Path]:
        """The result files. A `probabilities.csv` counts only if a run wrote it."""
        optional = [PROBABILITIES] if holds_probabilities(self.path) else []
        return [self.path / name for name in (*_RESULTS, *optional)]

    def lock(self) -> None:
        busy = f"Another job is running in {self.path}. Wait for it, or set train.output_dir."
        with explain_write_errors(self.path):
            if not self._lock.enter_context(locked(self.path / ".lock", _LOCK_WAIT_SECONDS, busy)):
                logger.warning(f"{self.path} cannot be locked: start only one job in it.")
        remove_partial_files(self.path)

    def unlock(self) -> None:
        self._lock.close()

    def holds_run(self) -> bool:
        files = list(filter(has_content, [self.metrics, *self.checkpoints.files()]))
        return bool(files) and (self._has_job_files() or any(map(entry_of, files)))

    def holds_scores(self) -> bool:
        scores = self.path / "eval.json"
        return has_content(scores) and (self._has_job_files() or bool(entry_of(scores)))

    def _has_job_files(self) -> bool:
        """These files identify a run of an earlier release, which kept no record of outputs."""
        return self._job_file.exists() or self._has_saved_config()

    def _has_saved_config(self) -> bool:
        if not os.path.isfile(self.config):
            return False
        with contextlib.suppress(OSError), open(self.config, "rb") as file:
            return bool(entry_of(self.config)) or file.read(len(HEADER)) == HEADER.encode()
        return False

    def _was_used(self) -> bool:
        return self._job_file.exists() or self.holds_run() or self.holds_scores()

    def is_elastic_restart(self) -> bool:
        """Whether torchrun has restarted the very job that began the run in this folder."""
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" or not self._job_file.is_file():
            return False
        return self._job_file.read_text("utf-8") == _job_id()

    def check_free(self, overwrite: bool) -> None:
        require(
            overwrite or not self.holds_run(),
            lambda say: f"{self.path} already holds a run. Add {say.resume} to continue it or "
            f"{say.overwrite} to replace it, or set {say.output_dir}.",
        )

    def claim_log(self, overwrite: bool) -> None:
        """Checks that log.txt may be appended to. Only its start must match the record."""
        claim(
            {self.path / "log.txt": RUN_FILE},
            overwrite or self._was_used(),
            advice=overwrite_advice,
        )

    def claim_for_training(
        self, is_new: bool, overwrite: bool, inputs: list[Place | None], images: Iterable[Place]
    ) -> None:
        files = dict.fromkeys([*self._results, self.config, self.metrics], RUN_FILE)
        if is_new:
            checkpoints = [self.path / BEST, self.path / FINAL, *self.checkpoints.files()]
            files |= dict.fromkeys(checkpoints, CHECKPOINT) | {self.path / POINTER: RUN_FILE}
        self._claim(files, overwrite, inputs, images)

    def claim_for_scoring(
        self, overwrite: bool, inputs: list[Place | None], images: Iterable[Place]
    ) -> None:
        files = [*self._results, *([] if self.holds_run() else [self.config])]
        self._claim(dict.fromkeys(files, RUN_FILE), overwrite, inputs, images)

    def _claim(
        self,
        files: dict[Path, str],
        overwrite: bool,
        inputs: list[Place | None],
        images: Iterable[Place],
    ) -> None:
        was_used = self._was_used() or is_ours(self.config, RUN_FILE)
        if was_used and self._has_saved_config():
            files.pop(self.config, None)  # a job here wrote it, so it may be run and replaced
        claim(files, overwrite or was_used, inputs, images, overwrite_advice)

    def begin(self, config: str) -> None:
        """Clears the folder for a new run."""
        if not self.holds_run():
            self.set_results_aside()
        self.clear()
        self._record_start(config)

    def clear(self) -> None:
        """Deletes the run's unchanged files, and sets aside those that would mix with a new run's.

        Users' copies of checkpoints stay where they are, as do other programs' events.
        """
        store, is_unrecorded = self.checkpoints, self._is_unrecorded()
        events = [file for file in self.path.glob(_EVENTS) if is_unrecorded or entry_of(file)]
        files = [self.path / POINTER, self.metrics, *self._results, *events]
        unchanged = [file for file in files if is_ours(file, RUN_FILE) and file != self.metrics]
        # What a killed job had appended is not on the record, so it may have been edited.
        if (
            (entry := entry_of(self.metrics))
            and not entry.is_growing
            and self._are_metrics_unedited()
        ):
            unchanged.append(self.metrics)
        checkpoints = filter(store.could_be_resumed, store.remove(store.files()))
        others = [*checkpoints, *(file for file in files if file not in unchanged)]
        set_aside(self.path, others + ([] if is_ours(self.config, RUN_FILE) else [self.config]))
        with explain_write_errors(self.path):
            for file in filter(
                has_content, unchanged
            ):  # a link to an empty file is written through
                file.unlink()

    def _is_unrecorded(self) -> bool:
        return has_content(self.metrics) and self.holds_run() and not entry_of(self.metrics)

    def _are_metrics_unedited(self) -> bool:
        """Whether metrics.json is as we wrote it. A kill may have cut off its last line."""
        if not is_ours(self.metrics, RUN_FILE):
            return False
        *complete_lines, last = self.metrics.read_bytes().split(b"\n")
        return len(self.read_metrics()) >= len(complete_lines) and last[:1] in (b"", b"{")

    def rewind(self, config: str, iteration: int) -> None:
        """Removes the metrics from `iteration` on, and outdated results, for a resumed run."""
        if self._is_unrecorded():  # its events then make way when the run is replaced
            for file in self.path.glob(_EVENTS):
                record_log(file, kind="events of an earlier release")
        has_report = has_content(self.path / "report.html")  # of a finished run, or of --eval-only
        results = [file for file in self._results if has_report or not is_ours(file, RUN_FILE)]
        changed = [] if self._are_metrics_unedited() else [self.metrics]
        changed += [] if is_ours(self.config, RUN_FILE) else [self.config]
        set_aside(self.path, results, copies=changed)
        lines = (json.dumps(line) for line in self.read_metrics(iteration))
        write_text(Output(self.metrics, RUN_FILE, "replace"), "".join(f"{n}\n" for n in lines))
        self._record_start(config)

    def begin_scoring(self, config: str) -> None:
        """Makes room for the results of `--eval-only`."""
        self.set_results_aside()
        if not self.holds_run():
            write_text(run_output(self.config), config)

    def set_results_aside(self) -> None:
        """Moves earlier results away, with config.yaml unless that belongs to a training run."""
        if any(map(has_content, self._results)):
            set_aside(self.path, [*self._results, *([] if self.holds_run() else [self.config])])

    def _record_start(self, config: str) -> None:
        """Writes config.yaml and the job's id. A user's config.yaml has been set aside by now."""
        write_text(Output(self.config, RUN_FILE, "replace"), config)
        write_text(self._job_file, _job_id())

    def read_scores(self) -> dict[str, Any]:
        """The content of eval.json. It is empty if nothing was evaluated."""
        file = self.path / "eval.json"
        return parse_json(dict[str, object], file.read_bytes(), str(file)) if file.is_file() else {}

    def read_metrics(self, before: float = float("inf")) -> list[dict[str, float]]:
        """Returns the lines of metrics.json whose iteration is below `before`."""
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            with contextlib.suppress(ValueError, KeyError):  # cut off by a kill
                if (line := parse_json(dict[str, float], text))["iteration"] < before:
                    lines.append(line)
        return lines


def record_log(path: Path, is_growing: bool = True, kind: str = RUN_FILE) -> None:
    """Records a file that is appended to, as far as it has been written."""
    record, name = record_of(path)
    with explain_write_errors(path):
        record.add(name, kind, is_growing)


def _job_id() -> str:
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return f"{socket.gethostname()} {os.getppid()}" if run_id == "none" else run_id
