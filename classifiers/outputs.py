"""The one rule for what a command may replace. Each command calls `claim` before its long work.

A command may replace an empty file, or what it wrote itself, in any release. Anything else takes
`--overwrite`. Nothing replaces an input.
"""

import contextlib
import itertools
import logging
import mmap
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from classifiers.errors import UserError, require
from classifiers.files import explain_write_errors

logger = logging.getLogger(__name__)
Place = str | os.PathLike[str]
EARLIER = "earlier"  # the folder, within a run's, of what was set aside

# What each kind of file looks like, from its first byte. Files of every release must still match.
_PAGE = rb"<!doctype html>\n.{0,300}Content-Security-Policy.{0,200}<title>%s</title>"
_SIGNATURES = {
    "benchmark-loader": rb'(?!.*"share_of_ceiling")\{\n "native": \{\n  "images_per_second"',
    "benchmark-train": rb'\{\n "native": \{\n  "images_per_second".*"share_of_ceiling"',
    "calibrated checkpoint": rb"PK\x03\x04.{0,200}data\.pkl.{0,200}format_version.{0,20}calibrated",
    "check findings": rb'\{\n "root": [^\n]*\n "num_images": .*\n "exact_duplicates": ',
    "check page": _PAGE % b"Dataset check",
    "checkpoint": rb"PK\x03\x04.{0,200}data\.pkl.{0,200}format_version",
    "checkpoint pointer": rb"model_(\d+|final|best)\.pth\Z",
    "comparison": rb'\{\n "num_images": \d+,\n "num_left_out": ',
    "config": rb"# classifiers config, format \d",
    "corrections": rb"path,label,why \(check [0-9a-f]{8}\)\r\n",
    "cross-validation": rb'\{\n "num_folds": \d+,\n "mean": ',
    "doctor": rb'\{\n "doctor": "[^\n]*\n "passed": ',
    "evaluation": rb'\{.*\n "(iteration|weights)": [^\n]*,\n "dataset": "',
    "events": rb".*?images_per_second",
    "export": rb"\x08.\x12(\x07pytorch|\x0donnx\.quantize)"
    rb".*\n\x0eformat_version\x12.*\n\x0acrop_ratio\x12"
    rb'|.{8}\{"__metadata__":\{[^\0]*"classifiers\.card":'
    rb'|PK\x03\x04.*\{"format_version": \d+, [^\n]*"crop_ratio": ',
    "heatmap": rb"\xff\xd8.{0,100}classifiers heatmap",
    "log": rb".*?\] DEBUG classifiers \d",
    # Lines with sorted keys: one of a step, one of an evaluation alone, or one that a kill cut off.
    "metrics": rb'\{".*?("images_per_second": |"eta_seconds": 0\.0, )[^\n]*"iteration": '
    rb'|\{"[^}\n]*\Z',
    "predicted classes": rb"path,prediction,confidence(,prediction_\d+,confidence_\d+)*"
    rb'(,unknown)?(,"?probability_[^\r]*)?\r\n'
    rb'|\[\n \{\n  "prediction": [^\n]*\n  "confidence": '
    rb"|(?:[^\n]+  [^\n]* \d+\.\d%\n)++\Z",
    "preview": _PAGE % b"What the network sees",
    "probabilities": rb'path,label,"?probability_',
    "report": _PAGE % b"Evaluation report",
    "scored images": rb"path,label,prediction,confidence\r\n",
    "shard": rb"\d{9}\.(cls\0|json).{251}classifiers\0",
    "suspects": rb"path,label,prediction,confidence,label_probability,trained_on\r\n",
}


_SEALED = ("corrections",)  # made to be edited, and no longer ours once they are


def seal(table: str) -> str:
    """A CSV whose header ends in a checksum of its rows."""
    header, _, rows = table.partition("\r\n")
    return f"{header} (check {zlib.crc32(rows.encode(errors='surrogateescape')):08x})\r\n{rows}"


def is_ours(path: Path, kind: str) -> bool:
    """Whether `path` is a file of that kind."""
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # it may be empty
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        match = re.match(_SIGNATURES[kind], content, re.DOTALL)
        if match and kind in _SEALED:
            return b"%08x" % zlib.crc32(content[match.end() :]) in match[0]
        return bool(match)
    return False


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def claim(
    outputs: Mapping[Path, str],
    overwrite: bool,
    inputs: Iterable[Place | None] = (),
    images: Iterable[Place] = (),
    advice: str = "Choose another place, or add --overwrite.",
) -> None:
    """Raises unless each of `outputs` may be written, and can be.

    Args:
        outputs: the kind of each, among `_SIGNATURES`.
        images: further inputs, which may be millions. They are looked at only if a file that is not
            ours is in the way.
    """
    for path in outputs:
        require(
            path.parts[:1] != ("~",),
            f"{path} would go into a folder named ~, since the shell left that as it is. Write "
            "$HOME instead.",
        )
        with explain_write_errors(path):
            require(not path.is_dir(), f"{path} is a folder. Name a file.")
            if path.is_file() or not path.exists():  # rather than a pipe or a device
                (folder := Path(os.path.realpath(path)).parent).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
    existing = {_identity(path): path for path in outputs if path.is_file()}
    strangers = [path for path in existing.values() if not is_ours(path, outputs[path])]
    for source in itertools.chain(inputs, images if strangers else ()):
        if source and (path := existing.get(_identity(source))):  # type: ignore[assignment]
            raise UserError(f"Writing would delete {path}, an input. Choose another place.")
    for path in strangers:
        require(
            overwrite or not has_content(path),
            f"{path} already exists, and this command did not write it. {advice}",
        )


def _identity(path: Place) -> tuple[int, int] | None:
    """The same for every name of a file."""
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def set_aside(folder: Path, files: Iterable[Path]) -> None:
    """Moves those that exist into a new numbered folder within `folder`, and says so."""
    if not (files := list(filter(has_content, files))):
        return
    numbered = (folder / EARLIER / str(number) for number in itertools.count(1))
    target = next(path for path in numbered if not os.path.lexists(path))
    with explain_write_errors(target):
        target.mkdir(parents=True)
        for file in files:  # a link stays, to be written through
            (shutil.copy if file.is_symlink() else shutil.move)(file, target)
    logger.info(f"Set aside the earlier {', '.join(file.name for file in files)} in {target}")
