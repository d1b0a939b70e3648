"""Lists the files of a dataset that may be tables of labels, by their names and places."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from classifiers.data.index.catalog import TRAIN, dev_is_a_split, split_in_name, split_named
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.image_index import TABLE_FOLDER
from classifiers.data.storage.walk import Entries, list_folder
from classifiers.data.tables.formats.registry import LIKELY_SUFFIXES, TABLE_SUFFIXES
from classifiers.utils.errors import UserError

USUAL_NAME = re.compile(r"label|annotation|^(index|list|data|dataset|images)\.", re.I)
_NOT_LABELS = re.compile(r"^(predictions|suspects)\.csv$|(?i:submission|corrections(_\d+)?\.csv$)")
_TRAIN_AND_VAL = re.compile(r"(?<![a-z])train[-_]?val(?![a-z])", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[^\W_A-Za-z]+")
_HOLDS_TABLES = re.compile(r"ground[-_ ]?truth|label|annotation|metadata", re.I)
_MANY_FILES = 50  # in one folder. So many describe one image each
_MANY_FOLDERS = 30  # so many are classes rather than parts, and are not searched for tables


class TableFile(NamedTuple):
    name: str  # the path from the dataset's base
    split: int | None  # that its name or its folder mentions
    folder: str = ""  # the split's folder that holds it, if there is one

    @property
    def has_usual_name(self) -> bool:
        return bool(USUAL_NAME.search(os.path.basename(self.name)))

    @property
    def family(self) -> str:
        """The name without its split, which is the same for `train_1.csv` and `val_1.csv`."""
        name = os.path.basename(self.name) if self.folder else self.name
        words = _WORD.findall(_TRAIN_AND_VAL.sub("", name))
        return " ".join(word.lower() for word in words if split_named(word) is None)

    @property
    def includes_val(self) -> bool:
        return bool(_TRAIN_AND_VAL.search(os.path.basename(self.name)))

    @property
    def is_likely(self) -> bool:
        """Whether the name alone suggests a table, unlike `README.txt`."""
        name = os.path.basename(self.name)
        return is_likely_table(name) or split_of_file(name, dev=self.split is not None) is not None


def table_names(entries: Entries) -> list[str]:
    names = [name for name in entries.others if name.lower().endswith(TABLE_SUFFIXES)]
    return [name for name in names if not _NOT_LABELS.search(name)]


def is_likely_table(name: str) -> bool:
    return bool(USUAL_NAME.search(name)) or name.lower().endswith(LIKELY_SUFFIXES)


def lacks_a_library(error: UserError) -> bool:
    """Whether a table could not be opened only because an extra is not installed."""
    return isinstance(error.__cause__, ImportError)


def split_of_file(name: str, dev: bool = False) -> int | None:
    """The split in a file's name. Validation images are held out from `trainval`."""
    return TRAIN if _TRAIN_AND_VAL.search(name) else split_in_name(name, dev)


def files_at_top(builder: ScanBuilder, entries: Entries, splits: dict[int, str]) -> list[TableFile]:
    """The possible tables in the root and in the splits' folders."""
    files = _files_in("", entries)
    for split, folder in sorted(splits.items()):
        inside = _files_in(folder, _listed(builder, folder))
        files += [TableFile(file.name, split, folder) for file in inside]
    return files


def files_in_table_folders(builder: ScanBuilder, entries: Entries) -> list[TableFile]:
    """The possible tables in folders such as `annotations`."""
    files = []
    for folder in entries.folders:
        if TABLE_FOLDER.fullmatch(folder):
            files += _files_in(folder, _listed(builder, folder))
        elif _HOLDS_TABLES.search(folder):  # such as `Task3_GroundTruth`, but not `labelled/cat/`
            inside = _listed(builder, folder)
            files += [] if inside.images or inside.folders else _files_in(folder, inside)
    return files


def files_in_parts(
    builder: ScanBuilder, entries: Entries, splits: dict[int, str]
) -> Iterator[list[TableFile]]:
    """Yields the likely tables of each folder of images, in the root or in a split's folder."""
    parents: dict[str, int | None] = {folder: split for split, folder in sorted(splits.items())}
    for parent, split in (parents or {"": None}).items():
        names = (_listed(builder, parent) if parent else entries).folders
        for name in names if len(names) <= _MANY_FOLDERS else ():
            inside = _listed(builder, folder := os.path.join(parent, name))
            files = [file for file in _files_in(folder, inside) if file.is_likely]
            if inside.images or inside.folders:
                yield [file._replace(split=split) for file in files] if parent else files


def stated_files(names: tuple[str, ...], splits: dict[int, str]) -> list[TableFile]:
    """The files of the key `label_file`. The name of a single file gives no split."""
    split_of_folder = {folder: split for split, folder in splits.items()}
    dev, files = dev_is_a_split(map(os.path.basename, names)), []
    for name in map(os.path.normpath, names):
        folder, file = os.path.split(name)
        if folder in split_of_folder:
            files.append(TableFile(name, split_of_folder[folder], folder))
        else:
            files.append(TableFile(name, split_of_file(file, dev) if len(names) > 1 else None))
    return files


def _listed(builder: ScanBuilder, folder: str) -> Entries:
    builder.watch(path := os.path.join(builder.base, folder))
    return list_folder(builder.storage, path)


def _files_in(folder: str, entries: Entries) -> list[TableFile]:
    names = table_names(entries)
    if len(names) > _MANY_FILES:
        names = [n for n in names if is_likely_table(n) or _is_split_file(n)]
        names = sorted(names, key=len)[:_MANY_FILES]
    dev = dev_is_a_split(names)
    return [TableFile(os.path.join(folder, name), split_of_file(name, dev)) for name in names]


def _is_split_file(name: str) -> bool:
    return split_of_file(name, dev=True) is not None and not re.search(r"\d", name)
