"""The copies of remote datasets in this machine's cache.

Each version of a dataset has a folder of its own there, so that a new one never changes the files
of a run. A process that uses a copy holds a shared lock on it until it ends.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from classifiers.data.storage.remote.store import path_in
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import require
from classifiers.utils.files import write_json
from classifiers.utils.links import split_query
from classifiers.utils.urls import is_within
from classifiers.utils.validation import Count, PathText, parse_json

FILES, _IN_USE, _NOTE = "files", "in-use", "whole.json"
_MAX_NOTE_BYTES = 64 << 20


class Copy(NamedTuple):
    """`place / FILES` stands for the folder `url`.

    Attributes:
        file: the name of the one file, if it came from a link that does not end in that name.
    """

    place: Path
    url: str
    file: str = ""

    def local(self, url: str) -> str:
        name = self.file or split_query(url)[0].removeprefix(self.url).strip("/")
        require(".." not in name.split("/"), f"{url} leads out of the dataset. Leave out the `..`.")
        return str(self.place / FILES / name)


@dataclass(frozen=True)
class _Note:
    """Written beside a copy once all of it is there."""

    url: str
    sizes: dict[PathText, Count]
    file: PathText = ""


_held: dict[Copy, IO[bytes]] = {}


def home_of(url: str) -> Path:
    return cache_folder().absolute() / "stores" / hashlib.sha256(os.fsencode(url)).hexdigest()[:16]


def with_urls(text: str) -> str:
    """A path or a message, with the URL in the place of each copy."""
    for copy in list(_held):
        text = text.replace(str(copy.place / FILES), copy.url)
    return text


def mark_whole(copy: Copy, sizes: dict[str, int]) -> None:
    (copy.place / _NOTE).unlink(missing_ok=True)  # a link there would be written through
    write_json(copy.place / _NOTE, vars(_Note(copy.url, sizes, copy.file)))


def whole_copy(place: Path, url: str) -> Copy | None:
    """The copy of `url` in `place`, if its note is sound and all the files that it lists are there.

    Others may write to a cache, so a note that is not exactly as we write it counts as none.
    """
    address = split_query(url)[0].rstrip("/")
    with contextlib.suppress(OSError, ValueError):
        if not (file := place / _NOTE).is_file() or file.stat().st_size > _MAX_NOTE_BYTES:
            return None
        note = parse_json(_Note, file.read_bytes())
        root = note.file or address.removeprefix(note.url).strip("/")
        sizes = {name: path_in(place / FILES, name).stat().st_size for name in note.sizes}
        if (
            note.url
            and is_within(address, note.url)
            and (not note.file or note.file in sizes)
            and any(not root or is_within(root, name) for name in sizes)
            and sizes == note.sizes
        ):
            return Copy(place, note.url, note.file)
    return None


def latest_whole_copy(home: Path, url: str) -> Copy | None:
    copies = filter(None, (whole_copy(place, url) for place in _places(home)))
    return max(copies, key=lambda copy: os.path.getmtime(copy.place / _NOTE), default=None)


def hold(copy: Copy) -> Copy:
    """Marks the copy as the latest, and keeps it from being deleted while this process lives."""
    os.utime(copy.place / _NOTE)
    if copy not in _held:
        _held[copy] = _open_lock(copy.place)
        with contextlib.suppress(OSError):  # with no locks, no copy is ever dropped
            fcntl.flock(_held[copy], fcntl.LOCK_SH)
    return copy


def drop_unused(home: Path, but: Path) -> None:
    for place in _places(home) - {but, *(copy.place for copy in _held)}:
        with contextlib.suppress(OSError), _open_lock(place) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(place)


def _places(home: Path) -> set[Path]:
    return {place for place in home.iterdir() if place.is_dir() and not place.is_symlink()}


def _open_lock(place: Path) -> IO[bytes]:
    return open(os.open(place / _IN_USE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b")
