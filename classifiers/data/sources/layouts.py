"""Reading a root by its layout. docs/labels.md lists the layouts."""

import dataclasses
import functools
import os
import re
from typing import Any

import numpy as np

from classifiers.data.sources import storage
from classifiers.data.sources.archive import MISSING, Archive
from classifiers.data.sources.catalog import SPLITS, Catalog, CatalogBuilder
from classifiers.data.sources.folders import (
    AddFolders,
    add_class_folders,
    add_leaf_folders,
    read_by_pattern,
    read_folders,
)
from classifiers.data.sources.guess import Plan, propose_for_file, propose_for_folder
from classifiers.data.sources.listed import add_tables
from classifiers.data.sources.options import LAYOUTS, TABLE_KEYS, TRAINING_PREFIX, ReadOptions
from classifiers.data.sources.parquet import add_parquet
from classifiers.data.sources.published import add_food101
from classifiers.data.sources.shards import add_shards, open_pack
from classifiers.errors import UserError, require

_NAMES_A_KEY = re.compile(rf"\b(root|layout|label_pattern|multi_label|{'|'.join(TABLE_KEYS)})=")
_WHERE_KEYS_GO = f" (In training, put `{TRAINING_PREFIX}` before the key.)"


def scan(root: str, options: ReadOptions) -> Catalog:
    try:
        with storage.names_in(options.encoding):
            catalog = _scan(root, options)
    except UserError as error:
        error.args = (_with_place(str(error)),)
        raise
    for at, warning in enumerate(catalog.warnings):
        if _NAMES_A_KEY.search(warning):
            catalog.warnings[at] = _with_place(warning)
            break
    catalog.problems = {split: _with_place(text) for split, text in catalog.problems.items()}
    return catalog


def _with_place(message: str) -> str:
    is_needed = _NAMES_A_KEY.search(message) and TRAINING_PREFIX not in message
    return message + _WHERE_KEYS_GO if is_needed else message


def _scan(root: str, options: ReadOptions) -> Catalog:
    is_file = storage.is_file(root)
    builder = CatalogBuilder(os.path.dirname(root) if is_file else root)
    builder.multi_label = options.says_several
    if is_file:
        plan = propose_for_file(builder, root, options)
    else:
        plan = propose_for_folder(builder, options)
    archive, _ = storage.in_archive(root) or (None, "")
    if archive:
        options = _before_archive(builder, archive, plan, options)
    if plan.layout == "pack":
        return _read_pack(builder.base, options)
    options.refuse_unused(LAYOUTS[plan.layout], root, plan.layout)
    if plan.layout == "parquet":
        description, (keys, images) = "Parquet", add_parquet(builder, root, plan.parquet, options)
        tables = [keys]
    else:
        description, images = _read(builder, plan, root, options), None
        tables = [found.table.keys for found in plan.tables]
    if not len(builder):
        nothing = (
            f"{root} has no labelled images." if is_file else f"There are no images in {root}."
        )
        raise UserError(next(iter(builder.problems.values()), nothing))
    builder.chosen = _guessed(plan.layout, tables, options, builder.multi_label)
    catalog = builder.build(description)
    if images:
        return images.place(catalog)
    return _within(archive, catalog) if archive else catalog


def _before_archive(
    builder: CatalogBuilder, archive: Archive, plan: Plan, options: ReadOptions
) -> ReadOptions:
    """The options that are left for the layout."""
    require(
        plan.layout != "shards",
        f"{archive.file} holds tar files or a pack, which are not read from a zip. Unpack it.",
    )
    if archive.doubtful_name and not options.encoding:
        builder.warnings.append(
            f"The names in {archive.file} are not UTF-8, and are read as code page 437, such as "
            f"{archive.doubtful_name!r}. If that is wrong, state theirs, as in encoding=cp932."
        )
    is_spent = archive.doubtful_name and not plan.tables
    return dataclasses.replace(options, encoding=None) if is_spent else options


def _within(archive: Archive, catalog: Catalog) -> Catalog:
    top = os.path.join(archive.file, "")
    names = (catalog.path(row).removeprefix(top) for row in range(len(catalog)))
    entries = (archive.files.get(name, MISSING) for name in names)
    table = np.fromiter(entries, np.dtype((np.int64, len(MISSING))), len(catalog))
    return dataclasses.replace(catalog, archive=archive.file, entries=table)


def _read(builder: CatalogBuilder, plan: Plan, root: str, options: ReadOptions) -> str:
    """Returns what was read, for the log."""
    if plan.layout == "shards":
        add_shards(builder, plan.shards)
        return "a WebDataset shard" if storage.is_file(root) else "WebDataset shards"
    if plan.layout == "food101":
        add_food101(builder, options.encoding)
        return "Food-101 layout"
    if plan.layout == "table":
        add_tables(builder, plan.tables, options)
        files = (os.path.relpath(found.table.file, builder.base) for found in plan.tables)
        return "a table" if storage.is_file(root) else "the table " + " and ".join(files)
    if options.label_pattern:
        read_by_pattern(builder, plan.splits, root, options.label_pattern, options.label_separator)
        return "labels in the paths"
    add: AddFolders = add_leaf_folders
    if plan.layout == "class_folders":
        add = functools.partial(add_class_folders, notice=options.layout == "auto")
    sources = read_folders(builder, plan.splits, add, options)
    if not sources:
        options.refuse_unused((), root, plan.layout)
    lists = (f", {SPLITS[split]} labelled by {source}" for split, source in sources.items())
    return plan.layout.replace("_", " ") + "".join(lists)


def _read_pack(folder: str, options: ReadOptions) -> Catalog:
    catalog = open_pack(folder)
    options.refuse_unused(["group_column"] if len(catalog.groups) else [], folder, "pack")
    require(
        catalog.label_sets is None or options.multi_label is not False,
        f"The pack {folder} has several labels an image. Leave out multi_label=false.",
    )
    if options.multi_label and catalog.label_sets is None:
        return dataclasses.replace(catalog, label_sets=[[n] for n in range(len(catalog.classes))])
    return catalog


def _guessed(
    layout: str, tables: list[dict[str, Any]], options: ReadOptions, multi_label: bool
) -> dict[str, Any]:
    """The keys that were not stated, and that hold for every table."""
    keys: dict[str, Any] = {"layout": layout} if options.layout == "auto" else {}
    for key, value in tables[0].items() if tables else ():
        if value is not None and not options.stated([key]) and all(t[key] == value for t in tables):
            keys[key] = value
    return keys | ({"multi_label": True} if multi_label and not options.says_several else {})
