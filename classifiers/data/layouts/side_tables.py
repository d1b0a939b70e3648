"""Takes groups, such as patients, from a table of metadata beside class folders or other tables."""

import dataclasses
import os
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import Catalog, group_hash, split_in_name
from classifiers.data.index.names import class_name
from classifiers.data.index.read_options import Column, ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.image_index import TABLE_FOLDER, ImageIndex
from classifiers.data.layouts.locate import Locator
from classifiers.data.layouts.table_files import is_likely_table, lacks_a_library, table_names
from classifiers.data.layouts.table_groups import GroupCells, find_groups
from classifiers.data.storage.walk import list_folder
from classifiers.data.tables.cells import SAMPLE, is_image_name
from classifiers.data.tables.column_sample import GroupColumn, find_column, possible_groups
from classifiers.data.tables.formats.registry import open_table
from classifiers.data.tables.group_titles import Level, group_title
from classifiers.data.tables.sheet import Sheet, read_sheet
from classifiers.data.tables.table import group_name
from classifiers.data.tables.table_text import TableText, is_decoded, unknown_encoding
from classifiers.utils.errors import UserError

_GroupSheet = tuple[Sheet, tuple[GroupColumn, ...], str]  # with the split's folder that holds it


class SideGroups(NamedTuple):
    """The cells that look like groups in each table, and the image of each of their rows."""

    tables: Sequence[GroupCells] = ()
    images: Sequence[str] = ()


def with_groups_from_tables(
    builder: ScanBuilder,
    catalog: Catalog,
    root: str,
    options: ReadOptions,
) -> Catalog:
    """Adds the groups that the dataset's tables give its images, by `group_column` or by the
    columns that look like groups. Without any, the catalog is returned as it is."""
    if not (sheets := _sheets(builder, root, options)):
        return catalog
    names = [os.fsdecode(catalog.name(row)) for row in range(len(catalog))]
    labels = catalog.labels.tolist() if options.group_column is None else None
    tables, images = _cells_of(builder, sheets, names, labels)
    if not (groups := find_groups(tables, list(images))):
        return catalog
    hashes = (group_hash(groups.by_image.get(name, f"\0{name}")) for name in names)
    is_guessed = options.group_column is None
    return dataclasses.replace(
        catalog,
        groups=np.fromiter(hashes, np.uint64, len(names)),
        chosen=catalog.chosen | ({"group_column": groups.column} if is_guessed else {}),
    )


def groups_beside_labels(
    builder: ScanBuilder, root: str, locators: list[Locator], options: ReadOptions
) -> SideGroups:
    """The groups in the tables other than `locators`, which give the labels."""
    files = [locator.table.file for locator in locators]
    try:
        sheets = _sheets(builder, root, dataclasses.replace(options, sheet=None), files)
    except Ambiguous:  # such as a workbook of several sheets, while `sheet` serves the labels
        return SideGroups()
    if not sheets:
        return SideGroups()
    label_of = {
        name: row.labels
        for locator in locators
        for row in locator.table.rows
        if (name := locator.match(row))
    }
    labels = list(label_of.values()) if options.group_column is None else None
    return _cells_of(builder, sheets, list(label_of), labels)


def _sheets(
    builder: ScanBuilder, root: str, options: ReadOptions, skipped: Collection[str] = ()
) -> list[_GroupSheet]:
    options = dataclasses.replace(options, path_column=None, label_column=None, number_column=None)
    return [
        (*table, folder)
        for file, folder in _files(builder, root)
        if file not in skipped and (table := _read(builder, file, options.group_column, options))
    ]


