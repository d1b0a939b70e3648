"""The rows of a table that name images, with the split and the stated group of each."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from classifiers.data.index.catalog import TRAIN, dev_is_a_split
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.locate import Locator, split_of_path
from classifiers.data.tables.cells import is_image_name
from classifiers.data.tables.table import Row, Table
from classifiers.runtime.images.file_names import IMAGE_SUFFIXES, is_hidden
from classifiers.utils.errors import UserError, some_of


@dataclass
class Listing:
    """The rows of a table that name images."""

    table: Table
    names: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    left_out: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # by why
    has_own_folder: bool = False  # whether it lies in the folder of a split, and lists only that
    dropped: set[int] = field(default_factory=set)  # the rows whose labels `label_map` all drops


def list_images(locator: Locator) -> Listing:
    listing = Listing(table := locator.table, has_own_folder=bool(locator.folder))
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
        if locator.folder and not locator.builder.storage.exists(
            os.path.join(locator.builder.base, name)
        ):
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
    has_own_label = is_at_edge and sum(other.labels == row.labels for other in rows) == 1
    return not row.path or has_own_label or (has_splits and row.split is None)


def stated_groups(builder: ScanBuilder, listing: Listing) -> dict[str, str]:
    """Returns the group of each image. It is empty unless a group column is stated."""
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
