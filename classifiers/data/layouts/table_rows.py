"""Adds the rows of tables to a catalog, with their labels, splits and groups."""

import functools
from collections import defaultdict
from itertools import product

import numpy as np

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, TRAIN
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.index.relabel import dropped_notice
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.listing import Listing, list_images, stated_groups
from classifiers.data.layouts.locate import Locator
from classifiers.data.layouts.side_tables import SideGroups
from classifiers.data.layouts.table_groups import GroupCells, find_groups
from classifiers.data.layouts.target_rows import add_target_rows, values_of_cells, values_of_flags
from classifiers.data.tables.cells import Labels, as_list
from classifiers.data.tables.table import Row, Table, check_spelling, with_whole_numbers
from classifiers.utils.errors import UserError, require, some_of

_CELL_KEYS = {"label_separator", "label_map", "number_column"}


def add_tables(
    builder: ScanBuilder,
    tables: list[Locator],
    options: ReadOptions,
    side_groups: SideGroups | None = None,
) -> None:
    """Adds the tables' images. A row with no split gets its table's, or that of its top folder."""
    has_targets = any(locator.table.has_targets for locator in tables)
    for table in (locator.table for locator in tables):
        for doubt in table.doubts:
            # A small table may not show that it holds numbers, as the others do.
            is_about_cells = not _CELL_KEYS.isdisjoint(
                key for keys in doubt.choices for key in keys
            )
            if not (has_targets and is_about_cells and not table.has_targets):
                raise doubt
    if not has_targets:
        _require_one_separator([locator.table for locator in tables])
    listings = [list_images(locator) for locator in tables]
    read_labels = values_of_cells if has_targets else _settle_classes
    values = read_labels(builder, listings, options)
    images = [name for listing in listings for name in listing.names]
    cells = [
        GroupCells(listing.table.group_columns, [row.group_cells for row in listing.rows])
        for listing in listings
    ]
    side_cells, side_images = side_groups or SideGroups()
    guessed = find_groups([*cells, *side_cells], [*images, *side_images])
    by_image = guessed.by_image if guessed else None
    for listing in listings:
        if guessed:
            listing.table.keys["group_column"] = guessed.column
        builder.warnings += listing.table.warnings
        if values is None:
            _add_rows(builder, listing, options, by_image)
    if values is not None:
        add_target_rows(builder, listings, values, lambda e: by_image or stated_groups(builder, e))
    for listing in listings:
        for why, lines in listing.left_out.items():
            builder.warnings.append(
                f"{listing.table.file}: lines that {why} are left out: {len(lines):,} (line "
                f"{some_of(lines)})."
            )
    if images and not len(builder):
        file = listings[0].table.file
        require(
            not any(each.dropped for each in listings), f"label_map drops every label of {file}."
        )
        raise UserError(f"{file} names {len(images):,} images, but their labels are all blank.")


def _settle_classes(
    builder: ScanBuilder, listings: list[Listing], options: ReadOptions
) -> np.ndarray | None:
    """Applies `label_map`, and decides whether images have several labels.

    If some of those are unknown, it returns the rows' values, as `values_of_cells` does.
    """
    has_sets = any(listing.table.has_sets for listing in listings)
    for listing in listings:
        if has_sets and not listing.table.has_sets:
            listing.rows = list(map(_unwrapped, listing.rows))
        check_spelling(listing.table._replace(rows=listing.rows))
    has_several = any(map(_has_several, listings))
    label_map = options.label_map or LabelMap()
    if label_map:
        _apply_label_map(builder, listings, label_map)
    # Merging columns may leave one label an image, but a separator always means several.
    is_separated = any(listing.table.keys.get("label_separator") for listing in listings)
    for listing in listings:
        _rename_unknown(listing, label_map)
    has_unknown = any(row.unknown for listing in listings for row in listing.rows)
    builder.multi_label |= has_unknown and options.multi_label is None
    if options.multi_label is None and has_several:
        builder.multi_label |= is_separated or any(map(_has_several, listings))
    if builder.multi_label:
        _check_columns(builder, listings, label_map)
    for listing in listings:
        builder.declared_classes.update(label_map.rename_all(listing.table.classes))
    return values_of_flags(builder, listings) if has_unknown and builder.multi_label else None


def _rename_unknown(listing: Listing, label_map: LabelMap) -> None:
    """Where `label_map` merges columns, a 1 in any of them makes the label known."""
    for index, row in enumerate(listing.rows):
        if row.unknown:
            unknown = set(label_map.rename_all(row.unknown)) - set(row.labels or ())
            listing.rows[index] = row._replace(unknown=tuple(sorted(unknown)))


def _require_one_separator(tables: list[Table]) -> None:
    """A small table may lack the evidence by which another one's cells were split."""
    separators = {table.keys.get("label_separator") for table in tables} - {None}
    for table in (table for table in tables if separators and not table.has_sets):
        for row, separator in product(table.rows, separators):
            if separator in row.label and table.label_map.key_of(row.label) is None:
                raise Ambiguous(
                    f"{table.file}, line {row.line}: {row.label!r} may be one label, or several "
                    "as in the table of another split.",
                    [{"label_separator": separator}, {"multi_label": False}],
                )


