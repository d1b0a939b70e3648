"""Saves, finds and rotates the checkpoints of one output folder, under detectron2's names."""

import logging
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from classifiers.checkpoint.format import DamagedCheckpoint, read_checkpoint, write_checkpoint
from classifiers.outputs import RUN_FILE, Output, Record, entry_of, record_of, set_aside
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import explain_write_errors, write_text

logger = logging.getLogger(__name__)
BEST, FINAL, POINTER = "model_best.pth", "model_final.pth", "last_checkpoint"
CHECKPOINT = "checkpoint"  # their kind on the folder's record
_KEPT = "kept checkpoint"  # the weights that a run had ended with, before it was extended
_NUMBERED = re.compile(r"model_([0-9]{7}|[1-9][0-9]{7,})\.pth")


class CheckpointStore:
    """The checkpoints of one run. It deletes only those that the folder's record says it wrote.

    All state is on disk, so `max_to_keep` holds across resumes.
    """

    def __init__(self, folder: Path, max_to_keep: int | None = None) -> None:
        self.folder, self.max_to_keep = folder, max_to_keep

    def files(self) -> list[Path]:
        """The files that have a checkpoint's name, whoever wrote them, newest first."""
        names = [FINAL, *(path.name for _, path in self._numbered()), BEST]
        return [self.folder / name for name in names if os.path.isfile(self.folder / name)]

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = (_NUMBERED.fullmatch(path.name) for path in self.folder.glob("model_*"))
        return sorted(((int(m[1]), self.folder / m[0]) for m in matches if m), reverse=True)

    def _path(self, iteration: int) -> Path:
        return self.folder / f"model_{iteration:07d}.pth"

    def _pointed_at(self) -> Path | None:
        """The file that `last_checkpoint` names, if it exists."""
        pointer = self.folder / POINTER
        name = Path(pointer.read_text(errors="replace").strip()).name if pointer.is_file() else ""
        return self.folder / name if os.path.isfile(self.folder / name) else None

    def latest(self) -> tuple[Path, dict[str, Any]] | None:
        """The run's newest checkpoint that is whole. None if there are no checkpoints.

        Files that are not on the record count only if `last_checkpoint` names them, or if none is
        on it, as in a run of an earlier release.
        """
        files, is_damaged = self.files(), False
        candidates = [self._pointed_at(), *(list(filter(entry_of, files)) or files)]
        for file in dict.fromkeys(filter(None, candidates)):
            try:
                content = read_checkpoint(file)
            except DamagedCheckpoint as error:
                logger.warning(f"{error} Falling back to an earlier checkpoint.")
                is_damaged = True
                continue
            if _belongs_at(file, content):
                return file, content
            warning = f"{file} is not the checkpoint that the run saved there, so it is skipped."
            if entry_of(file):
                warning += f" To use it, give it a new name and write that into {POINTER}."
                is_damaged = True
            logger.warning(warning)
        require(
            not is_damaged and not (self.folder / POINTER).exists(),
            lambda say: (
                f"Every checkpoint of the run in {self.folder} is damaged or gone. Restore one and "
                f"put its name in {POINTER}, or start again with {say.overwrite}."
            ),
        )
        return None

    def save(self, content: Mapping[str, Any], final: bool = False) -> Path:
        iteration = content["iteration"]
        path = self.folder / FINAL if final else self._path(iteration)
        write_checkpoint(Output(path, CHECKPOINT, "set aside", _label(content)), content)
        self._point_at(path.name)
        if self.max_to_keep:
            self._rotate(iteration, self.max_to_keep)
        return path

    def _rotate(self, iteration: int, count: int) -> None:
        record = Record(self.folder)
        # Files with later numbers remain if the run has resumed from an earlier checkpoint.
        # They do not count towards the limit.
        earlier = (file for number, file in self._numbered() if number <= iteration)
        listed = [
            f
            for f in earlier
            if (entry := entry_of(f)) and entry.kind == CHECKPOINT and not f.is_symlink()
        ]
        with explain_write_errors(self.folder):
            for file in listed[count:]:
                if record.matching(file.name):  # A file that the user has changed is kept.
                    file.unlink()
                record.forget(file.name)

    def _point_at(self, name: str) -> None:
        # A `last_checkpoint` that names an existing file can be replaced, whoever wrote it.
        pointer = Output(
            self.folder / POINTER, RUN_FILE, "replace" if self._pointed_at() else "set aside"
        )
        write_text(pointer, name)

    def make_final(self, finished: str) -> None:
        """Saves `finished` as model_final.pth, if the run was killed just before it did so."""
        if Path(finished).name != FINAL:
            self.save(read_checkpoint(finished), final=True)

    def save_best(self, content: Mapping[str, Any]) -> None:
        write_checkpoint(
            Output(self.folder / BEST, CHECKPOINT, "set aside", _label(content)), content
        )

    def reopen(self, resumed: str, iteration: int) -> None:
        """Moves model_final.pth out of the way when a finished run is extended.

        The file gets a numbered name, and rotation never deletes it. If the run resumes from an
        earlier checkpoint, the file is set aside instead.
        """
        final, numbered = self.folder / FINAL, self._path(iteration)
        if not final.exists():
            return
        if Path(resumed).name != FINAL:
            self._point_at(Path(resumed).name)
            set_aside(self.folder, [final])
            return
        if not Output(numbered, CHECKPOINT).is_free():
            set_aside(self.folder, [numbered])
        record = Record(self.folder)
        with explain_write_errors(numbered):
            entry = record.matching(FINAL)
            with record.locked():
                if entry:
                    record.replace(final, numbered.name, _KEPT, entry.sha256, entry.label)
                else:  # It was edited, or is from an earlier release, so it is not recorded.
                    record.forget(numbered.name)
                    final.replace(numbered)
                record.forget(FINAL)
        write_text(Output(self.folder / POINTER, RUN_FILE, "replace"), numbered.name)
        logger.info(f"The weights that the run had ended with are kept as {numbered}")

    def remove(self, files: list[Path]) -> list[Path]:
        """Deletes those that the run wrote and that are unchanged. Returns the others."""
        others = []
        for file in files:
            record, name = record_of(file)
            if (entry := record.matching(name)) and entry.kind in (CHECKPOINT, _KEPT):
                with explain_write_errors(file):
                    file.unlink()
                    Record(self.folder).forget(file.name)
            else:
                others.append(file)
        return others

    def could_be_resumed(self, file: Path) -> bool:
        """Whether a later run in this folder might take `file` for one of its checkpoints."""
        if file.name in (FINAL, BEST) or entry_of(file):
            return True
        try:
            return _belongs_at(file, read_checkpoint(file))
        except UserError:
            return True  # A run would take it for a damaged checkpoint.


def _label(content: Mapping[str, Any]) -> str:
    """Names a checkpoint's run and iteration, even if its optimizer state has been removed."""
    run = f"{content.get('seed')} {content.get('config')}".encode(errors="replace")
    return f"iteration {content.get('iteration')} of run {zlib.crc32(run):08x}"


def _belongs_at(file: Path, content: Mapping[str, Any]) -> bool:
    """Whether the run saved this content here, rather than someone copying another over it."""
    record, name = record_of(file)
    numbered = _NUMBERED.fullmatch(file.name)
    if numbered and content.get("iteration") not in (None, int(numbered[1])):
        return False
    labels = [entry.label for entry in record.entries(name)]
    return not labels or "iteration" not in content or _label(content) in labels
