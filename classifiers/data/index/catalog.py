"""The list of a dataset's images, as a few flat arrays.

Python objects would take several times the memory, and every forked worker would copy them.
"""

import functools
import hashlib
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from classifiers.checkpoint import Target
from classifiers.data.index.names import class_name
from classifiers.utils.urls import normalised

TRAIN, VAL, TEST = range(3)
LEFT_OUT = -1  # as a corrected label
SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
_SPLIT_NAMES |= {"val": VAL, "valid": VAL, "validation": VAL, "eval": VAL}


def split_named(name: str, dev: bool = True) -> int | None:
    return VAL if dev and name.lower() == "dev" else _SPLIT_NAMES.get(name.lower())


@functools.lru_cache(256)
def split_in_name(name: str, dev: bool = False) -> int | None:
    """The split that a name such as `train_labels.csv` or `testImages` mentions, if just one."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    splits = {split_named(word, dev=False) for word in words} - {None}
    if dev and not splits:
        splits = set(map(split_named, words)) - {None}
    return splits.pop() if len(splits) == 1 else None


def dev_is_a_split(names: Iterable[str]) -> bool:
    """Whether `dev` names a split. It is a common word, so it counts only beside a training split
    and in the absence of `val`.
    """
    names = list(names)
    splits = set(map(split_in_name, names))
    devs = [name for name in names if split_in_name(name, dev=True) == VAL]
    return TRAIN in splits and VAL not in splits and bool(devs)


@dataclass
class Catalog:
    """The names, labels and splits of all images of a root.

    Image `i` is `names[bounds[i]:bounds[i + 1]]`, which is a path relative to `base`.
    """

    layout: str  # a description for the log. No logic may depend on it
    base: str
    classes: list[str]  # of all splits, sorted
    fingerprint: str  # of names, labels and splits; not of `base`, so a moved dataset keeps it
    names: np.ndarray
    bounds: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    draws: np.ndarray  # a 32-bit hash of each name, which decides the hold-out
    warnings: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # why a split is unusable, by its name
    watched: dict[str, list[int]] = field(default_factory=dict)  # each source's `stamp`
    # Only for images in tar files:
    shard_folder: str = ""
    shards: dict[str, int] = field(default_factory=dict)  # the size of each
    places: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))  # shard, offset, size
    checksums: np.ndarray = field(default_factory=lambda: np.empty(0))  # CRC-32; only in packs
    # With several labels an image, `labels` are positions in this list of sets of class numbers.
    label_sets: list[list[int]] | None = None
    # With numbers, several outputs or unknown labels, `labels` are rows of `values`, which has a
    # column for each target and NaN for unknown. `classes` are then the targets' `logit_names`.
    targets: list[Target] = field(default_factory=list)
    values: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    # From a table's group column: a 64-bit hash of each image's group.
    groups: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    chosen: dict[str, Any] = field(default_factory=dict)  # the `ReadOptions` that were guessed
    # The labels after corrections, if there are any. The fingerprint and the splits ignore them.
    corrected: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    # Only for images in a zip archive: that file, and each image's `zip_archive.Entry`.
    archive: str = ""
    entries: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.int64))
    # A 64-bit hash of each file's content. A pack's index has those of the original files, and any
    # other catalog gets them when a split needs them.
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    # Whether the stored images are the original files, or a pack's resized or uncompressed copies.
    image_form: Literal["original", "resized", "raw"] = "original"
    label_files: list[str] = field(default_factory=list)  # the tables found in the root and read
    # Only with the key `label_map`: its entries that matched, and the labels before it was applied.
    label_map: dict[str, str | None] = field(default_factory=dict)
    source_labels: list[str] = field(default_factory=list)
    # Only for a pack from another machine: the digest of the folder that its images came from.
    source_digest: str = ""

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, row: int) -> bytes:
        start, end = self.bounds[row : row + 2].tolist()
        return self.names[start:end].tobytes()

    def file(self, row: int) -> bytes:
        """The path to open for an image that is a file of its own."""
        name = self.name(row)
        return name if name.startswith(b"/") else b"%s/%s" % (os.fsencode(self.base), name)

    def path(self, row: int) -> str:
        return normalised(os.path.join(self.base, os.fsdecode(self.name(row))))

    def sources(self) -> list[str]:
        """The folders, tables and shards that the list came from."""
        return [*self.watched, *(os.path.join(self.shard_folder, name) for name in self.shards)]

    @property
    def is_loose(self) -> bool:
        """Whether each image is a file of its own."""
        return not (self.shards or self.archive)

    def image_files(self) -> Iterator[str]:
        return map(self.path, range(len(self) if self.is_loose else 0))

    @property
    def is_unsplit(self) -> bool:
        """Whether validation images have to be held out from the training images."""
        return not self.splits.any() and "val" not in self.problems

    @property
    def final_labels(self) -> np.ndarray:
        return self.corrected if len(self.corrected) else self.labels

    @property
    def has_only_flags(self) -> bool:
        """Whether it has targets, and all are 0/1 columns. It is then multi-label data."""
        return {target.task for target in self.targets} == {"multi_label"}

    def class_names(self, label: int) -> list[str]:
        """The names of the classes that a value in `labels` stands for. A number has none."""
        if self.targets:
            return [
                target.logit_names[int(value) if target.classes else 0]
                for target, value in zip(self.targets, self.values[label].tolist())
                if (value >= 0 if target.classes else target.task == "multi_label" and value == 1)
            ]
        return [self.classes[n] for n in (self.label_sets[label] if self.label_sets else [label])]


def name_draw(name: str) -> int:
    """The 32-bit hash of an image's name, as in `Catalog.draws`."""
    key = os.fsencode(class_name(name))
    return int.from_bytes(hashlib.blake2b(key, digest_size=4).digest(), "big")


