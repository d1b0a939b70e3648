"""Labelling a split whose images lie in one folder, such as ImageNet's `val`."""

import os
from collections import Counter, defaultdict

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, TRAIN, VAL, split_in_name
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.image_index import stem_of
from classifiers.data.layouts.imagenet_devkit import labels_from_devkit
from classifiers.data.layouts.locate import split_of_path
from classifiers.data.layouts.published import KAGGLE_IMAGES
from classifiers.data.layouts.table_encoding import parse_decoded
from classifiers.data.layouts.table_files import is_likely_table, table_names
from classifiers.data.storage.walk import list_folder
from classifiers.data.tables.cells import NoLabels
from classifiers.data.tables.formats.registry import open_table
from classifiers.data.tables.table import Row, Table, check_spelling
from classifiers.utils.errors import UserError, require, some_of

_MANY_ALIKE = 10  # test images with one and the same label
_MAX_MAPPED = 100  # classes in a `label_map` that a message still spells out


def add_flat_split(
    builder: ScanBuilder, folder: str, images: list[str], split: int, options: ReadOptions
) -> str | None:
    """Labels a split with no class folders from a list beside it, or from ImageNet's devkit.

    Returns where the labels came from, or None if there are none.
    """
    place = os.path.join(builder.base, folder)
    # The split's own folder, the one above it, and further up to where Kaggle keeps its list.
    nearby = [place, os.path.dirname(place), builder.base]
    if os.path.dirname(place).endswith(KAGGLE_IMAGES):
        nearby += [os.path.normpath(os.path.join(place, *[".."] * up)) for up in (3, 4)]
    nearby = list(dict.fromkeys(map(os.path.normpath, nearby)))
    stems = list(map(stem_of, images))
    labelling = _from_list(builder, nearby, stems, split, options)
    labelling = labelling or (labels_from_devkit(builder, nearby, stems) if split == VAL else None)
    if not labelling:
        return None
    source, labels = labelling
    groups = defaultdict(list)
    for name, stem in zip(images, stems):
        groups[labels.get(stem)].append(f"{folder}/{name}")
    if missing := groups.pop(None, None):
        raise UserError(f"{source} has no label for {len(missing)} images: {some_of(missing, 3)}.")
    if blank := groups.pop("", None):
        builder.warnings.append(f"{source}: images with no label ({len(blank):,}) are left out.")
    if absent := len(labels) - len(set(stems)):
        builder.warnings.append(
            f"{source}: rows that name no image in {place} ({absent:,}) are left out."
        )
    for label, names in groups.items():
        builder.add(names, str(label), split)
    builder.label_files.append(source)
    return os.path.basename(source)


def _from_list(
    builder: ScanBuilder, folders: list[str], stems: list[str], split: int, options: ReadOptions
) -> tuple[str, dict[str, str]] | None:
    """The list that names most of the images, and the label of each stem, which may be blank."""
    is_dev = split == VAL and split_in_name(os.path.basename(folders[0])) is None
    tables, errors = _tables_in(builder, folders, split, is_dev, options)
    covering = []
    for table in sorted(tables, key=lambda table: not table.is_plain):
        rows = _rows_in_split(table, split, is_dev)
        labels = {stem_of(row.path): row.label for row in rows}
        if 2 * sum(stem in labels for stem in stems) > len(stems) and any(labels.values()):
            covering.append((table, rows, labels))
    if not covering:
        for error in errors if split != TEST else ():  # a test set need not have labels
            raise error
        return None
    (table, rows, labels), *others = covering
    for row in (row for row in rows if row.label != labels[stem_of(row.path)]):
        raise UserError(f"{table.file}, line {row.line}: {row.path} has another label already.")
    for other, _, theirs in others:
        pairs = {(label, theirs[stem]) for stem, label in labels.items() if stem in theirs}
        require(
            not other.is_plain or len(pairs) == len(dict(pairs)),
            f"{table.file} and {other.file} give the same images different labels. Keep one.",
        )
    named = Counter(stem_of(path) for path in {row.path for row in rows})
    for stem, count in Counter(stems).items():
        require(
            not 0 < named[stem] < count,
            f"{table.file} has one row for {count} images named {stem} in {folders[0]}. Move the "
            "others away, or give each a row.",
        )
    check_spelling(table)
    is_constant = len(set(labels.values())) == 1 < len(builder.classes(TRAIN))
    if is_constant and split == TEST and len(labels) >= _MANY_ALIKE and options.layout == "auto":
        raise Ambiguous(
            f"{table.file} gives every test image the same label, as a sample submission does. If "
            "it is one, put the word `submission` in its name, and it will be passed over."
        )
    builder.warnings += table.warnings
    known = {stem: label for stem, label in labels.items() if label}
    return table.file, labels | _names_for_numbers(builder, table.file, known, options)


def _tables_in(
    builder: ScanBuilder, folders: list[str], split: int, is_dev: bool, options: ReadOptions
) -> tuple[list[Table], list[UserError]]:
    """The tables that may label a split, and why those that seem meant to cannot be read."""
    named = {}
    for folder in folders:
        builder.watch(folder)
        for name in table_names(list_folder(builder.storage, folder)):
            named[os.path.join(folder, name)] = split_in_name(name, is_dev)
    tables, errors = [], []
    for file in sorted(named, key=lambda file: named[file] is None):
        if named[file] not in (None, split):
            continue
        builder.watch(file)
        try:
            table = parse_decoded(open_table(builder.storage, file, options), options)
        except UserError as error:
            is_meant = named[file] == split or is_likely_table(os.path.basename(file))
            if is_meant and isinstance(error, limits.OverLimit):
                raise
            if is_meant and (isinstance(error, Ambiguous) or not isinstance(error, NoLabels)):
                errors.append(error)
            continue
        if all(len(row.labels or ()) < 2 for row in table.rows):
            tables.append(table._replace(split=named[file]))
    return tables, errors


def _rows_in_split(table: Table, split: int, is_dev: bool) -> list[Row]:
    def is_in_split(row: Row) -> bool:
        own = split_of_path(row.path, row.labels, is_dev) if row.split is None else row.split
        in_class_folder = row.label and f"/{row.label}/" in f"/{row.path}" and table.split is None
        return own == split or (own is None and not in_class_folder)

    return list(filter(is_in_split, table.rows))


def _names_for_numbers(
    builder: ScanBuilder, file: str, labels: dict[str, str], options: ReadOptions
) -> dict[str, str]:
    """Turns Caffe's class numbers, which count the sorted class folders from 0, into names."""
    used, classes = set(labels.values()), builder.classes(TRAIN)
    if not classes or used & set(classes) or not all(map(str.isdecimal, used)):
        return labels
    label_map = options.label_map or LabelMap()
    if all(label_map.key_of(label) is not None for label in used):
        return labels  # the map names them
    numbers = set(map(int, used))
    if min(numbers) == 0 and max(numbers) < len(classes):
        return {stem: classes[int(label)] for stem, label in labels.items()}
    starts = [n for n in (0, 1) if n <= min(numbers) and max(numbers) < n + len(classes)]
    cause = (
        f"{file} numbers its classes from {min(numbers)} to {max(numbers)}, but such numbers "
        f"should count the {len(classes)} sorted class folders from 0. Write the folders' names "
        "instead."
    )
    require(starts and len(used) <= _MAX_MAPPED, cause)
    maps = ({label: classes[int(label) - start] for label in sorted(used)} for start in starts)
    raise Ambiguous(cause, map(label_map.choice, maps))