def _apply_label_map(builder: ScanBuilder, listings: list[Listing], label_map: LabelMap) -> None:
    """Renames the rows' labels, and notes in `builder` that this is done."""
    labels: set[str] = set()
    rename_all = functools.cache(label_map.rename_all)
    for listing in listings:
        table, rows = listing.table, listing.rows
        labels.update(table.classes, table.mapped_cells, *{row.labels or () for row in rows})
        listing.dropped = {
            index for index, row in enumerate(rows) if row.labels and not rename_all(row.labels)
        }
        rows = [row._replace(labels=rename_all(row.labels)) if row.labels else row for row in rows]
        listing.rows = rows if table.classes else with_whole_numbers(rows)
    builder.source_labels, builder.label_map = sorted(labels), label_map.matching(labels)


def _check_columns(builder: ScanBuilder, listings: list[Listing], label_map: LabelMap) -> None:
    """Deals with 0/1 columns that only some of the tables have.

    Exports with a table in each split's folder omit the classes that the split lacks. Elsewhere
    nobody may have looked for that class, and scores would count its images as negative.
    """
    titles = {title for listing in listings for title in listing.table.classes}
    for listing in (listing for listing in listings if listing.table.classes):
        file, present = listing.table.file, label_map.rename_all(listing.table.classes)
        absent = sorted(t for t in titles if label_map.rename(t) not in (None, *present))
        unsettled = [title for title in absent if label_map.key_of(title) is None]
        if unsettled and not listing.has_own_folder:
            raise Ambiguous(
                f"{file} has no column for {some_of(unsettled)}. Such a class must be dropped, "
                "unless none of that table's images has it.",
                [
                    label_map.choice(dict.fromkeys(unsettled)),
                    label_map.choice({title: title for title in unsettled}),
                ],
            )
        if absent:
            builder.warnings.append(
                f"{file} has no column for {some_of(absent)}, so none of its images has it."
            )


def _unwrapped(row: Row) -> Row:
    """Reads a label such as `[3]` as a list of one, because another split's table has lists."""
    items = as_list(row.label)
    return row._replace(labels=tuple(items)) if items and len(items) == 1 else row


def _has_labelled_test(listing: Listing) -> bool:
    return any(row.labels for row, split in zip(listing.rows, listing.splits) if split == TEST)


def _has_several(listing: Listing) -> bool:
    """Whether an image has more labels than one, or none."""
    if not listing.table.has_sets:
        return False
    counted = (TRAIN, TEST + 1 if _has_labelled_test(listing) else TEST)
    return any(
        row.labels is not None and len(row.labels) != 1 and split in range(*counted)
        for row, split in zip(listing.rows, listing.splits)
    )


def _add_rows(
    builder: ScanBuilder, listing: Listing, options: ReadOptions, groups: dict[str, str] | None
) -> None:
    file, several = listing.table.file, builder.multi_label
    has_labelled_test = _has_labelled_test(listing)
    labels_of: dict[int, dict[str, Labels]] = defaultdict(dict)  # by split, then by name
    twice, num_dropped = [], 0
    for index, (name, row, split) in enumerate(zip(listing.names, listing.rows, listing.splits)):
        may_be_empty = several and (split != TEST or has_labelled_test)
        if index in listing.dropped and (may_be_empty or not several):
            num_dropped += 1
            if not several:
                continue
        if row.labels is None or not (row.labels or may_be_empty):
            listing.left_out["have no label"].append(row.line)
        elif len(row.labels) > 1 and not several:
            raise Ambiguous(
                f"{file}, line {row.line}: {row.path} has the labels {some_of(row.labels)}, but "
                "multi_label is false.",
                [{"multi_label": True}],
            )
        elif (earlier := labels_of[split].get(name)) is None:
            labels_of[split][name] = row.labels
        elif set(row.labels) <= set(earlier):
            listing.left_out["repeat earlier ones"].append(row.line)
        else:
            labels_of[split][name] = tuple(sorted({*earlier, *row.labels}))
            twice.append((row, earlier))
    if twice and not several:
        row, earlier = twice[0]
        cause = (
            f"{file}, line {row.line}: {row.path} is labelled {row.label!r}, but has another label "
            f"already, {earlier[0]!r}. Rows like that: {len(twice):,}."
        )
        if options.multi_label is None:
            raise Ambiguous(
                f"{cause} An image may have several labels, or count once for each class. If the "
                "rows are mistakes, remove them.",
                [{"multi_label": True}, {"multi_label": False}],
            )
        builder.warnings.append(f"{cause} With multi_label=false, each counts as an image.")
    dropped = [label for label in builder.source_labels if options.mapped(label) is None]
    builder.warnings += dropped_notice(file, dropped, num_dropped, several)

    groups = groups or stated_groups(builder, listing)
    for split, images in labels_of.items():
        alike = defaultdict(list)
        for name, labels in images.items():
            for label in [labels] if several else labels:
                alike[label].append(name)
        for label, names in alike.items():
            names.sort()
            builder.add(names, label, split, groups=[groups[n] for n in names] if groups else ())
