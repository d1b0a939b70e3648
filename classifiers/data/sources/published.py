"""ImageNet and Food-101, as they are downloaded."""

import io
import os
import re
import tarfile
import zlib
from collections import defaultdict

from classifiers.data.sources import storage
from classifiers.data.sources.catalog import SPLITS, TEST, TRAIN, VAL, CatalogBuilder, split_in_name
from classifiers.data.sources.cells import NoLabels, is_image_name
from classifiers.data.sources.guess_tables import table_names
from classifiers.data.sources.locate import split_of_path
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.table import check_spelling, read_table
from classifiers.data.sources.walk import list_folder
from classifiers.errors import UserError, require, some_of

KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
_DEVKIT_FILES = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")


def is_food101(root: str) -> bool:
    lists = [os.path.join(root, "meta", name) for name in ("train.txt", "test.txt")]
    return storage.is_folder(os.path.join(root, "images")) and any(map(storage.is_file, lists))


def add_food101(builder: CatalogBuilder, encoding: str | None) -> None:
    builder.watch(os.path.join(builder.base, "meta"))
    for split in (TRAIN, TEST):
        builder.watch(file := os.path.join(builder.base, "meta", f"{SPLITS[split]}.txt"))
        if not storage.is_file(file):
            continue
        groups = defaultdict(list)
        with io.TextIOWrapper(
            storage.open_file(file), encoding or "utf-8-sig", "surrogateescape"
        ) as lines:
            for number, line in enumerate(map(str.strip, lines), 1):
                label, slash, _ = (name := line.replace("\\", "/")).partition("/")
                require(
                    slash or not line, f"{file}, line {number}: expected class/image, not {line!r}."
                )
                if line:
                    name = re.sub(r"\s+\d+$", "", name)  # look-alikes add the class's number
                    file_name = name if is_image_name(name) else f"{name}.jpg"
                    groups[label].append(f"images/{file_name}")
        for label, names in groups.items():
            builder.add(sorted(names), label, split)


def add_flat_split(
    builder: CatalogBuilder, folder: str, images: list[str], split: int, options: ReadOptions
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
    stems = [os.path.splitext(name)[0] for name in images]
    found = _from_list(builder, nearby, stems, split, options)
    found = found or (_from_devkit(builder, nearby, stems) if split == VAL else None)
    if not found:
        return None
    source, labels = found
    groups = defaultdict(list)
    for name, stem in zip(images, stems):
        groups[labels.get(stem)].append(f"{folder}/{name}")
    if missing := groups.pop(None, None):
        raise UserError(f"{source} has no label for {len(missing)} images: {some_of(missing, 3)}.")
    if absent := len(labels) - len(set(stems)):
        builder.warnings.append(f"{absent:,} images that {source} lists are not in {place}.")
    for label, names in groups.items():
        builder.add(names, str(label), split)
    return os.path.basename(source)


def _from_list(
    builder: CatalogBuilder, folders: list[str], stems: list[str], split: int, options: ReadOptions
) -> tuple[str, dict[str, str]] | None:
    files = []
    for folder in folders:
        builder.watch(folder)
        files += [os.path.join(folder, name) for name in table_names(list_folder(folder))]
    is_dev = split == VAL and split_in_name(os.path.basename(folders[0])) is None
    named = {file: split_in_name(os.path.basename(file), is_dev) for file in files}
    tables = []
    for file in sorted(files, key=lambda file: named[file] is None):
        if named[file] not in (None, split):
            continue
        builder.watch(file)
        try:
            table = read_table(file, options)
        except NoLabels:
            continue
        if all(len(row.labels or ()) < 2 for row in table.rows):
            tables.append(table)
    for table in sorted(tables, key=lambda table: not table.is_plain):
        file = table.file
        labels: dict[str, str] = {}
        clashes = []
        for row in table.rows:
            own = split_of_path(row.path, row.labels, is_dev) if row.split is None else row.split
            in_class_folder = f"/{row.label}/" in f"/{row.path}" and named[file] is None
            if row.label and (own == split or (own is None and not in_class_folder)):
                stem = os.path.splitext(os.path.basename(row.path))[0]
                if labels.setdefault(stem, row.label) != row.label:
                    clashes.append(row)
        if 2 * sum(stem in labels for stem in stems) > len(stems):
            for row in clashes:
                raise UserError(f"{file}, line {row.line}: {row.path} has another label already.")
            builder.warnings += table.warnings + check_spelling(table)
            return file, _names_for_numbers(builder, file, labels)
    return None


def _names_for_numbers(
    builder: CatalogBuilder, file: str, labels: dict[str, str]
) -> dict[str, str]:
    """Caffe's lists number the sorted class folders from 0."""
    used, classes = set(labels.values()), builder.classes(TRAIN)
    if not classes or used & set(classes) or not all(map(str.isdecimal, used)):
        return labels
    require(
        max(map(int, used)) < len(classes),
        f"{file} numbers its classes up to {max(map(int, used))}, but numbers are positions "
        f"among the {len(classes)} sorted class folders, from 0. Write the folders' names instead.",
    )
    if min(map(int, used)) > 0:
        builder.warnings.append(
            f"{file} has no class 0, yet its numbers are taken to count from 0."
        )
    return {stem: classes[int(label)] for stem, label in labels.items()}


def _from_devkit(
    builder: CatalogBuilder, folders: list[str], stems: list[str]
) -> tuple[str, dict[str, str]] | None:
    """The devkit's numbers are its own, not those of the sorted WordNet ids."""
    from scipy.io import loadmat

    names = ((f, name) for f in folders for name, _ in sorted(storage.children(f)))
    kits = [os.path.join(f, name) for f, name in names if "devkit_t12" in name and name[0] != "."]
    if not kits:
        return None
    builder.watch(kit := kits[0])
    try:
        meta, truth = (_devkit_file(kit, name) for name in _DEVKIT_FILES)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset[0]): str(synset[1]) for synset in synsets}
        answers = [wnids[int(number)] for number in truth.split()]
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"The devkit {kit} is damaged ({error!r}). Download it again.") from error
    # By the number in each name rather than by position, so that a missing file shifts nothing.
    numbers = {stem: int(match[0]) for stem in stems if (match := re.search(r"\d+$", stem))}
    return kit, {stem: answers[n - 1] for stem, n in numbers.items() if 1 <= n <= len(answers)}


def _devkit_file(kit: str, name: str) -> bytes:
    if storage.is_folder(kit):
        with storage.open_file(os.path.join(kit, "data", name)) as file:
            return file.read()
    with storage.open_file(kit) as file, tarfile.open(fileobj=file) as archive:
        for member in archive:
            if member.name.endswith(f"/{name}") and (content := archive.extractfile(member)):
                return content.read()
    raise KeyError(name)


def download_food101(root: str) -> None:
    """Fetches the 5 GB archive through torchvision, which unpacks it as `food-101/`."""
    from torchvision.datasets import Food101

    parent, name = os.path.split(root)
    require(
        name == "food-101", f"To download Food-101, the root must end in food-101, unlike {root}."
    )
    try:
        Food101(parent, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not download Food-101: {error}. Unpack food-101.tar.gz in {parent} yourself."
        ) from error
