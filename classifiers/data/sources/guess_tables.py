"""Proposing which of the files in a folder are the tables that label its images."""

import os
import re
from typing import NamedTuple

from classifiers.data.sources.catalog import (
    SPLITS,
    TEST,
    TRAIN,
    CatalogBuilder,
    dev_is_a_split,
    split_in_name,
)
from classifiers.data.sources.cells import NoLabels
from classifiers.data.sources.columns import MissingColumn
from classifiers.data.sources.locate import Locator
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.table import Table, read_table
from classifiers.data.sources.walk import Entries, find_images, list_folder
from classifiers.errors import UserError, require, some_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")
_USUAL_NAME = re.compile(r"label|annotation|^(index|list|data|dataset|images)\.", re.I)
_NOT_LABELS = re.compile(r"^(predictions|suspects)\.csv$|(?i:submission|corrections(_\d+)?\.csv$)")


class Found(NamedTuple):
    tables: list[Locator]
    failures: list[UserError]  # why files that look like tables of labels are none
    warnings: list[str]  # that apply if the tables are used


def table_names(entries: Entries) -> list[str]:
    names = [name for name in entries.others if name.lower().endswith(TABLE_SUFFIXES)]
    return [name for name in names if not _NOT_LABELS.search(name)]


def is_likely_table(name: str) -> bool:
    return bool(_USUAL_NAME.search(name)) or name.lower().endswith((".csv", ".tsv"))


def find_tables(
    builder: CatalogBuilder,
    entries: Entries,
    options: ReadOptions,
    may_have_class_folders: bool,
    folder: str = "",
    folder_split: int | None = None,
) -> Found:
    """The tables in the root, or in a split's `folder`, that label its images.

    Beside what may be class folders, a file needs a usual name or a header, since a list of photo
    credits has the shape of a list of labels; and it must cover most images.
    """
    found = Found([], [], [])
    dev = dev_is_a_split(names := table_names(entries))
    for name in names:
        split = split_in_name(name, dev)
        is_likely = split is not None or is_likely_table(name)
        if may_have_class_folders and not is_likely:
            continue
        builder.watch(file := os.path.join(builder.base, folder, name))
        try:
            table = read_table(file, options)._replace(split=folder_split if folder else split)
            found.tables.append(_locate(builder, table, folder, may_have_class_folders))
        except NoLabels as error:
            if is_likely:
                found.failures.append(error)
            is_needed = split_in_name(name) not in (None, TEST)
            is_needed |= split is not None and isinstance(error, MissingColumn)
            if is_needed and not (may_have_class_folders or folder):
                raise
            if split not in (None, TEST):
                found.warnings.append(f"{name} is not used, since {error}")
    by_split = [own for own in found.tables if own.table.split is not None]
    chosen = by_split if TRAIN in (own.table.split for own in by_split) else found.tables
    chosen = _without_lookalikes(chosen, options, found.warnings)
    if folder:  # where none can be given as the root
        chosen.sort(key=lambda own: not _USUAL_NAME.search(os.path.basename(own.table.file)))
        found.warnings.extend(f"{own.table.file} is not used." for own in chosen[1:])
        chosen = chosen[:1]
    if chosen and may_have_class_folders:
        images = len(find_images(builder.base, "", builder.watch))
        if not any(2 * _rows_with(own, chosen) > images for own in chosen):
            found.failures.extend(
                NoLabels(f"{own.table.file} lists only a few images.") for own in chosen
            )
            chosen = []
        chosen = [f for f in chosen if f.table.split is not None or 2 * len(f.table.rows) > images]
    require(
        len({own.table.split for own in chosen}) == len(chosen),
        f"{builder.base} has several tables of labels: "
        f"{some_of(os.path.basename(own.table.file) for own in chosen)}. Give one as the root.",
    )
    return found._replace(tables=chosen)


def find_tables_in_splits(
    builder: CatalogBuilder, splits: dict[int, str], options: ReadOptions
) -> Found:
    """A table in each split's folder, as Roboflow exports have. The test images need none."""
    found, problems = Found([], [], []), {}
    for split, folder in sorted(splits.items()):
        builder.watch(path := os.path.join(builder.base, folder))
        entries = list_folder(path)
        own = find_tables(builder, entries, options, False, folder, split)
        found.tables.extend(own.tables)
        found.warnings.extend(own.warnings)
        if own.tables:
            continue
        if split != TEST or len(splits) == 1 or len(entries.folders) > 1:
            return Found([], own.failures, [])
        why = "".join(f" {error}" for error in own.failures[:1])
        found.warnings.append(f"{path} has no labelled images, and is not used.{why}")
        problems[SPLITS[split]] = f"{path} has no table of labels.{why}"
    labels = [{name for row in own.table.rows for name in row.labels or ()} for own in found.tables]
    if any("".join(own).isdecimal() and not own & labels[0] for own in labels[1:]):
        return Found([], [], [])  # numbers for the first's names, as in a flat split's list
    builder.problems |= problems
    return found


def _locate(builder: CatalogBuilder, table: Table, folder: str, beside_folders: bool) -> Locator:
    name = os.path.basename(table.file)
    if table.is_plain:
        has_usual_name = table.split is not None or _USUAL_NAME.search(name)
        if beside_folders and not (table.has_header or has_usual_name):
            raise NoLabels(f"{table.file} has no header that names `path` and `label`.")
        return Locator(builder, table, folder)
    try:
        locator = Locator(builder, table, folder)
        says_labels = table.has_sets and (table.split is not None or "label" in name.lower())
        if not beside_folders or says_labels:
            return locator
        if len({os.path.dirname(n) for n in map(locator.find, table.rows) if n}) == 1:
            return locator
    except UserError as error:
        raise NoLabels(str(error)) from error
    raise NoLabels(f"{table.file} may hold other facts than labels.")


def _without_lookalikes(
    found: list[Locator], options: ReadOptions, warnings: list[str]
) -> list[Locator]:
    """Tables of other facts give way to one whose labels are plain to see."""
    kept = list(found)
    for plain in (own for own in found if own.table.is_plain):
        for other in found:
            if other.table.is_plain or other.table.split != plain.table.split:
                continue
            is_twin = options.multi_label is not False and _spells_out(other.table, plain.table)
            kept = [own for own in kept if own is not (plain if is_twin else other)]
            if not is_twin:
                warnings.append(f"{other.table.file} is not used. To use it, give it as the root.")
    # A table of test images often has every column but the labels.
    model = next((own.table for own in kept if own.table.split != TEST), None)
    return [own for own in kept if not model or own.table.split != TEST or _match(own.table, model)]


def _match(one: Table, other: Table) -> bool:
    if one.classes or other.classes:
        return bool(set(one.classes) & {name for row in other.rows for name in row.labels or ()})
    is_same = one.keys["label_column"] == other.keys["label_column"]
    return is_same or (one.is_plain and other.is_plain)


def _spells_out(flags: Table, cells: Table) -> bool:
    """Whether 0/1 columns say just what the other's cells say with several labels in each."""
    if not flags.classes or all(len(row.labels or ()) < 2 for row in flags.rows):
        return False
    wanted = {row.path: set(row.labels or ()) for row in flags.rows}
    return any(
        wanted == {row.path: set(re.split(between, row.label)) - {""} for row in cells.rows}
        for between in (r"\s*[,;|]\s*", r"\s+")
    )


def _rows_with(found: Locator, all_found: list[Locator]) -> int:
    """The rows of a table, and of the other splits' tables that go with it."""
    together = [found] if found.table.split is None else all_found
    return sum(len(other.table.rows) for other in together)
