"""Datasets in Parquet files. Their rows are read as a table's, and their images from packs."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from classifiers.data.sources import storage
from classifiers.data.sources.catalog import CatalogBuilder
from classifiers.data.sources.columns import find_column
from classifiers.data.sources.guess_parquet import find_parquet, is_parquet, splits_of
from classifiers.data.sources.listed import add_tables
from classifiers.data.sources.locate import Locator
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.parquet_cache import PackedImages
from classifiers.data.sources.parquet_file import ParquetFile
from classifiers.data.sources.parquet_rows import read_parquet_rows
from classifiers.data.sources.shards import ShardReader
from classifiers.data.sources.sheet import Sheet
from classifiers.data.sources.table import Row, Table
from classifiers.errors import UserError, require, some_of


class Added(NamedTuple):
    keys: dict[str, Any]  # that state how the rows were read
    images: PackedImages | None  # None if the rows only name their images


class _Embedded(Locator):
    """Each row holds its image, so there is nothing to look for."""

    def __init__(self, builder: CatalogBuilder, table: Table) -> None:
        self.builder, self.table, self.folder = builder, table, ""

    def find(self, row: Row) -> str:
        return row.path


def add_parquet(
    builder: CatalogBuilder, root: str, names: list[str], options: ReadOptions
) -> Added:
    """`names` are the files, from `builder.base`. All that can be refused is, before converting."""
    is_file = storage.is_file(root)
    found = dict.fromkeys(names) if is_file else splits_of(builder, names)
    splits = {ParquetFile(os.path.join(builder.base, name)): own for name, own in found.items()}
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

    images = None
    if column and any(file.image_bytes(column) for file in files):
        builder.base = root
        images = PackedImages(builder, files, column)
    paths = images.names if images else [row.path for row in table.rows]
    rows = [
        row._replace(path=path, split=splits[file] if row.split is None else row.split)
        for row, path, file in zip(table.rows, paths, sources)
        if not _is_unlabelled(row)
    ]
    builder.base = builder.base if images else files[0].folder or builder.base
    locator = (_Embedded if images else Locator)(builder, table._replace(rows=rows, split=None))
    add_tables(builder, [locator], options)
    return Added(table.keys, images)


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
    """Every row's image with the call that reads it, whatever its label or split. Nothing if
    `path` is no Parquet file, or folder of them."""
    builder = CatalogBuilder(path)
    if storage.is_folder(path):
        names = find_parquet(builder)
        with contextlib.suppress(UserError):  # in training's order, so that namesakes get its names
            names = list(dict.fromkeys([*splits_of(builder, names), *names]))
        paths = [os.path.join(path, name) for name in names]
    else:
        paths = [path] if is_parquet(path) else []
    if not (files := list(filter(len, map(ParquetFile, paths)))):
        require(not paths, f"{path} has no rows.")
        return
    column = _image_column(files, path, ReadOptions())
    if column and any(file.image_bytes(column) for file in files):
        images = PackedImages(builder, files, column)
        builder.add(images.names, "")
        reader = ShardReader(catalog := images.place(builder.build("Parquet")))
        yield from ((catalog.path(row), partial(reader.read, row)) for row in range(len(catalog)))
        return
    for file in files:
        require(any(own := file.paths(column)), f"{file.path} has no column of images or paths.")
        yield from ((image, partial(storage.read, image)) for image in map(file.resolve, own))
