"""Datasets that tables describe."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from classifiers.data.sources import storage
from classifiers.data.sources.catalog import TEST, TRAIN, CatalogBuilder, dev_is_a_split
from classifiers.data.sources.cells import as_list, is_image_name
from classifiers.data.sources.locate import Locator, split_of_path
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.table import Labels, Row, Table, check_spelling
from classifiers.data.sources.walk import IMAGE_SUFFIXES, is_hidden
from classifiers.errors import UserError, require, some_of


@dataclass
class _Listing:
    """The rows of a table that name images."""

    table: Table
    names: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    left_out: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # by why


def add_tables(builder: CatalogBuilder, tables: list[Locator], options: ReadOptions) -> None:
    """A row with no split takes its table's, or the one that its top folder names."""
    listings = [_list_images(locator) for locator in tables]
    if options.multi_label is None and any(map(_has_several, listings)):
        builder.multi_label = True
    for listing in listings:
        table = listing.table
        if not table.has_sets and any(other.table.has_sets for other in listings):
            listing.rows = list(map(_unwrapped, listing.rows))
        builder.warnings += table.warnings + check_spelling(table)
        builder.declared_classes.update(table.classes)
        _add_rows(builder, listing, options)
        for why, lines in listing.left_out.items():
            builder.warnings.append(
                f"{table.file}: lines that {why} are left out: {some_of(lines)}."
            )
    for table in (listing.table for listing in listings if builder.multi_label):
        if table.classes and (absent := sorted(builder.declared_classes - set(table.classes))):
            builder.warnings.append(
                f"{table.file} has no column for {some_of(absent)}, so none of its images has it."
            )


def _unwrapped(row: Row) -> Row:
    """`[3]` passes for a name in a table with no longer lists, but not beside one that has them."""
    items = as_list(row.label)
    return row._replace(labels=tuple(items)) if items and len(items) == 1 else row


def _list_images(locator: Locator) -> _Listing:
    listing = _Listing(table := locator.table)
    with_suffix = 2 * sum(is_image_name(row.path) for row in table.rows) > len(table.rows)
    has_splits = any(row.split is not None for row in table.rows)
    for row in table.rows:
        name = locator.find(row)
        if name is None and (with_suffix or _is_no_image(row, table, has_splits)):
            listing.left_out["name no image"].append(row.line)
            continue
        name = name or os.path.normpath(row.path) + IMAGE_SUFFIXES[0]  # to be reported as missing
        if any(map(is_hidden, set(name.split("/")[-2:]) - {"..", ""})):
            continue
        if locator.folder and not storage.exists(os.path.join(locator.builder.base, name)):
            listing.left_out[f"name no image in {locator.folder}"].append(row.line)
            continue
        if row.fault or (has_splits and row.split is None):
            problem = row.fault or f"{row.path} has no split"
            raise UserError(f"{table.file}, line {row.line}: {problem}.")
        listing.names.append(name)
        listing.rows.append(row)
    dev = dev_is_a_split({name.partition("/")[0] for name in listing.names if "/" in name})
    for name, row in zip(listing.names, listing.rows):
        split = table.split if row.split is None else row.split
        split = split_of_path(name, row.labels, dev) if split is None else split
        listing.splits.append(TRAIN if split is None else split)
    return listing


def _is_no_image(row: Row, table: Table, has_splits: bool) -> bool:
    """Whether a bare id with no file is a header or a total, rather than a lost image."""
    rows = table.rows
    is_at_edge = row is rows[0] or row is rows[-1]
    has_own_label = is_at_edge and sum(other.label == row.label for other in rows) == 1
    return not row.path or has_own_label or (has_splits and row.split is None)


def _has_labelled_test(listing: _Listing) -> bool:
    return any(row.labels for row, split in zip(listing.rows, listing.splits) if split == TEST)


def _has_several(listing: _Listing) -> bool:
    """Whether an image has more labels than one, or none."""
    if not listing.table.has_sets:
        return False
    counted = (TRAIN, TEST + 1 if _has_labelled_test(listing) else TEST)
    return any(
        row.labels is not None and len(row.labels) != 1 and split in range(*counted)
        for row, split in zip(listing.rows, listing.splits)
    )


def _add_rows(builder: CatalogBuilder, listing: _Listing, options: ReadOptions) -> None:
    file, several = listing.table.file, builder.multi_label
    has_labelled_test = _has_labelled_test(listing)
    labels_of: dict[int, dict[str, Labels]] = defaultdict(dict)  # by split, then by name
    twice = []
    for name, row, split in zip(listing.names, listing.rows, listing.splits):
        may_be_empty = several and (split != TEST or has_labelled_test)
        if row.labels is None or not (row.labels or may_be_empty):
            fix = ", or set multi_label=true" if row.labels == () else ""
            require(
                split == TEST,
                f"{file}, line {row.line}: {row.path} has no label. Add one, or drop the row{fix}.",
            )
            listing.left_out["are test rows with no label"].append(row.line)
        elif len(row.labels) > 1 and not several:
            raise UserError(
                f"{file}, line {row.line}: {row.path} has the labels {some_of(row.labels)}, but "
                "multi_label is false. Set multi_label=true."
            )
        elif (known := labels_of[split].get(name)) is None:
            labels_of[split][name] = row.labels
        elif set(row.labels) <= set(known):
            listing.left_out["repeat earlier ones"].append(row.line)
        else:
            labels_of[split][name] = tuple(sorted({*known, *row.labels}))
            twice.append(row)
    if twice and not several and options.multi_label is None:
        builder.warnings.append(
            f"{file}, line {twice[0].line}: {twice[0].path} has another label already, and counts "
            "as an image of each class. If an image can have several labels, set multi_label=true."
        )

    groups = _groups(builder, listing)
    for split, images in labels_of.items():
        alike = defaultdict(list)
        for name, labels in images.items():
            for own in [labels] if several else labels:
                alike[own].append(name)
        for own, names in alike.items():
            names.sort()
            builder.add(names, own, split, groups=[groups[n] for n in names] if groups else ())


def _groups(builder: CatalogBuilder, listing: _Listing) -> dict[str, str]:
    """By image. Empty without a group column."""
    groups: dict[str, str] = {}
    alone = []
    for name, row in zip(listing.names, listing.rows):
        if row.group is None:
            break
        if not row.group:
            alone.append(row.line)
        elif groups.setdefault(name, row.group) != row.group:
            raise UserError(
                f"{listing.table.file}, line {row.line}: {row.path} is in the group "
                f"{groups[name]!r} already, not in {row.group!r}."
            )
    if not alone:
        return groups
    builder.warnings.append(
        f"{listing.table.file}: images with no group are each a group of their own, in the lines "
        f"{some_of(alone)}."
    )
    return {name: groups.get(name, f"\0{name}") for name in listing.names}
