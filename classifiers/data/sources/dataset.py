"""`ImageDataset`: one split of whatever lies at a root."""

import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.checkpoint.card import MULTI_LABEL
from classifiers.data.images import Picture, read_file
from classifiers.data.images.deep import GivenRange, as_range
from classifiers.data.labels import class_name, map_classes
from classifiers.data.sources.archive import ArchiveReader
from classifiers.data.sources.catalog import LEFT_OUT, TRAIN
from classifiers.data.sources.corrections import Corrections, apply_corrections, read_corrections
from classifiers.data.sources.memory_cache import MemoryCache
from classifiers.data.sources.mount import MountReader
from classifiers.data.sources.opening import mount_of, name_root, open_catalog
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.partition import DEFAULT_HOLDOUT, Partition
from classifiers.data.sources.shards import ShardReader
from classifiers.data.sources.source import ImageSource, Places, place_table
from classifiers.data.sources.store import is_url
from classifiers.data.transforms import Transform
from classifiers.errors import require, some_of

logger = logging.getLogger(__name__)
READING_KEYS = tuple(field.name for field in dataclasses.fields(ReadOptions))
_SIZES_IN_FINGERPRINT = 4096


def read_options(**keys: Any) -> ReadOptions:
    """From `READING_KEYS` as a config has them."""
    if not isinstance(keys.get("label_column"), str | int | None):
        keys["label_column"] = tuple(keys["label_column"])
    return ReadOptions(**{key: value for key, value in keys.items() if value is not None})


@functools.lru_cache(64)
def _warn_once(message: str) -> None:
    logger.warning(message)


