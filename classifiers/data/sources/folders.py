"""Images whose paths hold their labels, with or without split folders above them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable

from classifiers.data.labels import class_name
from classifiers.data.sources.catalog import SPLITS, TEST, TRAIN, CatalogBuilder
from classifiers.data.sources.options import ReadOptions, format_keys
from classifiers.data.sources.published import add_flat_split
from classifiers.data.sources.walk import Entries, find_images, list_folder
from classifiers.errors import require, some_of

_NAME_AND_NUMBER = r"([^/]+?)[-_. ]*\d+\.\w+$"

AddFolders = Callable[[CatalogBuilder, str, Entries, int], None]


def read_folders(
    builder: CatalogBuilder, splits: dict[int, str], add: AddFolders, options: ReadOptions
) -> dict[int, str]:
    """Returns where the labels came from, for each split that is a flat folder."""
    if not splits:
        add(builder, "", entries := list_folder(builder.base), TRAIN)
        require(len(builder) or not entries.images, _no_labels(builder.base, entries.images))
    sources = {}
    for split, folder in sorted(splits.items()):
        builder.watch(path := os.path.join(builder.base, folder))
        entries, before = list_folder(path), len(builder)
        if has_class_folders(builder, folder):
            add(builder, folder, entries, split)
        elif entries.folders:  # `val/images/`
            folder = f"{folder}/{entries.folders[0]}"
            builder.watch(path := os.path.join(builder.base, folder))
            if (entries := list_folder(path)).folders:
                add(builder, folder, entries, split)
        if len(builder) > before:
            continue
        images = entries.images
        if images and (source := add_flat_split(builder, folder, images, split, options)):
            sources[split] = source
            continue
        imagenet = (
            "For ImageNet, put ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv beside it."
        )
        problem = f"{_no_labels(path, images)} {imagenet}" if images else None
        _give_up(builder, splits, split, path, problem or f"There are no images in {path}.")
    if len(classes := builder.classes(TRAIN)) == 1 and options.layout == "auto":
        builder.warnings.append(
            f"{builder.base} has the one class {classes[0]!r}. If the labels are in the files' "
            f"names, set {format_keys({'label_pattern': _NAME_AND_NUMBER})} or the like."
        )
    return sources


def has_class_folders(builder: CatalogBuilder, folder: str) -> bool:
    builder.watch(path := os.path.join(builder.base, folder))
    entries = list_folder(path)
    return bool(entries.folders) and entries.folders not in (["images"], [os.path.basename(folder)])


def _no_labels(folder: str, images: list[str]) -> str:
    match = re.search(_NAME_AND_NUMBER, example := next(iter(images), ""))
    label, example = (
        (match[1], example) if match and not match[1].isdigit() else ("cat", "cat_1.jpg")
    )
    return (
        f"{folder} is a flat folder of images with no labels. Put the images in one folder for "
        "each class, or add a table beside them, such as labels.csv with the columns path,label. "
        f"If the labels are in the names, {format_keys({'label_pattern': _NAME_AND_NUMBER})} "
        f"takes {label!r} from {example}."
    )


def _give_up(
    builder: CatalogBuilder, splits: dict[int, str], split: int, path: str, problem: str
) -> None:
    builder.problems[SPLITS[split]] = problem
    if split == TEST and len(splits) > 1:
        builder.warnings.append(f"{path} has no labelled images, and is not used.")


def add_class_folders(
    builder: CatalogBuilder, folder: str, entries: Entries, split: int, notice: bool = True
) -> None:
    """Adds each subfolder of `folder`, with all that is nested in it, as a class."""
    path = os.path.join(builder.base, folder).rstrip("/")
    empty, nested = [], {}
    for name in entries.folders:
        own = f"{folder}/{name}" if folder else name
        images = find_images(builder.base, own, builder.watch)
        builder.add(images, name, split)
        if not images:
            empty.append(name)
        elif all("/" in image[len(own) + 1 :] for image in images):
            nested[name] = {image.rsplit("/", 2)[1] for image in images}
    if empty:
        builder.warnings.append(f"Empty class folders in {path} are left out: {some_of(empty)}.")
    _warn_of_loose_images(builder, path, entries)
    is_first = split == TRAIN or not builder.classes(TRAIN)
    if notice and is_first and len(leaves := sorted(set().union(*nested.values()))) > 1:
        lower = ""
        if len(nested) == 1 and not folder:
            key = format_keys({"root": os.path.join(path, *nested)})
            lower = f" If that folder alone is the dataset, set {key}."
        builder.warnings.append(
            f"In {path}, classes hold only folders: {some_of(nested)}.{lower} If the innermost "
            f"folders ({some_of(leaves, 3)}) are the classes, set layout=leaf_folders; if all is "
            "well, layout=class_folders."
        )


def add_leaf_folders(builder: CatalogBuilder, folder: str, entries: Entries, split: int) -> None:
    """Adds each folder below `folder` that holds images as a class."""
    classes = defaultdict(list)
    for name in entries.folders:
        for image in find_images(builder.base, os.path.join(folder, name), builder.watch):
            classes[image.rsplit("/", 2)[-2]].append(image)
    shared = []
    for name, images in classes.items():
        builder.add(images, name, split)
        if os.path.dirname(images[0]) != os.path.dirname(images[-1]):
            shared.append(name)
    path = os.path.join(builder.base, folder).rstrip("/")
    _warn_of_loose_images(builder, path, entries)
    if shared:
        key = format_keys({"label_pattern": "([^/]+/[^/]+)/[^/]+$"})
        builder.warnings.append(
            f"In {path}, folders of the same name are one class: {some_of(shared)}. To keep them "
            f"apart, set {key} instead of the layout."
        )


def _warn_of_loose_images(builder: CatalogBuilder, path: str, entries: Entries) -> None:
    if entries.images:
        builder.warnings.append(
            f"Images that lie in {path} itself have no class and are left out: "
            f"{some_of(entries.images, 3)}."
        )


def read_by_pattern(
    builder: CatalogBuilder, splits: dict[int, str], root: str, pattern: str, separator: str | None
) -> None:
    """The label is the first group of `pattern`, searched in each path below `root`."""
    above = os.path.relpath(builder.base, root)
    above, search = "" if above == "." else f"{above}/", re.compile(class_name(pattern)).search
    key = format_keys({"label_pattern": pattern})
    for split, folder in sorted(splits.items()) or [(TRAIN, "")]:
        classes, missed = defaultdict(list), []
        for name in find_images(builder.base, folder, builder.watch):
            match = search(class_name(above + name))
            text = (match[1] or "") if match else ""
            labels = {part.strip() for part in (text.split(separator) if separator else [text])}
            if match and (text.strip() or builder.multi_label):
                classes[tuple(sorted(labels - {""}))].append(name)
            else:
                missed.append(above + name)
        for own, names in classes.items():
            builder.add(names, own, split)
        path = os.path.join(builder.base, folder).rstrip("/")
        if not classes:
            problem = (
                f"{key} finds no label in any path below {root}, such as {some_of(missed, 3)}."
            )
            _give_up(builder, splits, split, path, problem if missed else f"{path} has no images.")
        elif missed:
            builder.warnings.append(
                f"Images in whose paths {key} finds no label are left out: {some_of(missed, 3)}."
            )
