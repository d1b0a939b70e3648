"""Adds images to a catalog that have a value for each of several targets, or a number."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from classifiers.checkpoint import Target
from classifiers.data.index.catalog import TEST
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.listing import Listing
from classifiers.data.tables.target_values import read_targets
from classifiers.utils.errors import UserError, require, some_of


def values_of_cells(
    builder: ScanBuilder, listings: list[Listing], options: ReadOptions
) -> np.ndarray:
    """Sets the builder's targets, and returns the values of all the listings' rows."""
    first = next(listing.table for listing in listings if listing.table.has_targets)
    for table in (listing.table for listing in listings):
        require(
            len(table.titles) == len(first.titles),
            f"{table.file} has its labels in {some_of(table.titles) or 'no column'}, but "
            f"{first.file} in {some_of(first.titles)}. Give the tables the same columns.",
        )
        if not table.has_targets:  # it was too small to show what the columns hold
            table.keys.update({key: first.keys[key] for key in ("label_column", "number_column")})
    rows = [(listing.table.file, row) for listing in listings for row in listing.rows]
    require(rows, f"{first.file} names no images.")
    numbers = {n for listing in listings for n in listing.table.numbers}
    builder.targets, values, labels = read_targets(rows, first.titles, numbers, options)
    if options.label_map:
        builder.source_labels, builder.label_map = labels, options.label_map.matching(labels)
    return values


def values_of_flags(builder: ScanBuilder, listings: list[Listing]) -> np.ndarray:
    """As `values_of_cells`, for rows with several labels of which some are unknown."""
    rows = [row for listing in listings for row in listing.rows]
    names = builder.declared_classes.union(*{row.labels or () for row in rows})
    position = {name: n for n, name in enumerate(sorted(names))}
    builder.targets = [Target(name, "multi_label") for name in position]
    values = np.zeros((len(rows), len(position)), np.float32)
    for row, row_values in zip(rows, values):
        unknown = position if row.labels is None else row.unknown
        row_values[[position[name] for name in unknown]] = np.nan
        row_values[[position[name] for name in row.labels or ()]] = 1
    return values


def add_target_rows(
    builder: ScanBuilder,
    listings: list[Listing],
    values: np.ndarray,
    groups_of: Callable[[Listing], dict[str, str]],
) -> None:
    """Adds each image that has a known value. `values` has the rows of all the listings."""
    images: dict[tuple[int, str], int] = {}  # the row of `values` for each split and name
    groups: dict[str, str] = {}
    start = 0
    for listing in listings:
        own = values[start : start + len(listing.rows)]
        is_labelled = ~np.isnan(own).all(1) & ~_are_placeholders(builder.targets, listing, own)
        for index, (name, row, split) in enumerate(
            zip(listing.names, listing.rows, listing.splits)
        ):
            if not is_labelled[index]:
                listing.left_out["have no label"].append(row.line)
            elif (earlier := images.setdefault((split, name), start + index)) != start + index:
                if np.array_equal(values[earlier], own[index], equal_nan=True):
                    listing.left_out["repeat earlier ones"].append(row.line)
                where = f"{listing.table.file}, line {row.line}: {row.path}"
                values[earlier] = _joined(builder.targets, values[earlier], own[index], where)
        groups |= groups_of(listing)
        start += len(own)
    if not images:
        return
    labels = builder.set_values(values[list(images.values())])
    alike = defaultdict(list)
    for (split, name), label in zip(images, labels.tolist()):
        alike[split, label].append(name)
    for (split, label), names in alike.items():
        names.sort()
        builder.add(names, label, split, groups=[groups[n] for n in names] if groups else ())


def _are_placeholders(
    targets: Sequence[Target], listing: Listing, values: np.ndarray
) -> np.ndarray:
    """The mask of a test split that holds only zeros, as a competition's blank form does."""
    is_test = np.array(listing.splits) == TEST
    has_classes = any(target.classes for target in targets)
    return is_test & (not has_classes and not np.nan_to_num(values[is_test]).any())


def _joined(
    targets: Sequence[Target], one: np.ndarray, other: np.ndarray, where: str
) -> np.ndarray:
    """Two rows of one image may fill each other's gaps. With only 0/1 columns, a 1 wins."""
    if any(target.task != "multi_label" for target in targets):
        for n in np.flatnonzero((one < other) | (one > other)).tolist():
            raise UserError(
                f"{where} has another value for {targets[n].name!r} on an earlier row. Keep one "
                "value for each image, such as the mean or the majority."
            )
    return np.fmax(one, other)
