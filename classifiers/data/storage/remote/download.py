"""Downloads objects into a folder, in parallel pieces, and resumes after an interruption."""

import contextlib
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from classifiers.data.storage.remote.store import Store, in_parallel, path_in
from classifiers.utils.errors import UserError, require
from classifiers.utils.logs import progress_bar

PIECE_BYTES, THREADS = 16 << 20, 8
_SPARE_BYTES = 64 << 20
_CHECKED = -1  # an offset that stands for the final check of a file
Piece = tuple[str, int]  # an object's name, and an offset
Advance = Callable[[int], object]  # moves the progress bar by a number of bytes
T = TypeVar("T")


class Download:
    """A resumable download of several objects into `folder`.

    If the store does not serve ranges or report sizes, each file comes in a single transfer, which
    starts over after an interruption.

    Args:
        urls, sizes: each object's URL and size, by its file name in `folder`. An unknown size is
            -1.
        journal: a file with one byte for each piece that is safely on disk, and one for each file
            that has been checked.
    """

    def __init__(
        self, store: Store, urls: dict[str, str], sizes: dict[str, int], folder: Path, journal: Path
    ) -> None:
        self.store, self.urls, self.sizes, self.folder = store, urls, sizes, folder
        self._journal, self._stopped = journal, threading.Event()
        self._files = {name: path_in(folder, name) for name in sizes}
        if (total := sum(sizes.values())) > shutil.disk_usage(folder).total:
            self._require_room(total)  # before a bogus size fills the memory with pieces
        steps = ((name, at) for name in sizes for at in (*self._offsets(name), _CHECKED))
        self._positions = {step: position for position, step in enumerate(steps)}
        journal.touch()
        self._done = {step for step, byte in zip(self._positions, journal.read_bytes()) if byte}
        for name, size in sizes.items():
            if not (file := self._files[name]).is_file() or file.stat().st_size != size:
                self._forget(name)

    def run(self, is_intact: Callable[[str], bool] | None = None) -> None:
        """Downloads what is missing. A file that fails `is_intact` is downloaded once more."""
        if not (names := self._unchecked()):
            return
        self._require_room(self.missing_bytes)
        in_pieces = min(self.sizes.values()) >= 0 and self.store.has_ranges(self.urls[names[0]])
        if in_pieces:
            with contextlib.closing(in_parallel(self._prepare, names, THREADS)) as prepared:
                list(prepared)
        for _ in range(2):
            fetch = self._fetch_pieces if in_pieces else self._fetch_whole_files
            fetch(names, is_intact or (lambda name: True))
            if not (names := self._unchecked()):
                return
        raise UserError(
            f"{self.urls[names[0]]} is damaged: fetched twice, it does not have the checksums that "
            "the pack was written with. Pack or upload it again."
        )

    @property
    def missing_bytes(self) -> int:
        return sum(map(self._length, self._pieces(self._unchecked())))

    def _require_room(self, needed: int) -> None:
        free = shutil.disk_usage(self.folder).free
        require(
            needed + _SPARE_BYTES <= free,
            f"Fetching {self.store.url} takes {(needed + _SPARE_BYTES) / 1e6:,.0f} MB more, but "
            f"{self.folder} has {free / 1e6:,.0f} MB free. Make room, or set CLASSIFIERS_CACHE to "
            "a folder on a larger disk.",
        )

    def _fetch_pieces(self, names: list[str], is_intact: Callable[[str], bool]) -> None:
        pieces, lock = self._pieces(names), threading.Lock()
        pieces += [(name, _CHECKED) for name in set(names) - {name for name, _ in pieces}]
        left = Counter(name for name, _ in pieces)

        def work(piece: Piece, advance: Advance) -> None:
            name, offset = piece
            if offset != _CHECKED:
                self._copy(piece)
                advance(self._length(piece))
            with lock:
                left[name] -= 1
                is_last = not left[name]
            if is_last:
                self._check(name, is_intact)

        self._work_through(pieces, work)

    def _fetch_whole_files(self, names: list[str], is_intact: Callable[[str], bool]) -> None:
        def work(name: str, advance: Advance) -> None:
            self._copy_whole(name, advance)
            self._check(name, is_intact)

        for name in names:
            self._forget(name)
        self._work_through(names, work)

    def _work_through(self, items: list[T], work: Callable[[T, Advance], None]) -> None:
        total = sum(self.sizes.values()) if min(self.sizes.values()) >= 0 else None
        initial = total - self.missing_bytes if total else 0
        options = dict(initial=initial, unit="B", unit_scale=True, leave=False)
        with progress_bar(None, "fetching", total, **options) as bar:
            results = in_parallel(lambda item: work(item, bar.update), items, THREADS)
            try:
                list(results)
            except BaseException:
                self._stopped.set()
                raise
            finally:
                results.close()

    def _check(self, name: str, is_intact: Callable[[str], bool]) -> None:
        if not self._stopped.is_set():
            self._record((name, _CHECKED), True) if is_intact(name) else self._forget(name)

    def _prepare(self, name: str) -> None:
        """Checks the object's size in the store, and creates a local file of that size."""
        stored, size = self.store.find(url := self.urls[name]), self.sizes[name]
        state = f"has {stored.size:,} bytes instead of {size:,}" if stored else "is missing"
        require(stored and stored.size == size, f"{url} {state}. Pack or upload it again.")
        (file := self._files[name]).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        os.truncate(file, size)

    def _copy_whole(self, name: str, advance: Advance) -> None:
        url, size, received = self.urls[name], self.sizes[name], 0
        self._files[name].parent.mkdir(parents=True, exist_ok=True)
        with (
            open(self._files[name], "wb") as file,
            contextlib.closing(self.store.stream(url)) as chunks,
        ):
            for chunk in chunks:
                if self._stopped.is_set():  # another process may own the folder by now
                    return
                received += len(chunk)
                if size < 0:
                    self._require_room(len(chunk))
                elif received > size:
                    break
                file.write(chunk)
                advance(len(chunk))
            file.flush()
            os.fsync(file.fileno())
        require(
            size in (-1, received),
            f"{url} does not have the {size:,} bytes that it should. Pack or upload it again.",
        )

    def _copy(self, piece: Piece) -> None:
        (name, offset), length = piece, self._length(piece)
        data = self.store.read(url := self.urls[name], offset, offset + length)
        require(
            len(data) == length,
            f"{url} gave {len(data):,} bytes for a range of {length:,}. If its server does not "
            "serve ranges, download it, and give the file.",
        )
        if self._stopped.is_set():  # another process may own the folder by now
            return
        with open(self._files[name], "r+b") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._record(piece, True)

    def _record(self, step: Piece, is_done: bool) -> None:
        with open(self._journal, "r+b") as journal:
            journal.seek(self._positions[step])
            journal.write(bytes([is_done]))
        (self._done.add if is_done else self._done.discard)(step)

    def _forget(self, name: str) -> None:
        """Marks all pieces of a file as missing."""
        for offset in (_CHECKED, *self._offsets(name)):
            if (name, offset) in self._done:
                self._record((name, offset), False)

    def _unchecked(self) -> list[str]:
        return [name for name in self.sizes if (name, _CHECKED) not in self._done]

    def _pieces(self, names: list[str]) -> list[Piece]:
        return [(n, at) for n in names for at in self._offsets(n) if (n, at) not in self._done]

    def _offsets(self, name: str) -> range:
        return range(0, self.sizes[name], PIECE_BYTES)

    def _length(self, piece: Piece) -> int:
        return min(PIECE_BYTES, self.sizes[piece[0]] - piece[1])
