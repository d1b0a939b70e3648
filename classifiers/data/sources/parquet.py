"""Datasets in Parquet files. Their rows are read as a table's, and their images from packs."""

import contextlib
import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from classifiers.data.labels import class_name
from classifiers.data.sources import storage
from classifiers.data.sources.catalog import CatalogBuilder
from classifiers.data.sources.cells import LABEL_TITLES, title_key
from classifiers.data.sources.columns import Proposal, find_column, propose_columns
from classifiers.data.sources.listed import add_tables
from classifiers.data.sources.locate import Locator
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.parquet_cache import PackedImages
from classifiers.data.sources.parquet_file import ParquetFile
from classifiers.data.sources.parquet_files import find_parquet, is_parquet, splits_of
from classifiers.data.sources.shards import ShardReader
from classifiers.data.sources.sheet import Sheet
from classifiers.data.sources.table import Row, Table, table_of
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
    table = _read_rows(files, column, place, options, has_splits)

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


def _cell(value: Any) -> str:
    if isinstance(value, list):
        are_names = any(isinstance(item, str) for item in value)
        return json.dumps(value, ensure_ascii=False) if are_names else str(value)
    return "" if value is None else str(value).strip()


def _read_columns(
    files: list[ParquetFile], images: str | None, options: ReadOptions
) -> dict[str, list[Any]]:
    """Those that cannot be labels, such as boxes and embeddings, keep only their positions."""
    stated = {title_key(str(column)) for _, column in options.columns()}
    columns: dict[str, list[Any]] = {title: [] for title in files[0].titles}
    for position, (title, values) in enumerate(columns.items()):
        is_wanted = title_key(title) in (*stated, *LABEL_TITLES) or str(position) in stated
        for file in files:
            kind = file.kind(title) if title in file.titles else "other"
            is_numbers = kind == "values" and not (is_wanted or file.class_names(title))
            if title == images:
                values += file.paths(title)
            elif kind in ("image", "other") or is_numbers:
                values += [None] * len(file)
            else:
                values += file.values(title)
    return columns


def _read_rows(
    files: list[ParquetFile], images: str | None, place: str, options: ReadOptions, has_splits: bool
) -> Table:
    """A row for each of the files'. Its labels are None if it has none."""
    first, columns = files[0], _read_columns(files, images, options)
    titles, values = list(columns), list(columns.values())
    lines = [(n, list(map(_cell, row))) for n, row in enumerate(zip(*values), 1)]
    sheet = Sheet(place, ",", titles, lines)
    if images:
        options = dataclasses.replace(options, path_column=titles.index(images))
    if options.label_pattern:
        return _by_pattern(sheet, options, has_splits)
    named = [title for title in titles if first.class_names(title) and title_key(title) != "split"]
    is_titled = not {"label", "labels"}.isdisjoint(map(title_key, titles))
    if options.label_column is None and len(named) == 1 and not is_titled:
        options = dataclasses.replace(options, label_column=titles.index(named[0]))
    proposal = _propose(sheet, options, has_splits)
    if isinstance(label := proposal.columns.label, tuple):
        return table_of(sheet, proposal)

    kind, classes = first.kind(titles[label]), first.class_names(titles[label])
    require(
        kind not in ("image", "other"),
        f"{place}: the column {titles[label]!r} holds no labels. Name another with label_column=.",
    )
    is_list, is_named = kind in ("texts", "values"), bool(classes) and not options.label_separator
    if is_list or is_named:  # the type says what a cell is, so nothing is guessed from its text
        whole = dict(label_column=label, multi_label=False, label_separator=None)
        proposal = _propose(sheet, dataclasses.replace(options, **whole), has_splits)  # type: ignore[arg-type]
        proposal = proposal._replace(columns=proposal.columns._replace(has_lists=is_list))
    table = table_of(sheet, proposal)
    may_be_empty = table.has_sets or options.says_several

    def labelled(row: Row, value: Any) -> Row:
        if value in (None, -1, [-1]) or value != value:
            return row._replace(labels=None)
        if is_named:
            return row._replace(labels=tuple(sorted(set(value))) if is_list else (value,))
        return row if row.labels or may_be_empty else row._replace(labels=None)

    declared = tuple(map(class_name, classes or ())) if is_named else ()
    return table._replace(rows=list(map(labelled, table.rows, values[label])), classes=declared)


def _propose(sheet: Sheet, options: ReadOptions, has_splits: bool) -> Proposal:
    """Files that are named for several splits go before a column that nobody asked for."""
    proposal = propose_columns(sheet, options)
    if not has_splits or options.split_column is not None:
        return proposal
    columns, keys = proposal.columns._replace(split=None), proposal.keys | {"split_column": None}
    return proposal._replace(columns=columns, keys=keys)


def _by_pattern(sheet: Sheet, options: ReadOptions, has_splits: bool) -> Table:
    """What the pattern finds in each path becomes a further column."""
    require(options.label_column is None, "Give label_column or label_pattern, not both.")
    search, label = re.compile(class_name(str(options.label_pattern))).search, len(sheet.titles)
    sheet.titles.append("")
    multi_label = None if options.label_separator else False
    options = dataclasses.replace(options, label_column=label, multi_label=multi_label)
    proposal = _propose(sheet, options, has_splits)
    path = proposal.columns.path
    matches = [search(class_name(cells[path].replace("\\", "/"))) for _, cells in sheet.lines]
    for (_, cells), match in zip(sheet.lines, matches):
        cells.append((match[1] or "").strip() if match else "")
    table = table_of(sheet, proposal)
    rows = [
        row if match and (row.labels or table.has_sets) else row._replace(labels=None)
        for row, match in zip(table.rows, matches)
    ]
    return table._replace(rows=rows, keys=table.keys | {"label_column": None})


def parquet_images(path: str) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Every row's image with the call that reads it, whatever its label or split. Nothing if
    `path` is no Parquet file, or folder of them."""
    builder = CatalogBuilder(path)
    if storage.is_folder(path):
        paths = [os.path.join(path, name) for name in find_parquet(builder)]
    else:
        paths = [path] if is_parquet(path) else []
    if not (files := list(filter(len, map(ParquetFile, paths)))):
        require(not paths, f"{path} has no rows.")
        return
    with contextlib.suppress(UserError):  # in the order in which training names them
        order = [
            os.path.join(path, n)
            for n in splits_of(builder, [os.path.relpath(p, path) for p in paths])
        ]
        files.sort(key=lambda file: order.index(file.path) if file.path in order else len(order))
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
