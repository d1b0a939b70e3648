"""Finds the Parquet files of a root, and each one's split from its name."""

import contextlib
import os
import re
from collections import defaultdict, deque

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import dev_is_a_split, split_in_name, split_named
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.storage.stamps import stamp
from classifiers.data.storage.walk import list_folder
from classifiers.data.storage.zip_archive import archive_file
from classifiers.data.tables.parquet_file import ParquetFile
from classifiers.utils.errors import UserError, some_of

_DEPTH = 4
_STRAY_IMAGES = 20  # such as those of a README
_PART = re.compile(r"-\d+-of-(\d+)[^/]*$")


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def find_parquet(builder: ScanBuilder, is_stated: bool = False) -> list[str]:
    """Lists the Parquet files below `builder.base`.

    Beside loose images or shards, files that hold no images are taken for metadata, and ignored.
    """
    files, folders, images = [], deque([""]), 0
    stamps, failures, searched = {}, [], set()
    while folders:
        path = os.path.normpath(os.path.join(builder.base, folder := folders.popleft()))
        if (real := os.path.realpath(path)) in searched:  # through a link
            continue
        searched.add(real)
        stamps[path] = stamp(path)
        try:
            entries = list_folder(builder.storage, path)
        except UserError as error:  # which another layout may never look into
            failures.append(error)
            continue
        images += len(entries.images) + sum(name.endswith(".tar") for name in entries.others)
        if images > _STRAY_IMAGES and not is_stated:
            return []
        files += [folder + name for name in entries.others if is_parquet(name)]
        if folder.count("/") < _DEPTH:
            folders += [f"{folder}{name}/" for name in entries.folders]
    if not is_stated and not (files and (not images or _holds_images(builder.base, files[0]))):
        return []
    if failures:
        raise failures[0]
    builder.watched |= stamps
    return sorted(files)


def _holds_images(base: str, name: str) -> bool:
    if archive_file(path := os.path.join(base, name)):
        return False
    with contextlib.suppress(UserError):
        file = ParquetFile(path)
        return any(file.kind(title) == "image" and file.has_images(title) for title in file.titles)
    return False


def splits_of(builder: ScanBuilder, files: list[str]) -> dict[str, int | None]:
    """The files that make up the dataset, training first, each with its split if it names one."""
    dev = dev_is_a_split({part for file in files for part in file.split("/")[-2:]})
    named: dict[int | None, dict[str, str]] = defaultdict(dict)  # what each file calls its split
    subsets = {}
    for file in files:
        subset, name = os.path.split(file)
        name = re.sub(r"[-_.\d]*$", "", os.path.splitext(_PART.sub(".", name))[0])
        above, folder = os.path.split(subset)
        if split_named(folder, dev) is not None or split_in_name(name, dev) is None:
            subset, name = (subset, name) if split_in_name(folder, dev) is None else (above, folder)
        named[split_in_name(name, dev)][file], subsets[file] = name, subset
    splits: dict[str, int | None] = {}
    for split in sorted(split for split in named if split is not None):
        # `test_hard` is another set than the `test` beside it.
        exact = [file for file, name in named[split].items() if split_named(name) is not None]
        splits |= dict.fromkeys(exact or named[split], split)
    splits = splits or dict.fromkeys(files)
    folders = sorted({os.path.join(builder.base, subsets[file]) for file in splits})
    if len(folders) > 1:
        raise Ambiguous(
            f"{builder.base} has Parquet files in {len(folders):,} folders, which may be different "
            "datasets.",
            [{"root": folder.rstrip("/")} for folder in folders],
        )
    if others := [file for file in files if file not in splits]:
        builder.warnings.append(
            f"Parquet files not named train, val or test are left out: {some_of(others)}."
        )
    builder.warnings += _missing_parts(builder.base, list(splits))
    return splits


def _missing_parts(base: str, files: list[str]) -> list[str]:
    parts = defaultdict(list)
    for file in files:
        if match := _PART.search(file):
            parts[file[: match.start()], int(match[1])].append(file)
    return [
        f"{base} has {len(present)} files {name}-*, but their names speak of {total}. Is the "
        "download whole, and of one version?"
        for (name, total), present in parts.items()
        if len(present) != total or sum(other == name for other, _ in parts) > 1
    ]
