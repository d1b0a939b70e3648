"""Weighs a table against the folders that hold its images, which may be the classes themselves."""

import enum
import os
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, TRAIN, VAL, split_named
from classifiers.data.index.names import class_name
from classifiers.data.layouts.storage_folders import only_store_images
from classifiers.data.layouts.table_candidate import Candidate
from classifiers.data.tables.cells import reason_of, title_key
from classifiers.utils.errors import some_of

_MANY_ALIKE = 10  # images with one and the same label


class Winner(enum.Enum):
    TABLE = enum.auto()
    FOLDERS = enum.auto()
    NEITHER = enum.auto()


class ImageFolders:
    """The folders that would be the classes: the outermost that divide the training images.

    Attributes:
        sizes: the number of training images in each.
    """

    def __init__(self, images: Iterable[str], splits: dict[int, str]) -> None:
        self._split_of = {folder: split for split, folder in splits.items()}
        self._counts = Counter(name.rpartition("/")[0] for name in images)
        training = {
            folder: self._below_split(folder)
            for folder in self._counts
            if self._split(folder) in (None, TRAIN)
        }
        self._depth = len(os.path.commonprefix([path for path in training.values() if path]))
        self.sizes: Counter[str] = Counter()
        for folder, path in training.items():
            if len(path) > self._depth:
                self.sizes[path[self._depth]] += self._counts[folder]
        self._num_training = sum(self._counts[folder] for folder in training)

    def _split(self, folder: str) -> int | None:
        return self._split_of.get(folder.partition("/")[0])

    def _below_split(self, folder: str) -> list[str]:
        path = folder.split("/") if folder else []
        return path if self._split(folder) is None else path[1:]

    @property
    def may_be_classes(self) -> bool:
        in_folders = 2 * self.sizes.total() > self._num_training
        return len(self.sizes) > 1 and in_folders and not only_store_images(self.sizes)

    def weigh(self, tables: list[Candidate]) -> Winner:
        """Says which of the two accounts for the other. `tables` are read together."""
        first = tables[0]
        if not self.are_training(tables):
            return Winner.FOLDERS  # the list of a split that has no class folders
        covers_most = 2 * sum(table.num_images for table in tables) > self._num_training
        if first.file.split in (VAL, TEST) and not covers_most:
            return Winner.FOLDERS  # it has nothing to train on
        is_constant = all(len(set(cells)) == 1 for table in tables for cells in table.columns)
        if covers_most and is_constant and len(first.images) >= _MANY_ALIKE:
            return Winner.FOLDERS  # one label for all, as a sample submission has
        labelled = {self._split(f) for f in self._counts if len(self._below_split(f)) > self._depth}
        is_complete = covers_most and labelled - {None} <= self._splits_in(tables)
        is_clear = first.says_labels and is_complete
        if any(self._mirrors(first.images, column) for column in first.columns):
            if not is_clear or first.error is not None:
                gives_splits = len(tables) > 1 and not self._split_of
                return Winner.NEITHER if gives_splits else Winner.FOLDERS
            if not self._split_of:
                return Winner.TABLE
            return Winner.NEITHER if self._are_renamed_by(first.columns[0]) else Winner.FOLDERS
        if is_clear:
            is_correction = bool(self._split_of and set(self.sizes) & set(first.columns[0]))
            return Winner.NEITHER if is_correction or first.doubt else Winner.TABLE
        is_rival = (
            first.says_labels or first.is_named_labels or (covers_most and first.file.is_likely)
        )
        return Winner.NEITHER if is_rival else Winner.FOLDERS

    def _are_renamed_by(self, cells: list[str]) -> bool:
        """Whether the cells are words, and none of them is a part of a folder's name."""
        words, names = set(map(title_key, set(cells))) - {""}, " ".join(map(title_key, self.sizes))
        return not any(word.isdecimal() or word in names for word in words)

    def class_of(self, image: str) -> str | None:
        path = self._below_split(image.rpartition("/")[0])
        return class_name(path[self._depth]) if len(path) > self._depth else None

    def _splits_in(self, tables: list[Candidate]) -> set[int | None]:
        return {self._split(name) for table in tables for name in table.images}

    def are_training(self, tables: list[Candidate]) -> bool:
        """Whether the tables name training images, if any folder holds those."""
        return TRAIN not in self._split_of.values() or bool(self._splits_in(tables) & {TRAIN, None})

    def are_repeated_by(self, tables: list[Candidate]) -> bool:
        """Whether tables that each describe one folder say, together, what the folders say."""
        images = [name for table in tables for name in table.images]
        columns = zip(*(table.columns for table in tables))
        return any(self._mirrors(images, list(chain(*parts))) for parts in columns)

    def _mirrors(self, images: list[str], cells: list[str]) -> bool:
        """Whether the cells say what the folders at some depth say, by name or by number."""
        paths = [self._below_split(name.rpartition("/")[0])[self._depth :] for name in images]
        paths = [path[1:] if path and _is_split(path[0]) and path[1:] else path for path in paths]
        for level in (0, 1, -1):
            pairs = {
                (class_name(path[level]), cell)
                for path, cell in zip(paths, cells)
                if cell and len(path) > max(level, 0)
            }
            folders, values = {folder for folder, _ in pairs}, {cell for _, cell in pairs}
            if pairs and all(folder.casefold() == cell.casefold() for folder, cell in pairs):
                return True
            if len(pairs) == len(folders) == len(values) > 1 and not folders & values:
                return True
        return False


def table_or_folders(tables: list[Candidate], folders: ImageFolders) -> Ambiguous:
    """The error for tables and folders of which neither accounts for the other."""
    first, count = tables[0], sum(table.num_images for table in tables)
    about = "about " if count > sum(len(table.images) for table in tables) else ""
    cause = (
        f"The labels in {some_of((table.file.name for table in tables), 3)}, for {about}{count:,} "
        f"of the images, do not agree with the folders {some_of(sorted(folders.sizes), 3)}. Either "
        "may give the classes."
    )
    if len(tables) > 1 and folders.are_repeated_by(tables):
        names = some_of((table.file.name for table in tables), 3)
        cause = (
            f"{names} put {about}{count:,} of the images into splits, which the class folders "
            "alone would ignore."
        )
    if first.doubt:
        cause += f" {reason_of(first.doubt)}"
    return Ambiguous(cause, [{"layout": "class_folders"}, {"layout": "table"}])


def _is_split(folder: str) -> bool:
    return split_named(folder, dev=False) is not None
