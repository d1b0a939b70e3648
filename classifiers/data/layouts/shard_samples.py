"""Finds the image and the label of each sample in a WebDataset shard."""

import io
import json
import os
import tarfile
from collections import defaultdict
from typing import Any

from classifiers.data import limits
from classifiers.data.storage.zip_archive import check_member_name
from classifiers.data.tables.cells import is_image_name
from classifiers.runtime.images.file_names import is_hidden
from classifiers.utils.errors import UserError, require

_LABEL_PARTS = ("label", "cls", "cls2", "class")  # as suffixes, or as keys in JSON


class _Shard(io.BufferedReader):
    """`tarfile` reads a header of whatever size the archive announces. This refuses a huge one."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            raise tarfile.ReadError("a member has a negative size")
        subject, advice = f"A header or label file in {self.name}", "Write the shard again."
        limits.check_limit(size, limits.MAX_LABEL_FILE_BYTES, subject, "bytes", advice)
        return super().read(size)


def read_samples(file: str, pack_owner: str) -> dict[str, dict[str, Any]]:
    """By each sample's key, its `image` (a `TarInfo`) and its `label`, as far as it has them.

    A member that belongs to `pack_owner` shows that the shard is a pack's, which is refused.
    """
    try:
        require(os.path.isfile(file), f"{file} is not an ordinary file.")
        with _Shard(io.FileIO(file)) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            samples = _samples_in(file, archive, pack_owner)
            if os.pread(stream.fileno(), 512, archive.offset) != bytes(512):
                raise tarfile.ReadError("it ends too soon")
            return samples
    except UserError:
        raise
    except RecursionError as error:
        raise limits.OverLimit(f"{file} has JSON or headers that are nested too deeply.") from error
    except (tarfile.TarError, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{file} is damaged, or not an uncompressed tar ({error}).") from error


def _samples_in(file: str, archive: tarfile.TarFile, pack_owner: str) -> dict[str, dict[str, Any]]:
    samples: dict[str, dict[str, Any]] = defaultdict(dict)
    for member in archive:
        require(
            member.uname != pack_owner,
            f"{file} is part of a pack, whose classifiers.index is missing here. Give the pack's "
            "folder, or pack or copy it again.",
        )
        if member.size < 0:  # it would lead back to an earlier member, for ever
            raise tarfile.ReadError("a member has a negative size")
        check_member_name(file, member.name, member.isdir())
        folder, name = os.path.split(member.name)
        stem, dot, part = name.partition(".")
        if not member.isfile() or not dot or is_hidden(name):
            continue
        if member.issparse():  # its content does not lie in the shard in one piece
            raise UserError(
                f"{file} holds {member.name} as a sparse file. Write it without --sparse."
            )
        sample = samples[os.path.join(folder, stem)]
        if is_image_name(name):
            if "image" not in sample or "." not in part:  # 0.jpg rather than 0.depth.png
                sample["image"] = member
        elif part in (*_LABEL_PARTS, "json"):
            archive.fileobj.seek(member.offset_data)
            text = archive.fileobj.read(member.size)
            if part != "json":
                sample["label"] = _checked_label(text.decode().strip(), file, member)
            elif isinstance(facts := json.loads(text), dict):
                for key in filter(facts.__contains__, _LABEL_PARTS):
                    sample.setdefault("label", _checked_label(facts[key], file, member))
    return samples


def _checked_label(label: Any, file: str, member: tarfile.TarInfo) -> Any:
    subject, advice = f"{file}: the label in {member.name}", "A label is a class's name or number."
    limits.check_limit(len(str(label)), limits.MAX_CELL_LENGTH, subject, "characters", advice)
    return label
