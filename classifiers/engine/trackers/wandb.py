"""Sends a run to Weights & Biases."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

from classifiers.engine.trackers.tracker import TIMEOUT, Row, Status, TrackedRun, Tracker
from classifiers.utils.files import write_text

_EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}  # 255 is the client's own for Ctrl-C


class WandB(Tracker):
    """What is not given comes from WANDB_PROJECT and the client's other variables.

    Args:
        project: `classifiers`, if no variable names one either.
        name: likewise the output folder's.
        mode: `online` or `offline`.
        send_images: upload the report with its images and their file names.
    """

    package = requirements = "wandb"
    _note: Path | None = None

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        mode: str | None = None,
        timeout: float = TIMEOUT,
        send_images: bool = False,
    ) -> None:
        self.project, self.entity, self.name, self.mode = project, entity, name, mode
        self.tags, self.timeout = [str(tag) for tag in tags or ()], timeout
        self.send_images = send_images

    def open(self, run: TrackedRun) -> str:
        os.environ.pop("WANDB_SERVICE", None)  # that of a caller with a run of its own
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            id=run.key,
            resume="allow",
            project=self.project or os.environ.get("WANDB_PROJECT") or "classifiers",
            entity=self.entity,
            name=run.name(self.name or os.environ.get("WANDB_NAME")),
            group=os.environ.get("WANDB_RUN_GROUP") or run.group,
            job_type=run.kind,
            tags=self.tags or None,
            mode=self.mode,  # type: ignore[arg-type]
            dir=os.environ.get("WANDB_DIR") or run.folder,
            settings=wandb.Settings(
                # The console and the code would be this process's, and not the job's.
                console="off",
                save_code=False,
                x_stats_pid=os.getppid(),
                # The client would also send the host's name, the interpreter's path, the git
                # remote and commit, and the list of installed packages.
                host=os.environ.get("WANDB_HOST", ""),
                x_disable_meta=True,
                disable_git=True,
                x_save_requirements=False,
            ),
        )
        self.has_run = True
        self._run.config.update(run.settings, allow_val_change=True)
        # Offline there is no server to say how far the run has come.
        note = run.folder / "wandb" / f"{run.key}.step" if self._run.offline else None
        self._next = int(note.read_text()) if note and note.is_file() else self._run.step
        self._note = note
        return self._run.url or str(Path(self._run.dir).parent)

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            if (step := int(row["iteration"])) >= self._next:
                values = {name: value for name, value in row.items() if name != "iteration"}
                self._run.log(values, step=step, commit=True)
                self._next = step + 1

    def write_results(self, scores: Row, report: str | None) -> None:
        import wandb

        self._run.summary.update(scores)
        if report:  # `log` would use up a step, which a longer run needs
            self._run.summary["report"] = wandb.Html(io.StringIO(report), inject=False)

    def close(self, status: Status) -> None:
        try:
            self._run.summary["status"] = status
        finally:
            self._run.finish(_EXIT_CODES[status])
        if self._note:  # not earlier, while steps may be only in the client's buffers
            write_text(self._note, str(self._next))
