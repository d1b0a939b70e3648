"""Copying objects into a folder: in parallel, in pieces, and from where it was stopped."""

import contextlib
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from classifiers.data.sources.store import Store, in_parallel
from classifiers.errors import UserError, require
from classifiers.logs import progress_bar

PIECE_BYTES, THREADS = 16 << 20, 8
_SPARE_BYTES = 64 << 20
_CHECKED = -1  # in the place of a piece's offset
Piece = tuple[str, int]  # an object's name, and an offset


class Download:
    """Of the objects below `url` that have these `sizes`, into `folder`.

    `journal` has a byte for each piece that is safely on disk, and for each file that is checked.
    """

    def __init__(
        self, store: Store, url: str, sizes: dict[str, int], folder: Path, journal: Path
    ) -> None:
        self.store, self.url, self.sizes, self.folder = store, url, sizes, folder
        self._journal, self._stopped = journal, threading.Event()
        steps = ((name, at) for name in sizes for at in (*self._offsets(name), _CHECKED))
        self._positions = {step: position for position, step in enumerate(steps)}
        journal.touch()
        self._done = {step for step, byte in zip(self._positions, journal.read_bytes()) if byte}
        for name, size in sizes.items():
            if not (file := folder / name).is_file() or file.stat().st_size != size:
                self._forget(name)

    def run(self, is_intact: Callable[[str], bool] | None = None) -> None:
        """A file that is not intact is fetched once more."""
        if not (names := self._unchecked()):
            return
        needed = self.missing_bytes
        free = shutil.disk_usage(self.folder).free
        require(
            needed + _SPARE_BYTES <= free,
            f"Fetching {self.store.url} takes {(needed + _SPARE_BYTES) / 1e6:,.0f} MB, but "
            f"{self.folder} has {free / 1e6:,.0f} MB free. Make room, or set CLASSIFIERS_CACHE to "
            "a folder on a larger disk.",
        )
        with contextlib.closing(in_parallel(self._prepare, names, THREADS)) as prepared:
            list(prepared)
        for _ in range(2):
            self._fetch(names, is_intact or (lambda name: True))
            if not (names := self._unchecked()):
                return
        raise UserError(
            f"{self.url}/{names[0]} is damaged: fetched twice, it does not have the checksums that "
            "the pack was written with. Pack or upload it again."
        )

    @property
    def missing_bytes(self) -> int:
        return sum(map(self._length, self._pieces(self._unchecked())))

    def _fetch(self, names: list[str], is_intact: Callable[[str], bool]) -> None:
        pieces, total, lock = self._pieces(names), sum(self.sizes.values()), threading.Lock()
        pieces += [(name, _CHECKED) for name in set(names) - {name for name, _ in pieces}]
        left = Counter(name for name, _ in pieces)

        def work(piece: Piece) -> int:
            name, offset = piece
            if offset != _CHECKED:
                self._copy(piece)
            with lock:
                left[name] -= 1
                is_last = not left[name]
            if is_last and not self._stopped.is_set():
                self._note((name, _CHECKED), True) if is_intact(name) else self._forget(name)
            return 0 if offset == _CHECKED else self._length(piece)

        options = dict(initial=total - self.missing_bytes, unit="B", unit_scale=True, leave=False)
        with (
            progress_bar(None, "fetching", total, **options) as bar,
            contextlib.closing(in_parallel(work, pieces, THREADS)) as lengths,
        ):
            try:
                for length in lengths:
                    bar.update(length)
            except BaseException:
                self._stopped.set()
                raise

    def _prepare(self, name: str) -> None:
        found, size = self.store.find(url := f"{self.url}/{name}"), self.sizes[name]
        state = f"has {found.size:,} bytes instead of {size:,}" if found else "is missing"
        require(found and found.size == size, f"{url} {state}. Pack or upload it again.")
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        os.truncate(file, size)

    def _copy(self, piece: Piece) -> None:
        (name, offset), length = piece, self._length(piece)
        data = self.store.read(url := f"{self.url}/{name}", offset, offset + length)
        require(
            len(data) == length,
            f"{url} gave {len(data):,} bytes for a range of {length:,}. If its server does not "
            "serve ranges, download it, and give the file.",
        )
        if self._stopped.is_set():  # the folder may be another process's by now
            return
        with open(self.folder / name, "r+b") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._note(piece, True)

    def _note(self, step: Piece, is_done: bool) -> None:
        with open(self._journal, "r+b") as journal:
            journal.seek(self._positions[step])
            journal.write(bytes([is_done]))
        (self._done.add if is_done else self._done.discard)(step)

    def _forget(self, name: str) -> None:
        for offset in (_CHECKED, *self._offsets(name)):
            if (name, offset) in self._done:
                self._note((name, offset), False)

    def _unchecked(self) -> list[str]:
        return [name for name in self.sizes if (name, _CHECKED) not in self._done]

    def _pieces(self, names: list[str]) -> list[Piece]:
        return [(n, at) for n in names for at in self._offsets(n) if (n, at) not in self._done]

    def _offsets(self, name: str) -> range:
        return range(0, self.sizes[name], PIECE_BYTES)

    def _length(self, piece: Piece) -> int:
        return min(PIECE_BYTES, self.sizes[piece[0]] - piece[1])
