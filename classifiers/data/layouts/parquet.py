"""The layout `parquet`. The rows are read as a table, and the images are copied into packs."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import COLUMN_KEYS, KEY_HINT, ReadOptions
from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.locate import Locator
from classifiers.data.layouts.parquet_cache import PackedImages
from classifiers.data.layouts.parquet_files import find_parquet, is_parquet, splits_of
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.table_files import table_names
from classifiers.data.layouts.table_rows import add_tables
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.pack import PackStorage, is_pack
from classifiers.data.storage.walk import list_folder
from classifiers.data.tables.column_sample import find_column
from classifiers.data.tables.parquet_file import ParquetFile, open_parquet_files
from classifiers.data.tables.parquet_rows import read_parquet_rows
from classifiers.data.tables.sheet import Sheet
from classifiers.data.tables.table import Row, Table
from classifiers.utils.errors import UserError, require, some_of


@dataclass
class ParquetLayout(Layout):
    name = "parquet"
    keys = (*COLUMN_KEYS, "label_pattern", "label_separator", "decimal_mark")

    files: list[str]

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        if files := _find_parquet(root.builder, root.options):
            yield cls(root, files)

    @classmethod
    def detect_file(cls, root: DatasetRoot) -> Iterator[Self]:
        if is_parquet(root.path) or root.options.layout == cls.name:
            yield cls(root, [os.path.basename(root.path)])

    def read(self, options: ReadOptions) -> Catalog:
        keys, images = _add_rows(self.root, self.files, options)
        catalog = self.build_catalog("Parquet", options, [keys])
        return images.place(catalog) if images else catalog


def _find_parquet(builder: ScanBuilder, options: ReadOptions) -> list[str]:
    """The Parquet files to read: those that hold images, or that list otherwise unlabelled ones."""
    base, is_stated = builder.base, options.layout == "parquet"
    if not is_stated and is_pack(base):
        return []
    files = find_parquet(builder, is_stated)
    require(
        files or not is_stated,
        f"{base} has no .parquet files, which layout=parquet reads." + KEY_HINT,
    )
    if files or options.label_pattern:
        return files
    builder.watch(base)
    entries = list_folder(builder.storage, base)
    files = list(filter(is_parquet, entries.others))
    if not files or len(entries.folders) > 1 or table_names(entries):
        return []
    insides = [
        entries,
        *(list_folder(builder.storage, os.path.join(base, name)) for name in entries.folders),
    ]
    has_more = any(name.endswith(".tar") for inside in insides for name in inside.others)
    return [] if has_more or any(e.folders or table_names(e) for e in insides[1:]) else files


class _Embedded(Locator):
    """The locator for rows that hold their images, so that no file has to be found."""

    def __init__(self, builder: ScanBuilder, table: Table) -> None:
        self.builder, self.table, self.folder = builder, table, ""

    def find(self, row: Row) -> str:
        return row.path


def _add_rows(
    dataset: DatasetRoot, names: list[str], options: ReadOptions
) -> tuple[dict[str, Any], PackedImages | None]:
    """Adds the rows of the files `names`. The table is checked before any image is copied.

    Returns the keys that state how the rows were read, and the images, if the files hold any.
    """
    builder, root = dataset.builder, dataset.path
    split_of_file = dict.fromkeys(names) if dataset.is_file else splits_of(builder, names)
    paths = [os.path.join(builder.base, name) for name in split_of_file]
    splits = dict(zip(open_parquet_files(paths), split_of_file.values()))
    builder.watched |= {file.path: file.stamp for file in splits}
    files = list(filter(len, splits))
    require(files, f"{root} has no rows.")
    place = os.path.join(files[0].folder, "<table>") if files[0].folder else root
    column = _image_column(files, place, options)
    has_splits = len({splits[file] for file in files}) > 1
    table = read_parquet_rows(files, column, place, options, has_splits)

    sources = [file for file in files for _ in range(len(file))]
    unlabelled = Counter(file for file, row in zip(sources, table.rows) if _is_unlabelled(row))
    if counts := [
        f"{n:,} of {len(f):,} in {os.path.basename(f.path)}" for f, n in unlabelled.items()
    ]:
        key = " that label_pattern finds" if options.label_pattern else ""
        require(unlabelled.total() < len(sources), f"No row of {place} has a label{key}.")
        table.warnings.append(f"{place}: rows with no label{key} are left out: {some_of(counts)}.")

    images, paths = None, [row.path for row in table.rows]
    is_embedded = bool(column and any(file.has_images(column) for file in files))
    builder.base = root if is_embedded else files[0].folder or builder.base
    if is_embedded and dataset.is_trial:
        paths = [f"{column}/{number:06d}" for number in range(len(paths))]
    elif is_embedded:
        paths = (images := PackedImages(builder, files, str(column))).names
    rows = [
        row._replace(path=path, split=splits[file] if row.split is None else row.split)
        for row, path, file in zip(table.rows, paths, sources)
        if not _is_unlabelled(row)
    ]
    locator = (_Embedded if is_embedded else Locator)(
        builder, table._replace(rows=rows, split=None)
    )
    add_tables(builder, [locator], options)
    return table.keys, images


def _is_unlabelled(row: Row) -> bool:
    return row.labels is None and not row.fault


def _image_column(files: list[ParquetFile], place: str, options: ReadOptions) -> str | None:
    first = files[0]
    if options.path_column is None:
        title = first.image_column()
    else:
        sheet = Sheet(place, ",", first.titles, [(0, [])])
        title = first.titles[find_column(sheet, "path_column", options.path_column)]
    if title is None or first.kind(title) != "image":
        return None
    for file in files:
        require(
            title in file.titles and file.kind(title) == "image",
            f"{file.path} has no column {title!r} of images, as {first.path} has. Move it away.",
        )
    return title


def parquet_images(path: str) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Yields each row's image name and a function that reads it, whatever its label or split.

    It yields nothing unless `path` is a Parquet file or a folder of them.
    """
    builder = ScanBuilder(storage_at(path), path)
    if builder.storage.is_folder(path):
        names = find_parquet(builder)
        with contextlib.suppress(UserError):  # in training's order, so that namesakes get its names
            names = list(dict.fromkeys([*splits_of(builder, names), *names]))
        paths = [os.path.join(path, name) for name in names]
    else:
        paths = [path] if is_parquet(path) else []
    if not (files := list(filter(len, open_parquet_files(paths)))):
        require(not paths, f"{path} has no rows.")
        return
    column = _image_column(files, path, ReadOptions())
    if column and any(file.has_images(column) for file in files):
        images = PackedImages(builder, files, column)
        builder.add(images.names, "")
        catalog = images.place(builder.build("Parquet"))
        reader = PackStorage().image_reader(catalog)
        yield from ((catalog.path(row), partial(reader.read, row)) for row in range(len(catalog)))
        return
    for file in files:
        require(
            any(image_paths := file.paths(column)), f"{file.path} has no column of images or paths."
        )
        yield from (
            (image, partial(storage_at(image).read, image))
            for image in map(file.resolve, image_paths)
        )
