"""The checkpoints of one output folder, under detectron2's names."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from classifiers.checkpoint.format import DamagedCheckpoint, read_checkpoint, write_checkpoint
from classifiers.errors import require
from classifiers.files import explain_write_errors, write_text
from classifiers.outputs import set_aside

logger = logging.getLogger(__name__)
BEST, FINAL, POINTER = "model_best.pth", "model_final.pth", "last_checkpoint"


class CheckpointStore:
    """Keeps no state of its own, so retention goes on across resumes."""

    def __init__(self, folder: Path, max_to_keep: int | None = None) -> None:
        self.folder, self.max_to_keep = folder, max_to_keep

    def files(self) -> list[Path]:
        """Every checkpoint, in the order to try them when resuming."""
        pointer = self.folder / POINTER
        named = Path(pointer.read_text(errors="replace").strip()).name if pointer.is_file() else ""
        names = [named, FINAL, *(path.name for _, path in self._numbered()), BEST]
        return [self.folder / n for n in dict.fromkeys(names) if os.path.isfile(self.folder / n)]

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = (re.fullmatch(r"model_(\d+)\.pth", path.name) for path in self.folder.glob("*"))
        return sorted(((int(m[1]), self.folder / m[0]) for m in matches if m), reverse=True)

    def _path(self, iteration: int) -> Path:
        return self.folder / f"model_{iteration:07d}.pth"

    def latest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole. None if there are no checkpoints."""
        files = self.files()
        for file in files:
            try:
                return file, read_checkpoint(file)
            except DamagedCheckpoint as error:
                logger.warning(f"{error} Falling back to an earlier checkpoint.")
        require(
            not files and not (self.folder / POINTER).exists(),
            f"Every checkpoint in {self.folder} is damaged or gone. Restore one, or start again "
            "with --overwrite.",
        )
        return None

    def save(self, content: Mapping[str, Any], final: bool = False) -> Path:
        iteration = content["iteration"]
        path = self.folder / FINAL if final else self._path(iteration)
        write_checkpoint(path, content)
        write_text(self.folder / POINTER, path.name)
        # Later files are from before a fall-back: they must not crowd out the ones that count.
        earlier = [file for number, file in self._numbered() if number <= iteration]
        for file in earlier[self.max_to_keep :] if self.max_to_keep else ():
            file.unlink(missing_ok=True)
        return path

    def make_final(self, finished: str) -> None:
        """For a run that was killed between its last two saves."""
        if Path(finished).name != FINAL:
            self.save(read_checkpoint(finished), final=True)

    def save_best(self, content: Mapping[str, Any]) -> None:
        write_checkpoint(self.folder / BEST, content)

    def reopen(self, resumed: str, iteration: int) -> None:
        """A run that goes on is not final: its `model_final.pth` becomes an ordinary checkpoint,
        or, if the run resumes from an earlier one, is set aside."""
        final, name = self.folder / FINAL, Path(resumed).name
        if not final.exists():
            return
        if name == FINAL:
            name = self._path(iteration).name
            with explain_write_errors(self.folder / name):
                final.replace(self.folder / name)
        else:
            set_aside(self.folder, [final])
        write_text(self.folder / POINTER, name)
