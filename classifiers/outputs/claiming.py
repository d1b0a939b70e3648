"""Checks that a command may write its outputs, and moves aside the files in a run's way."""

import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from classifiers.outputs.record import RECORD_NAME, Record, record_of
from classifiers.utils.errors import Message, Spelling, UserError, require, spelled, user_error
from classifiers.utils.files import (
    GuardedPath,
    Place,
    explain_write_errors,
    is_stream,
    remove_partial_files,
)

logger = logging.getLogger(__name__)
EARLIER = "earlier"  # the subfolder of a run that files are set aside in
RUN_FILE = "file of a run"  # the kind of a run's results, config and logs


def _default_advice(say: Spelling) -> str:
    return f"Choose another place, or add {say.overwrite}."


@dataclass(frozen=True)
class Output(GuardedPath):
    """A path to write to, with `atomic_write` or any function that calls it.

    The new file is added to the record. The old one is checked again just before it is replaced,
    since it may have been edited while the command ran.

    Attributes:
        kind: what the file is, in a word or two that no other command uses.
        if_not_ours: what to do with an existing file that we did not write, or that has changed.
        label: stored in the file's `Entry`.
        record: the folder's record. Passing it saves reading it again for each of many outputs.
    """

    path: Path
    kind: str
    if_not_ours: Literal["refuse", "replace", "set aside"] = "refuse"
    label: str = ""
    record: Record | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def _locate(self) -> tuple[Record, str]:
        record, name = record_of(self.path)
        return self.record if self.record and self.record.folder == record.folder else record, name

    def is_free(self) -> bool:
        """Whether writing would destroy nothing but an earlier, unchanged output of this kind."""
        if not has_content(self.path):
            return True
        record, name = self._locate()
        entry = record.matching(name)
        return entry is not None and entry.kind == self.kind

    def refusal(self, advice: Message = _default_advice) -> UserError:
        record, name = self._locate()
        if any(entry.kind == self.kind for entry in record.entries(name)):
            problem = f"{self.path} has been changed since this command wrote it."
        else:
            problem = f"{self.path} already exists, and this command did not write it."
        return user_error(lambda say: f"{problem} {spelled(advice, say)}")

    def replace_with(self, partial: Path, sha256: str | None) -> None:
        if self.if_not_ours == "set aside" and not self.is_free():
            set_aside(self.path.parent, [self.path])
        record, name = self._locate()
        with record.locked():
            if self.if_not_ours == "refuse" and not self.is_free():
                raise self.refusal()
            if record.folder != partial.parent:  # a link was set aside, perhaps to another disk
                partial = Path(shutil.move(partial, record.folder / partial.name))
            record.replace(partial, name, self.kind, sha256, self.label)


def run_output(path: Path) -> Output:
    """An output in a run's folder. A file in its way is set aside, so training never stops."""
    return Output(path, RUN_FILE, "set aside")


def has_content(path: Path) -> bool:
    return os.path.isfile(path) and not is_stream(path) and path.stat().st_size > 0


def claim(
    outputs: Mapping[Path, str],
    overwrite: bool,
    inputs: Iterable[Place | None] = (),
    images: Iterable[Place] = (),
    advice: Message = _default_advice,
) -> dict[Path, Output]:
    """Checks that each output may be written, and that its folder is writable.

    Args:
        outputs: each path, with its kind in a word or two that no other command uses.
        overwrite: whether files that this command did not write may be replaced.
        inputs: files that the command reads, and so must never replace.
        images: further inputs, which may be millions. They are checked only if an output would
            replace a file that this command did not write.
        advice: how the error message ends.

    Returns:
        The `Output` to write to, for each path.

    Raises:
        UserError: an output cannot or must not be written.
    """
    records = _prepare_folders(outputs)
    claimed = {
        path: Output(path, kind, "replace" if overwrite else "refuse", record=records.get(path))
        for path, kind in outputs.items()
    }
    in_the_way = [output for output in claimed.values() if not output.is_free()]
    _refuse_inputs(outputs, itertools.chain(inputs, images if in_the_way else ()))
    if in_the_way and not overwrite:
        raise in_the_way[0].refusal(advice)
    return claimed


def claim_model(
    path: Path, overwrite: bool, inputs: Iterable[Place | None] = (), images: Iterable[Place] = ()
) -> None:
    """Like `claim`, for a model file outside a run. Such files are not recorded.

    An existing file may be the only copy of its model, so replacing it always needs `overwrite`.
    """
    _prepare_folders([path])
    _refuse_inputs([path], itertools.chain(inputs, images if has_content(path) else ()))
    require(
        overwrite or not has_content(path),
        lambda say: f"{path} already exists, and may be the only copy of its model. "
        + _default_advice(say),
    )


def _prepare_folders(paths: Iterable[Path]) -> dict[Path, Record]:
    """Creates the folders, checks that they are writable, and removes abandoned partial files.

    Returns the record for each path that is not a pipe or a device.
    """
    records: dict[Path, Record] = {}
    folders: dict[Path, tuple[Record, set[str]]] = {}
    for path in paths:
        require(
            path.parts[:1] != ("~",),
            f"{path} would go into a folder named ~, since the shell left that as it is. Write "
            "$HOME instead.",
        )
        with explain_write_errors(path):
            require(not path.is_dir(), f"{path} is a folder. Name a file.")
            if is_stream(path):
                continue
            record, name = record_of(path)
            require(name != RECORD_NAME, f"{path} is the record of outputs. Choose another place.")
            if record.folder not in folders:
                record.folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=record.folder).close()
            records[path], names = folders.setdefault(record.folder, (record, {RECORD_NAME}))
            names.add(name)
    for folder, (_, names) in folders.items():
        remove_partial_files(folder, names)
    return records


def _refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Place | None]) -> None:
    existing = {_identity(path): path for path in outputs if path.is_file()}
    for source in inputs:
        if source and (path := existing.get(_identity(source))):
            raise UserError(f"Writing would delete {path}, an input. Choose another place.")


def _identity(path: Place) -> tuple[int, int] | None:
    """Returns the device and inode, which all links to a file share. None if it is missing."""
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def set_aside(folder: Path, files: Iterable[Path], copies: Collection[Path] = ()) -> None:
    """Moves the existing `files` into a new folder, `folder`/earlier/N, and logs that.

    Args:
        copies: files to copy there, since they must stay in place until they are replaced.
    """
    if not (files := list(filter(has_content, dict.fromkeys([*files, *copies])))):
        return
    numbered = (folder / EARLIER / str(number) for number in itertools.count(1))
    target = next(path for path in numbered if not os.path.lexists(path))
    with explain_write_errors(target):
        target.mkdir(parents=True)
        for file in files:
            record, name = record_of(file)
            if file in copies:
                shutil.copy2(file, target)
            elif not file.is_symlink():
                shutil.move(file, target)
                record.forget(name)
            elif record.folder != folder.resolve() and record.matching(name):
                shutil.copy2(file, target)  # The link stays, so its target is written again.
            else:  # Only the link is removed. Its target is left unchanged.
                shutil.copy2(file, target)
                file.unlink()
    logger.info(f"Set aside the earlier {', '.join(file.name for file in files)} in {target}")