def group_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(class_name(name)), digest_size=8).digest())


def fingerprint_of_rows(keys: Sequence[Any], sizes: list[int], names: np.ndarray) -> str:
    """`keys` are the pairs of split and label in order, and `sizes` their numbers of images."""
    digest = hashlib.sha256(repr((keys, sizes)).encode())
    digest.update(names.data)
    return digest.hexdigest()[:16]


class _Group:
    """The images of one class in one split."""

    def __init__(self) -> None:
        self.names = bytearray()
        self.lengths, self.draws, self.places = array("I"), array("I"), array("q")
        self.groups = array("Q")


class CatalogBuilder:
    """Collects images in any order of classes. Within a class, they keep the order given."""

    def __init__(self, base: str) -> None:
        self.base = base
        self.warnings: list[str] = []
        self.problems: dict[str, str] = {}
        self.watched: dict[str, list[int]] = {}
        self.shards: dict[str, int] = {}
        self.chosen: dict[str, Any] = {}
        self.label_files: list[str] = []
        self.label_map: dict[str, str | None] = {}
        self.source_labels: list[str] = []
        self.multi_label = False  # then a label is a sequence of names, which may be empty
        self.declared_classes: set[str] = set()  # classes even if no image has them
        self.targets: list[Target] = []  # with these, a label is a result of `set_values`
        self._values = np.empty((0, 0))
        self._groups: dict[tuple[int, Any], _Group] = defaultdict(_Group)

    def __len__(self) -> int:
        return sum(len(group.lengths) for group in self._groups.values())

    def classes(self, split: int) -> list[str]:
        labels = [label for its_split, label in self._groups if its_split == split]
        return sorted(set().union(*labels) if self.multi_label else labels)

    def set_values(self, values: np.ndarray) -> np.ndarray:
        """Takes the values of `targets`, a row for each image, and returns their labels."""
        sortable = np.nan_to_num(values, nan=np.inf) + 0.0  # NaN equals nothing, and -0.0 is 0.0
        distinct, labels = np.unique(sortable, axis=0, return_inverse=True)
        self._values = np.where(np.isinf(distinct), np.nan, distinct).astype("<f8")
        return labels.ravel()

    def add(
        self,
        names: Sequence[str],
        label: str | Sequence[str] | int,
        split: int = TRAIN,
        place: Sequence[int] = (),
        groups: Sequence[str] = (),
    ) -> None:
        if not names:
            return
        if not isinstance(label, int):
            own = {class_name(name) for name in ([label] if isinstance(label, str) else label)}
            label = tuple(sorted(own)) if self.multi_label else own.pop()
        group = self._groups[split, label]
        group.groups.extend(map(group_hash, groups))
        group.places.extend(place)
        for name in names:
            encoded = os.fsencode(name)
            group.names += encoded
            group.lengths.append(len(encoded))
            key = encoded if name.isascii() else os.fsencode(class_name(name))
            group.draws.append(int.from_bytes(hashlib.blake2b(key, digest_size=4).digest(), "big"))

    def build(self, layout: str) -> Catalog:
        keys = sorted(self._groups)
        groups = [self._groups[key] for key in keys]
        classes = distinct = sorted({label for _, label in keys})
        number = {label: index for index, label in enumerate(distinct)}
        label_sets, described = None, list[Any](keys)
        if self.targets:
            classes = [name for target in self.targets for name in target.logit_names]
            described = [*keys, (len(SPLITS), [classes, hashlib.sha256(self._values).hexdigest()])]
        elif self.multi_label:
            classes = sorted(self.declared_classes.union(*distinct))
            position = {name: index for index, name in enumerate(classes)}
            label_sets = [[position[name] for name in names] for names in distinct]
        sizes = [len(group.lengths) for group in groups]
        lengths = (length for group in groups for length in group.lengths)
        names = np.frombuffer(b"".join(group.names for group in groups), np.uint8)
        return Catalog(
            layout,
            self.base,
            classes,
            fingerprint_of_rows(described, sizes, names),
            names,
            np.fromiter(accumulate(lengths, initial=0), np.int64),
            np.repeat(np.array([number[label] for _, label in keys], np.int32), sizes),
            np.repeat(np.array([split for split, _ in keys], np.uint8), sizes),
            np.frombuffer(b"".join(group.draws for group in groups), np.uint32),
            self.warnings,
            self.problems,
            self.watched,
            self.base,
            self.shards,
            np.frombuffer(b"".join(group.places for group in groups), np.int64).reshape(-1, 3),
            label_sets=label_sets,
            targets=self.targets,
            values=self._values,
            groups=np.frombuffer(b"".join(group.groups for group in groups), np.uint64),
            chosen=self.chosen,
            label_files=self.label_files,
            label_map=self.label_map,
            source_labels=self.source_labels,
        )
