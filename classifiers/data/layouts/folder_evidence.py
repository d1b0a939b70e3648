"""Looks for signs that the folders which a reading takes as classes are something else."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice, permutations

from classifiers.data.index.catalog import TEST, TRAIN, VAL, split_in_name, split_named
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.names import class_name
from classifiers.data.layouts.evidence import (
    AlikeFolders,
    InnerFolders,
    Keys,
    Masks,
    NotClasses,
    UnlabelledFolders,
)
from classifiers.data.layouts.image_index import stem_of
from classifiers.data.layouts.storage_folders import only_store_images

Classes = Mapping[str, list[str]]  # the images below each folder, by its name

_NAME_AND_NUMBER = r"([^/]+?)[-_. ]*\d+\.\w+$"
_AFTER_NUMBER = r"\d[_-]([^/\d]+)/[^/]+$"
_TWO_FOLDERS = "([^/]+/[^/]+)/[^/]+$"
# Beside splits, such a folder holds no labelled images.
NO_LABELS_EXPECTED = re.compile(r"unlabell?ed|unsorted|pred|infer|sample|example|mask|test", re.I)
_UNLABELLED = re.compile(r"_?(un-?labell?ed|unsorted|(to|not|no)[-_ ]?label(l?ed|s)?)", re.I)
_BY_PRODUCTS = re.compile(r"assets|docs?|figures|plots|runs|results|outputs?|logs", re.I)
_CONTAINER = re.compile(r"(all[-_ ]?)?(photos?|pictures?|pics|frames|files|data(set)?|raw)", re.I)
_MASKS = re.compile(r"mask|trimap|segment|annot|label|ground.?truth|^gt$", re.I)
_MASK_FILE = r"([-_ ](mask|segmentation)(_\d+)?\.|masks/)"
_SPLIT_WORD = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?", re.I)
_CAMERA = re.compile(r"(img|imag|image|dsc[nf]?|pxl|photo|pic|frame|screenshot)(?![a-z])", re.I)
_FEW_FOLDERS = 8
_MAX_PAIRS = 200  # of an outer and an inner folder, if they are to be classes together
_SAMPLE = 5000  # images
_MASK_SAMPLE = 200  # images of a class


def not_classes(path: str, classes: Classes) -> Iterator[NotClasses]:
    """Finds folders that are parts, splits, or the photos and the masks of the same things."""
    names = list(classes)
    if len(names) == 1:
        is_storage = bool(_CONTAINER.fullmatch(names[0]) or _names_hold_labels(classes[names[0]]))
    else:
        is_storage = _are_splits(names) or _has_masks(classes)
    if is_storage or only_store_images(names):
        yield NotClasses(path, tuple(names))


def _are_splits(names: list[str]) -> bool:
    """`train` and `test` may be classes beside `car`, but not beside `val` or `extra`."""
    splits = set(map(split_in_name, names)) - {None}
    others = [name for name in names if split_in_name(name) is None and name.lower() != "extra"]
    has_val = any(split_named(name, dev=False) == VAL for name in names)
    stems = [_SPLIT_WORD.sub("", name) for name in names if split_in_name(name) is not None]
    are_alike = len(set(stems)) == 1 and any(stems)  # such as `crops_train` and `crops_test`
    are_all = has_val or are_alike or all(map(NO_LABELS_EXPECTED.search, others))
    return TRAIN in splits and len(splits) > 1 and are_all


def _has_masks(classes: Classes) -> bool:
    """Whether one folder repeats another's file names, as masks or in another format."""
    if len(classes) > _FEW_FOLDERS:
        return False
    files = {
        name: dict(os.path.splitext(os.path.basename(image)) for image in images[:_SAMPLE])
        for name, images in classes.items()
    }
    for (_, photos), (name, masks) in permutations(files.items(), 2):
        shared = photos.keys() & masks.keys()
        if 5 * len(shared) < 4 * len(masks):
            continue
        # Any two classes may count their images in the same way, as in `img_0`, `img_1`.
        are_counted = len({re.sub(r"\d+", "", stem) for stem in shared}) == 1
        if _MASKS.search(name) and not any(_MASKS.search(n) for n in files if n != name):
            return True
        if not are_counted and all(photos[stem] != masks[stem] for stem in shared):
            return True
    return False