class ImageDataset(ImageSource):
    """The images of one split of `root`, whose layout is recognised by itself.

    Args:
        root: a path, or a URL such as `s3://bucket/pack`, which is fetched into the cache.
        split: `train`, `val`, `test` or `all`. `val` and `test` stand in for each other where only
            one exists, and mean the hold-out where neither does. None is `val`.
        transform: one of ours for the fast path, or any callable that takes a Pillow image.
        classes: the names to number the labels by. By default, those of the training images.
        holdout: the share of an unsplit root that is kept for validation. By default, 0.2.
        download: fetch Food-101 into `root` if it is not there.
        cache_mb: keep decoded images in memory, up to this many megabytes in each process.
        group_pattern: a regular expression that finds an image's group in its path.
        folds, fold: `val` is part `fold` (by default 0) of the training images; `train`, the rest.
        corrections: a CSV of `path,label`. An empty label leaves the image out.
        intensity_range: as our transforms take it, for any other transform or none.

    The other keys say how the root is read. docs/labels.md describes them.

    Attributes:
        rows: each image's row in `catalog`.
        stated: the keys that were given, of those that read the root and make groups and folds.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str | None = "train",
        transform: Transform | Callable | None = None,
        classes: Sequence[str] | None = None,
        holdout: float | None = None,
        download: bool = False,
        cache_mb: float = 0,
        *,
        layout: str | None = "auto",
        label_pattern: str | None = None,
        path_column: str | int | None = None,
        label_column: str | int | Sequence[str | int] | None = None,
        split_column: str | int | None = None,
        group_column: str | int | None = None,
        multi_label: bool | None = None,
        label_separator: str | None = None,
        encoding: str | None = None,
        group_pattern: str | None = None,
        folds: int | None = None,
        fold: int | None = None,
        corrections: str | os.PathLike[str] | Corrections | None = None,
        intensity_range: GivenRange = None,
    ) -> None:
        self.intensity_range = as_range(intensity_range)
        self.root, self.transform = name_root(root), transform
        self.holdout = DEFAULT_HOLDOUT if holdout is None else holdout
        self.partition = Partition(self.holdout, folds, 0 if folds and fold is None else fold)
        self.options = read_options(
            layout=layout,
            label_pattern=label_pattern,
            path_column=path_column,
            label_column=label_column,
            split_column=split_column,
            group_column=group_column,
            multi_label=multi_label,
            label_separator=label_separator,
            encoding=encoding,
        )
        keys = {k: v for k, v in vars(self.options).items() if v != getattr(ReadOptions, k)}
        keys |= {"group_pattern": group_pattern, "folds": folds, "fold": self.partition.fold}
        self.stated = {key: value for key, value in keys.items() if value is not None}

        self.corrections = read_corrections(corrections or Corrections([]))
        catalog = open_catalog(root, download, self.options, group_pattern)
        if (file := self.corrections.file) in catalog.watched:
            require(
                f" {os.path.relpath(str(file), catalog.base)} " not in f"{catalog.layout} ",
                f"{file} holds the corrections, but passes for the dataset's table of labels. "
                "Call it corrections.csv, or move it out of the dataset.",
            )
        for warning in catalog.warnings:
            _warn_once(warning)
        self.catalog = catalog = apply_corrections(catalog, self.corrections)
        self.split, mask = self.partition.select(catalog, split or "val")
        if len(catalog.corrected):
            mask &= catalog.corrected != LEFT_OUT
            require(mask.any(), f"The corrections leave no images in {self.root} ({self.split}).")
        self.rows = np.flatnonzero(mask).astype(np.int32)
        self._number_labels(classes)
        self._base = os.fsencode(os.path.join(catalog.base, ""))
        self._reader: ShardReader | ArchiveReader | MountReader | None = None
        if catalog.shards:
            self._reader = ShardReader(catalog)
        elif catalog.archive:
            self._reader = ArchiveReader(catalog.archive, catalog.entries)
        elif mount := mount_of(self.root):
            self._reader = MountReader(mount, catalog)
        self.cache = MemoryCache(int(cache_mb * 1e6)) if cache_mb > 0 else None

    def _number_labels(self, classes: Sequence[str] | None) -> None:
        catalog, labels = self.catalog, self.catalog.final_labels[self.rows]
        sets, used = catalog.label_sets, _distinct(labels)
        if classes is None and sets is None:
            trained = catalog.final_labels[catalog.splits == TRAIN]
            trained = trained[trained != LEFT_OUT] if len(catalog.corrected) else trained
            own = used if self.split == "all" or not len(trained) else _distinct(trained)
            classes = [catalog.classes[label] for label in own]
        names = catalog.classes if classes is None else classes
        self.classes = [class_name(str(name)) for name in names]
        if sets is None:
            self.labels = map_classes(catalog.classes, self.classes, used)[labels]
            return
        present = sorted({label for number in used for label in sets[number]})
        if classes is None and self.split == "train" and len(present) < len(names):
            absent = sorted(set(names) - {names[label] for label in present})
            _warn_once(f"No training image of {self.root} has the labels {some_of(absent)}.")
        positions = map_classes(catalog.classes, self.classes, present)
        table = np.zeros((len(sets), len(self.classes)), np.uint8)
        for number in used:
            table[number, positions[sets[number]]] = 1
        self.task, self.labels = MULTI_LABEL, table[labels]

    def __str__(self) -> str:
        catalog, partition = self.catalog, self.partition
        part = "all of it" if self.split == "all" else f"split {self.split}"
        if partition.divides(catalog) and self.split in ("train", "val"):
            part = f"{'all but ' if self.split == 'train' else ''}{partition.describe(catalog)}"
            part = part if self.holdout or partition.folds else "all of it"
        if len(catalog.corrected):
            left_out = np.count_nonzero(catalog.corrected == LEFT_OUT)
            relabelled = np.count_nonzero(catalog.corrected != catalog.labels) - left_out
            part += f"; corrections relabel {relabelled:,} and leave out {left_out:,}"
        if self.task == MULTI_LABEL:
            counts = f"{len(self):,} images with any of {len(self.classes):,} labels"
        else:
            counts = f"{len(self):,} images in {len(_distinct(self.labels)):,} classes"
        return f"{counts} from {self.root} ({catalog.layout}; {part})"

    def sources(self) -> list[str]:
        """The folders, tables, shards and corrections that it reads."""
        return [*self.catalog.sources(), *filter(None, [self.corrections.file])]

    def path(self, index: int) -> str:
        return self.catalog.path(self.rows[index])

    def surrounds(self, path: str | os.PathLike[str]) -> bool:
        """Whether `path` is inside the root or, for a table, inside a folder of its images."""
        if is_url(self.root):
            return False
        folders = {self.root}
        if os.path.isfile(self.root):
            above = Path(self.root).parents
            folders = {
                f
                for f in set(map(os.path.dirname, self.catalog.image_files()))
                if Path(f) not in above
            }
        place = Path(os.path.realpath(path))
        return any(place.is_relative_to(os.path.realpath(folder)) for folder in folders)

    def read(self, index: int) -> bytes:
        if self._reader:
            return self._reader.read(self.rows.item(index))
        return read_file(self._file(index))

    def open(self, index: int) -> Picture:
        return self.cache.get(index, super().open) if self.cache else super().open(index)

    def locate(self, indices: Sequence[int]) -> Places | None:
        if self.cache or any(
            getattr(getattr(self, name), "__func__", None) is not own for name, own in _READERS
        ):
            return None
        rows, bounds = self.rows.take(indices), self.catalog.bounds
        if self._reader:
            return self._reader.locate(rows)
        return Places(place_table(bounds[rows], bounds[rows + 1]), self.catalog.names, self._base)

    def _file(self, index: int) -> bytes:
        name = self.catalog.name(self.rows.item(index))
        return name if name.startswith(b"/") else self._base + name

    def stored_size(self, index: int) -> int:
        if self._reader:
            return self._reader.size(self.rows.item(index))
        try:
            return os.path.getsize(self._file(index))
        except OSError:
            return 0

    def fingerprint(self) -> str:
        """Changes with any name or label, and with the sizes of an even sample of the files."""
        digest = hashlib.sha256(repr(self.classes).encode())
        digest.update(self.labels.data)
        digest.update(self.catalog.draws[self.rows].data)
        sample = range(0, len(self), -(-len(self) // _SIZES_IN_FINGERPRINT))
        digest.update(repr([self.stored_size(index) for index in sample]).encode())
        return digest.hexdigest()[:16]


# A subclass that has its own decides what the pixels are, so the native pass must not go round it.
_READERS = (("read", ImageDataset.read), ("open", ImageDataset.open))


def _distinct(labels: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bincount(labels)).tolist()