def _cells_of(
    builder: ScanBuilder,
    sheets: list[_GroupSheet],
    names: list[str],
    labels: Sequence[Hashable] | None,
) -> SideGroups:
    """With the `labels` of `names`, a column that only repeats them is left out. Its groups would
    hold out whole classes."""
    index = ImageIndex(builder, ReadOptions())
    index.names = names
    label_of = dict(zip(names, labels or ()))
    tables, images = [], []
    for sheet, columns, folder in sheets:
        matches = _match_rows(sheet, index, folder)
        if label_of:
            columns = tuple(c for c in columns if not _repeats_labels(c, matches, label_of))
        cells = [tuple(group_name(_cell(row, c.position)) for c in columns) for _, row in matches]
        if not all(map(is_decoded, map("".join, cells))):
            raise unknown_encoding(sheet.file)
        if columns and matches:
            tables.append(GroupCells(columns, cells))
            images += [image for image, _ in matches]
    return SideGroups(tables, images)


def _repeats_labels(
    column: GroupColumn, matches: list[tuple[str, list[str]]], label_of: Mapping[str, Hashable]
) -> bool:
    pairs = {(label_of[image], _cell(row, column.position)) for image, row in matches}
    num_cells = len({cell for _, cell in pairs})
    return len(pairs) == num_cells == len(dict(pairs)) == len(set(label_of.values()))


def _files(builder: ScanBuilder, root: str) -> Iterator[tuple[str, str]]:
    """Yields each table, with the split's folder that holds it or an empty string."""
    places = dict.fromkeys([root, builder.base], "")
    for name in list_folder(builder.storage, builder.base).folders:
        if TABLE_FOLDER.fullmatch(name):
            places[os.path.join(builder.base, name)] = ""
        elif split_in_name(name, dev=True) is not None:
            places[os.path.join(builder.base, name)] = name
    for place, folder in places.items():
        builder.watch(place)
        for name in filter(is_likely_table, table_names(list_folder(builder.storage, place))):
            yield os.path.join(place, name), folder


def _read(
    builder: ScanBuilder, file: str, column: Column | None, options: ReadOptions
) -> tuple[Sheet, tuple[GroupColumn, ...]] | None:
    """The table and its columns of groups. None if it has none, or is no table at all."""
    builder.watch(file)
    try:
        source = open_table(builder.storage, file, options)
        words = re.split(r"[,;|\t\n]", source.start[:4096])
        if column is None and isinstance(source, TableText) and not any(map(group_title, words)):
            return None  # a long one need not be parsed
        sheet = read_sheet(source, options)
        if column is None:
            columns = possible_groups(sheet)
        else:
            position = find_column(sheet, "group_column", column)
            columns = (GroupColumn(position, column, Level.INDIVIDUAL),)
    except UserError as error:
        if isinstance(error, Ambiguous) or lacks_a_library(error):
            raise
        return None
    return (sheet, columns) if columns else None


def _match_rows(sheet: Sheet, index: ImageIndex, folder: str) -> list[tuple[str, list[str]]]:
    """Each image with the cells of its row, by the column that names the most images.

    Where nothing tells namesakes apart, the row counts for each. A group that is too large is safe.
    """
    rows = [cells for _, cells in sheet.lines]
    sample = rows[:: max(1, len(rows) // SAMPLE)]

    def score(position: int) -> tuple[int, bool]:
        cells = {_cell(row, position).replace("\\", "/") for row in sample}
        found = sum(bool(index.namesakes(cell, folder)) for cell in cells)
        return found, any(map(is_image_name, cells))

    position = max(range(len(sheet.titles)), key=score, default=0)
    matches = []
    for row in rows:
        if not is_decoded(path := _cell(row, position).replace("\\", "/")):
            raise unknown_encoding(sheet.file)
        if len(names := index.closest(path, folder)) > 1:  # a cell may name the class or the split
            cells = set(map(class_name, row))
            shared = [len(cells & set(class_name(name).split("/")[:-1])) for name in names]
            most = max(shared)
            names = [name for name, count in zip(names, shared) if count == most]
        matches += [(name, row) for name in names]
    return matches


def _cell(row: list[str], position: int) -> str:
    return row[position] if position < len(row) else ""
