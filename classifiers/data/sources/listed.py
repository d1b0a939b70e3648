"""Datasets that tables describe."""

import os
import re
from collections import defaultdict

from classifiers.data.sources.catalog import TEST, TRAIN, CatalogBuilder, split_in_name
from classifiers.data.sources.locate import Locator, split_of_path
from classifiers.data.sources.table import NoLabels, Row, is_image_name, read_table
from classifiers.data.sources.walk import IMAGE_SUFFIXES, Entries, find_images, is_hidden
from classifiers.errors import require, some_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")
_USUAL_NAME = re.compile(r"label|annotation|^(index|list|data|dataset|images)\.", re.I)
_OUR_RESULTS = ("predictions.csv", "suspects.csv")


def table_names(entries: Entries) -> list[str]:
    names = [name for name in entries.others if name.lower().endswith(TABLE_SUFFIXES)]
    return [name for name in names if name not in _OUR_RESULTS and "submission" not in name.lower()]


def find_tables(
    builder: CatalogBuilder, entries: Entries, may_have_class_folders: bool
) -> list[Locator]:
    """The tables in the root that label its images.

    Beside what may be class folders, a file needs a usual name or a header, since a list of photo
    credits has the shape of a list of labels; and it must cover most images.
    """
    tables, failures = [], []
    for name in table_names(entries):
        has_usual_name = split_in_name(name) is not None or bool(_USUAL_NAME.search(name))
        is_spreadsheet = name.lower().endswith((".csv", ".tsv"))
        if may_have_class_folders and not (has_usual_name or is_spreadsheet):
            continue
        builder.watch(file := os.path.join(builder.base, name))
        try:
            table = read_table(file)
            if table.has_header or has_usual_name or not may_have_class_folders:
                tables.append(Locator(builder, table))
            else:
                raise NoLabels(f"{file} has no header that names `path` and `label`.")
        except NoLabels as error:
            if has_usual_name or is_spreadsheet:
                failures.append(error)
            require(split_in_name(name) in (None, TEST) or may_have_class_folders, str(error))
    if failures and not tables and not may_have_class_folders:
        raise failures[0]
    by_split = [found for found in tables if found.table.split is not None]
    chosen = by_split if TRAIN in (found.table.split for found in by_split) else tables
    if chosen and may_have_class_folders:
        images = len(find_images(builder.base, "", builder.watch))
        if not any(2 * _rows_with(found, chosen) > images for found in chosen):
            failures += [
                NoLabels(f"{found.table.file} lists only a few images.") for found in chosen
            ]
            chosen = []
        chosen = [f for f in chosen if f.table.split is not None or 2 * len(f.table.rows) > images]
    if not chosen:
        builder.warnings += [f"The folders are the classes, since {error}" for error in failures]
    require(
        len({found.table.split for found in chosen}) == len(chosen),
        f"{builder.base} has several tables of labels: "
        f"{some_of(os.path.basename(found.table.file) for found in chosen)}. Give one as the root.",
    )
    return chosen


def _rows_with(found: Locator, all_found: list[Locator]) -> int:
    """The rows of a table, and of the other splits' tables that go with it."""
    together = [found] if found.table.split is None else all_found
    return sum(len(other.table.rows) for other in together)


def add_table(builder: CatalogBuilder, locator: Locator, by_name: bool = True) -> None:
    """A row with no split takes the one in the file's name (if `by_name`) or in its top folder."""
    table = locator.table
    builder.warnings += table.warnings
    with_suffix = 2 * sum(is_image_name(row.path) for row in table.rows) > len(table.rows)
    has_splits = any(row.split is not None for row in table.rows)
    groups: dict[tuple[str, int], set[str]] = defaultdict(set)
    left_out: dict[str, list[int]] = defaultdict(list)
    for row in table.rows:
        where, name = f"{table.file}, line {row.line}", locator.find(row)
        if name is None and (with_suffix or _is_no_image(row, locator, has_splits)):
            left_out["name no image"].append(row.line)
            continue
        name = name or os.path.normpath(row.path) + IMAGE_SUFFIXES[0]  # to be reported as missing
        if any(map(is_hidden, set(name.split("/")[-2:]) - {"..", ""})):
            continue
        require(row.split is not None or not has_splits, f"{where}: {row.path} has no split.")
        hints = (row.split, table.split if by_name else None, split_of_path(name, row.label), TRAIN)
        split = next(hint for hint in hints if hint is not None)
        if not row.label:
            require(split == TEST, f"{where}: {row.path} has no label. Add one, or drop the row.")
            left_out["are test rows with no label"].append(row.line)
        elif name in groups[row.label, split]:
            left_out["repeat earlier ones"].append(row.line)
        else:
            groups[row.label, split].add(name)
    for (label, split), names in groups.items():
        builder.add(sorted(names), label, split)
    for why, lines in left_out.items():
        builder.warnings.append(f"{table.file}: lines that {why} are left out: {some_of(lines)}.")


def _is_no_image(row: Row, locator: Locator, has_splits: bool) -> bool:
    """Whether a bare id with no file is a header or a total, rather than a lost image."""
    rows = locator.table.rows
    is_at_edge = row is rows[0] or row is rows[-1]
    has_own_label = is_at_edge and sum(other.label == row.label for other in rows) == 1
    return not row.path or has_own_label or (has_splits and row.split is None)
