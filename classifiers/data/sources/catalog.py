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
from typing import Any

import numpy as np

from classifiers.data.labels import class_name
from classifiers.data.sources.storage import archive_file, stamp
from classifiers.data.sources.store import normalised

TRAIN, VAL, TEST = range(3)
LEFT_OUT = -1  # as a corrected label
SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
_SPLIT_NAMES |= {"val": VAL, "valid": VAL, "validation": VAL, "eval": VAL}


def split_named(name: str, dev: bool = True) -> int | None:
    return VAL if dev and name.lower() == "dev" else _SPLIT_NAMES.get(name.lower())


@functools.lru_cache(256)
def split_in_name(name: str, dev: bool = False) -> int | None:
    """The split that a name such as `train_labels.csv` or `testImages` speaks of."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    splits = {split_named(word, dev=False) for word in words} - {None}
    if dev and not splits:
        splits = set(map(split_named, words)) - {None}
    return splits.pop() if len(splits) == 1 else None


def dev_is_a_split(names: Iterable[str]) -> bool:
    """`dev` is a common word. Among files or folders it is a split only in the place of `val`."""
    names = list(names)
    splits = set(map(split_in_name, names))
    devs = [name for name in names if split_in_name(name, dev=True) == VAL]
    return TRAIN in splits and VAL not in splits and bool(devs)


@dataclass
class Catalog:
    """Image `i` is `names[bounds[i]:bounds[i + 1]]`, a path from `base`."""

    layout: str  # what was recognised, for the log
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
    watched: dict[str, list[int]] = field(default_factory=dict)  # the `stamp` of all it came from
    # Only for images in tar files:
    shard_folder: str = ""
    shards: dict[str, int] = field(default_factory=dict)  # the size of each
    places: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))  # shard, offset, size
    checksums: np.ndarray = field(default_factory=lambda: np.empty(0))  # CRC-32; only in packs
    # With several labels an image, `labels` are positions in this list of sets of class numbers.
    label_sets: list[list[int]] | None = None
    # From a table's group column: a 64-bit hash of each image's group.
    groups: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    chosen: dict[str, Any] = field(default_factory=dict)  # the `ReadOptions` that were guessed
    # The labels after corrections, if there are any. The fingerprint and the splits ignore them.
    corrected: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    # Only for images in a zip archive: that file, and each image's `archive.Entry`.
    archive: str = ""
    entries: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, row: int) -> bytes:
        start, end = self.bounds[row : row + 2].tolist()
        return self.names[start:end].tobytes()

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

    def class_names(self, label: int) -> list[str]:
        """What one of `labels` stands for."""
        return [self.classes[n] for n in (self.label_sets[label] if self.label_sets else [label])]


def name_draw(name: str) -> int:
    """One of `Catalog.draws`."""
    key = os.fsencode(class_name(name))
    return int.from_bytes(hashlib.blake2b(key, digest_size=4).digest(), "big")


def group_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(class_name(name)), digest_size=8).digest())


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
        self.multi_label = False  # then a label is a sequence of names, which may be empty
        self.declared_classes: set[str] = set()  # classes even if no image has them
        self._groups: dict[tuple[int, Any], _Group] = defaultdict(_Group)

    def __len__(self) -> int:
        return sum(len(group.lengths) for group in self._groups.values())

    def classes(self, split: int) -> list[str]:
        labels = [label for own, label in self._groups if own == split]
        return sorted(set().union(*labels) if self.multi_label else labels)

    def watch(self, path: str) -> None:
        """Call it before reading `path`, so that a change made meanwhile is noticed."""
        path = archive_file(path) or path
        self.watched.setdefault(path, stamp(path))

    def add(
        self,
        names: Sequence[str],
        label: str | Sequence[str],
        split: int = TRAIN,
        place: Sequence[int] = (),
        groups: Sequence[str] = (),
    ) -> None:
        if not names:
            return
        own = {class_name(name) for name in ([label] if isinstance(label, str) else label)}
        group = self._groups[split, tuple(sorted(own)) if self.multi_label else own.pop()]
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
        label_sets = None
        if self.multi_label:
            classes = sorted(self.declared_classes.union(*distinct))
            position = {name: index for index, name in enumerate(classes)}
            label_sets = [[position[name] for name in names] for names in distinct]
        sizes = [len(group.lengths) for group in groups]
        lengths = (length for group in groups for length in group.lengths)
        names = np.frombuffer(b"".join(group.names for group in groups), np.uint8)
        digest = hashlib.sha256(repr((keys, sizes)).encode())
        digest.update(names.data)
        return Catalog(
            layout,
            self.base,
            classes,
            digest.hexdigest()[:16],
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
            groups=np.frombuffer(b"".join(group.groups for group in groups), np.uint64),
            chosen=self.chosen,
        )