def inner_folders(base: str, folder: str, classes: Classes) -> Iterator[InnerFolders]:
    """Finds the class folders in `base/folder` whose images nearly all lie further down."""
    depth = folder.count("/") + 2 if folder else 1
    nested = {}
    for name, images in classes.items():
        sample = images[:: len(images) // 50 + 1]
        if 10 * sum(image.count("/") > depth for image in sample) >= 9 * len(sample):
            nested[name] = {image.rsplit("/", 2)[-2] for image in images}
    leaves = set().union(*nested.values())
    if len(leaves) < 2 or all(inner == {name} for name, inner in nested.items()):
        return
    path = os.path.join(base, folder).rstrip("/")
    choices: list[Keys] = [{"layout": "class_folders"}, {"layout": "leaf_folders"}]
    pairs = {tuple(image.split("/")[-3:-1]) for images in classes.values() for image in images}
    are_kinds = not (only_store_images(leaves) or _are_splits(list(leaves)))
    if are_kinds and len(leaves) < len(pairs) <= _MAX_PAIRS:  # such as `apple/fresh`, `pear/fresh`
        choices.append({"label_pattern": _TWO_FOLDERS})
    endings = [match[1] for leaf in leaves if (match := re.search(_AFTER_NUMBER, f"{leaf}/x"))]
    if 1 < len(set(endings)) < len(endings) == len(leaves):  # `study1_normal`, `study2_normal`
        choices.append({"label_pattern": _AFTER_NUMBER})
    if not folder and len(roots := [n for n, inner in nested.items() if len(inner) > 1]) <= 2:
        choices += [{"root": os.path.join(path, name)} for name in roots]
    yield InnerFolders(path, tuple(nested), choices=tuple(choices))


def masks_in_classes(depth: int, classes: Classes) -> Iterator[Masks]:
    """Finds masks beside their photos. `depth` folders lie between the root and the classes."""
    first = list(islice(classes.values(), _FEW_FOLDERS))
    images = [name for names in first for name in names[:: len(names) // _MASK_SAMPLE | 1]]
    is_mask = re.compile(_MASK_FILE, re.I).search
    above = len(os.path.commonpath(images)) + 1
    masks = [name for name in images if is_mask(name[above:].partition("/")[2])]
    if not masks:
        return
    photos = {
        stem_of(name) for name in chain(*first) if not is_mask(name[above:].partition("/")[2])
    }
    stems = (re.sub(_MASK_FILE, ".", os.path.basename(name), flags=re.I) for name in masks)
    if 10 * sum(stem_of(stem) in photos for stem in stems) > len(images):
        pattern = f"(?i)^{'[^/]+/' * depth}([^/]+)/(?!.*{_MASK_FILE})"
        yield Masks(masks[0], choices=({"label_pattern": pattern},))


def unlabelled_folders(
    names: Classes, split: int, trained: Collection[str], label_map: LabelMap
) -> Iterator[UnlabelledFolders]:
    """Finds folders such as `unsorted`, a README's `assets`, or a lone `test/unknown`."""
    if split == TEST and len(names) == 1 < len(trained):
        folders = [name for name in names if class_name(name) not in trained]
    else:
        folders = [name for name in names if _UNLABELLED.fullmatch(name) and len(names) > 1]
        few = max(map(len, names.values()), default=0) / 5
        folders += [n for n in names if _BY_PRODUCTS.fullmatch(n) and len(names[n]) < few]
    if folders := [name for name in folders if label_map.key_of(name) is None]:
        yield UnlabelledFolders(tuple(folders), choices=(label_map.choice(dict.fromkeys(folders)),))


def alike_folders(classes: Classes, label_map: LabelMap) -> Iterator[AlikeFolders]:
    """Finds folders such as `cat` and `Cat`. Single letters, such as `a` and `A`, are distinct."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for name in sorted(classes, key=lambda name: -len(classes[name])):
        if len(name := class_name(name)) > 1 and label_map.key_of(name) is None:
            key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
            spellings[key] += [name] if name not in spellings[key] else []
    if clashes := [alike for alike in spellings.values() if len(alike) > 1]:
        merged = {name: usual for usual, *others in clashes for name in others}
        yield AlikeFolders(tuple(clashes[0]), choices=(label_map.choice(merged),))


def name_patterns(images: list[str]) -> list[str]:
    """Values of `label_pattern` that find classes in the file names, of all folders or of some."""
    by_folder = defaultdict(list)
    for image in images:
        by_folder[os.path.dirname(image)].append(image)
    labelled = [
        folder
        for folder, names in by_folder.items()
        if _names_hold_labels(names) and not _MASKS.search(os.path.basename(folder))
    ]
    if 0 < len(labelled) < len(by_folder) <= _FEW_FOLDERS and all(labelled):
        folders = "|".join(map(re.escape, labelled))
        folders = f"(?:{folders})" if len(labelled) > 1 else folders
        return [f"(?:^|/){folders}/{_NAME_AND_NUMBER}"]
    return [_NAME_AND_NUMBER] if _names_hold_labels(images) else []


def _names_hold_labels(images: list[str]) -> bool:
    """Whether `_NAME_AND_NUMBER` sorts most of the images into a few classes."""
    names = [os.path.basename(image)[-255:] for image in images[:: len(images) // _SAMPLE + 1]]
    matches = (re.search(_NAME_AND_NUMBER, name) for name in names)
    labels = [match[1] for match in matches if match and _may_be_class(match[1], match[0])]
    return 2 * len(labels) > len(names) and 1 < len(set(labels)) <= 2 * len(labels) / 3


def _may_be_class(label: str, name: str) -> bool:
    if label.isdecimal():  # as in `3_17.jpg`, but not a piece of a number, nor a date
        return len(label) <= 3 and not name[len(label)].isdecimal()
    return not _CAMERA.match(label) and any(map(str.isalpha, label))
