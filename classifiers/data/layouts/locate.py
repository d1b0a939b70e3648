"""Finds the image file that a row of a table refers to."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TRAIN, dev_is_a_split, split_in_name
from classifiers.data.index.names import class_name
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.image_index import TABLE_FOLDER, ImageIndex, spellings, stem_of
from classifiers.data.layouts.namesakes import choices_among
from classifiers.data.storage.walk import list_folder
from classifiers.data.tables.cells import NoLabels, is_image_name
from classifiers.data.tables.table import Labels, Row, Table
from classifiers.utils.errors import some_of

_SAMPLE = 60
_TEXT_SUFFIXES = (".txt", ".csv", ".json", ".xml", ".md")


def split_of_path(name: str, labels: Labels | None, dev: bool = False) -> int | None:
    """The split that a path's top folder names, unless that folder is the image's class."""
    top, slash, _ = name.partition("/")
    return split_in_name(top, dev) if slash and class_name(top) not in (labels or ()) else None


class Locator:
    """Paths are taken as written if most of them exist so. Otherwise they may lack their folders or
    come from another machine, and each is looked up by its end in `index`.

    Args:
        folder: the split's folder that holds the table and its images, if there is one.

    Raises:
        NoLabels: if most rows name no image.
        Ambiguous: here or in `find`, if a row could mean several files.

    Attributes:
        located: the names that `find` has returned.
    """

    def __init__(
        self, builder: ScanBuilder, table: Table, folder: str = "", index: ImageIndex | None = None
    ) -> None:
        self.builder, self.table, self.folder = builder, table, folder
        self.index = index or ImageIndex(builder, ReadOptions())
        self.located: set[str] = set()
        self._listings: dict[str, dict[str, list[str]]] = {}
        rows = [row for row in table.rows if row.path]
        sample = rows[:: max(1, len(rows) // _SAMPLE)]
        self._start: str | None = None
        for start in self._starts(sample):
            self._start = start
            if 2 * sum(map(self.exists, sample)) > len(sample):
                return
        self._start = None
        self._learn_from(sample)
        if 2 * sum(map(self.exists, sample)) > len(sample):
            return
        self._start = None if self.index.folders else os.path.join(folder, "..")
        if 2 * sum(map(self.exists, sample)) <= len(sample):
            self._start = None
            raise self._not_found(next((r for r in sample if not self.exists(r)), table.rows[0]))

    def _starts(self, sample: list[Row]) -> list[str]:
        """The folders from which the paths may start.

        The image beside a table may be a mask. So names in a folder such as `annotations` are not
        taken as paths, and ids are so only in a part of the dataset that has its own table.
        """
        place = os.path.dirname(self.table.file) or "."
        has_folders = any("/" in row.path for row in sample)
        is_apart = TABLE_FOLDER.fullmatch(os.path.basename(place))
        if self.index.folders or (is_apart and not has_folders):
            return []
        own = os.path.relpath(place, self.builder.base or ".")
        starts = [] if own in (".", self.folder) else [own]
        if has_folders or any(is_image_name(row.path) for row in sample):
            return [*starts, self.folder, os.path.join(self.folder, "..")]
        return starts

    def _not_found(self, row: Row) -> NoLabels:
        storage, where = self.builder.storage, f"{self.table.file}, line {row.line}"
        place = os.path.join(self.builder.base, self.folder).rstrip("/") or "."
        parent, file = os.path.split(row.path)
        for top in ("", *self.index.top_folders[:_SAMPLE]):
            folder = os.path.normpath(os.path.join(place, top, parent))
            others = list_folder(storage, folder).others if storage.is_folder(folder) else []
            for name in others:
                is_named = file in (name, name.partition(".")[0])
                if is_named and not name.lower().endswith(_TEXT_SUFFIXES):
                    return NoLabels(
                        f"{where}: {os.path.join(folder, name)} exists, but is not an image in a "
                        "format that can be read. Convert the files to PNG, TIFF or DICOM."
                    )
        return NoLabels(
            f"{where}: there is no image {row.path!r}, nor for most other rows. Paths must be "
            f"absolute, or name images below {some_of(self.index.folders) or place}."
        )

    def _learn_from(self, sample: list[Row]) -> None:
        """What tells namesakes apart in the sample must hold for every row. Otherwise a row whose
        file is missing would take its namesake from another class or split, or its mask."""
        self._dev = dev_is_a_split(self.index.top_folders)
        self._split_folders = {split_in_name(name, self._dev) for name in self.index.top_folders}
        matches = [(row, self.index.namesakes(row.path, self.folder)) for row in sample]
        matches = [(row, depths) for row, depths in matches if depths]
        self._depth = median_low([max(depths.values()) for _, depths in matches] or [0])
        same = [min(names) for row, names in matches if _suffix(row.path) == _suffix(min(names))]
        self._by_suffix = 2 * len(same) > len(matches)
        self._usual_folders = set(map(os.path.dirname, same))  # where another suffix may stand in
        unclear = [(row, names) for row in sample if len(names := self._best(row)) > 1]
        self._by_label = any(
            0 < len(self._in_class(row, names)) < len(names) for row, names in unclear
        )
        self._by_split = any(
            0 < len(self._in_split(row, names)) < len(names) for row, names in unclear
        )

    def exists(self, row: Row) -> bool:
        name = self.match(row)
        return name is not None and self.builder.storage.is_file(
            os.path.join(self.builder.base, name)
        )

    def find(self, row: Row) -> str | None:
        """The image's name in the catalog. A path with a suffix gets one even if it is missing,
        and is then reported as unreadable."""
        if (name := self.match(row)) is not None:
            self.located.add(name)
        return name

    def match(self, row: Row) -> str | None:
        """As `find`, for a row that is only being looked at."""
        if len(names := self._matches(row)) > 1:
            raise Ambiguous(
                f"{self.table.file}, line {row.line}: {row.path!r} could be {some_of(names, 3)}.",
                choices_among(names, self._rivals()),
            )
        return names[0] if names else None

    def _matches(self, row: Row) -> list[str]:
        if self._start is not None:
            return self._as_written(os.path.join(self._start, row.path))
        names = self._best(row)
        names = self._in_class(row, names) if self._by_label else names
        names = self._in_split(row, names) if self._by_split else names
        if len(names) > 1:  # namesakes that the sample did not show
            names = self._in_class(row, names) or names
            names = self._in_split(row, names) or names
        return names or ([os.path.normpath(row.path)] if is_image_name(row.path) else [])

    def _as_written(self, path: str) -> list[str]:
        storage, base = self.builder.storage, self.builder.base
        # Relative where it can be: the hold-out goes by the name, and must survive a move.
        name = os.path.normpath(path).removeprefix(os.path.join(base, ""))
        if not name.isascii() or "%" in name:
            forms = (
                form
                for text in spellings(name)
                for form in (text, class_name(text), unicodedata.normalize("NFD", text))
            )
            name = next((n for n in forms if storage.exists(os.path.join(base, n))), name)
        if is_image_name(name):
            return [name]
        folder, stem = os.path.split(name)
        if folder not in self._listings:
            self.builder.watch(place := os.path.join(base, folder))
            images = list_folder(storage, place).images if storage.is_folder(place) else []
            self._listings[folder] = defaultdict(list)
            for image in filter(self.index.has_suffix, images):
                self._listings[folder][stem_of(image)].append(os.path.join(folder, image))
        return self._listings[folder].get(class_name(stem), [])

    def _best(self, row: Row) -> list[str]:
        depths = self.index.namesakes(row.path, self.folder)
        needed = max([*depths.values(), min(self._depth, row.path.count("/"))])
        names = [name for name, depth in depths.items() if depth == needed]
        if self._by_suffix and (suffix := _suffix(row.path)):
            return [
                name
                for name in names
                if _suffix(name) == suffix or os.path.dirname(name) in self._usual_folders
            ]
        return names

    def _in_class(self, row: Row, names: list[str]) -> list[str]:
        labels = set(row.labels or ())
        return [name for name in names if labels & set(class_name(name).split("/")[:-1])]

    def _in_split(self, row: Row, names: list[str]) -> list[str]:
        """Drops the names in other splits. A row without a split refers to a training image."""
        wanted = (self.table.split if row.split is None else row.split) or TRAIN
        wanted = wanted if wanted in self._split_folders else TRAIN
        return [n for n in names if split_of_path(n, row.labels, self._dev) in (wanted, None)]

    def _rivals(self) -> Iterator[list[str]]:
        """Yields the files that each row may name, and those for the other splits' tables."""
        rows = self.table.rows[:: max(1, len(self.table.rows) // (50 * _SAMPLE))]
        yield from filter(None, map(self._matches_on_disk, rows))
        if self.table.split is not None:
            others = defaultdict(list)
            for name in self.index.names:
                split = split_of_path(name, None, dev=True)
                if split not in (None, self.table.split):
                    others[split, stem_of(name)].append(name)
            yield from others.values()

    def _matches_on_disk(self, row: Row) -> list[str]:
        return self._matches(row) if self.index.namesakes(row.path, self.folder) else []


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower() if is_image_name(path) else ""
