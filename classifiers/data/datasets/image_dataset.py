"""`ImageDataset`, which reads one split of a dataset in any of the supported layouts."""

import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.checkpoint import Target
from classifiers.checkpoint.card import MULTI_LABEL, MULTI_OUTPUT, REGRESSION
from classifiers.data.datasets import target_labels
from classifiers.data.datasets.corrections import Corrections, apply_corrections, read_corrections
from classifiers.data.datasets.digest_cache import catalog_digests
from classifiers.data.datasets.identical_files import copies_of_scored
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.labels import map_classes, rarest_labels
from classifiers.data.datasets.memory_cache import MemoryCache
from classifiers.data.datasets.opening import DatasetOpener, name_root
from classifiers.data.datasets.partition import DEFAULT_HOLDOUT, Partition
from classifiers.data.datasets.sampling import sample_split
from classifiers.data.images import Picture
from classifiers.data.index.catalog import LEFT_OUT, TRAIN
from classifiers.data.index.describe_targets import describe_targets
from classifiers.data.index.names import class_name
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.index.relabel import require_keys_match
from classifiers.data.storage.places import Places
from classifiers.data.transforms.geometry import Transform
from classifiers.runtime.images.deep import GivenRange, as_range
from classifiers.utils.errors import require, some_of
from classifiers.utils.urls import is_url

logger = logging.getLogger(__name__)
READING_KEYS = tuple(field.name for field in dataclasses.fields(ReadOptions))
_SIZES_IN_FINGERPRINT = 4096


def read_options(**keys: Any) -> ReadOptions:
    """From `READING_KEYS` as a config has them."""
    return ReadOptions(**{key: value for key, value in keys.items() if value is not None})


@functools.lru_cache(64)
def _warn_once(message: str) -> None:
    logger.warning(message)


class ImageDataset(ImageSource):
    """The images of one split of a dataset. The layout of `root` is detected automatically.

    Args:
        root: a path, or a URL such as `s3://bucket/pack`, which is fetched into the cache.
        split: `train`, `val`, `test` or `all`. `val` and `test` stand in for each other where only
            one exists, and mean the hold-out where neither does. None is `val`.
        transform: a `TrainTransform` or `EvalTransform`, which use the fast loader, or any callable
            that takes a Pillow image.
        classes: the class names, in label order. By default, those of the training images.
        targets: the columns that a model of numbers or of several outputs predicts. They take the
            place of `classes`. By default, they are described by the training images.
        holdout: the share of an unsplit root that is kept for validation. By default, 0.2.
        download: fetch Food-101 into `root` if it is not there.
        cache_mb: keep decoded images in memory, up to this many megabytes in each process.
        group_pattern: a regular expression that finds an image's group in its path.
        folds, fold: divide the training images into `folds` parts. `val` is then the part numbered
            `fold` (by default 0), and `train` is the rest.
        keep_copies: divide the images without regard to identical files. By default those stay on
            one side of a hold-out or fold, and copies of `val` and `test` images leave `train`.
        max_images: use only a random sample of this many of the split's images. A sample of the
            training images keeps some of each class.
        corrections: a CSV of `path,label`. An empty label leaves the image out.
        intensity_range: the values of black and white in images of more than 8 bits. It is needed
            only without a built-in transform, since those have the same argument.
        opener: datasets that share one scan and fetch their root only once. Commands set it.

    The remaining arguments say how the root is read, and are detected if they are left out.
    docs/labels.md describes them.

    Raises:
        UserError: if the root cannot be read, is ambiguous, or has no images in the split.

    Attributes:
        rows: each image's row in `catalog`.
        unused: the rows and labels that `max_images` left out, and that have no group or copy
            among the images in use.
        num_dropped_copies: how many training images were left out as copies of `val` or `test`.
        stated: the options for reading, groups and folds that the caller set.
    """

    _is_sample = False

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
        targets: Sequence[Target | Mapping[str, Any]] | None = None,
        layout: str | None = "auto",
        label_pattern: str | None = None,
        path_column: str | int | None = None,
        label_column: str | int | Sequence[str | int] | None = None,
        number_column: str | int | bool | Sequence[str | int] | None = None,
        decimal_mark: str | None = None,
        split_column: str | int | bool | None = None,
        group_column: str | int | bool | None = None,
        multi_label: bool | None = None,
        label_separator: str | None = None,
        encoding: str | None = None,
        label_file: str | os.PathLike[str] | Sequence[str] | None = None,
        image_folder: str | os.PathLike[str] | int | Sequence[str | int] | None = None,
        image_suffix: str | None = None,
        sheet: str | int | None = None,
        zip_encoding: str | None = None,
        label_map: Mapping[Any, str | float | None] | None = None,
        join_copies: bool | None = None,
        group_pattern: str | None = None,
        folds: int | None = None,
        fold: int | None = None,
        keep_copies: bool | None = None,
        max_images: int | None = None,
        corrections: str | os.PathLike[str] | Corrections | None = None,
        intensity_range: GivenRange = None,
        opener: DatasetOpener | None = None,
    ) -> None:
        arguments = locals()
        self.options = read_options(**{key: arguments[key] for key in READING_KEYS})
        self.opener = opener or DatasetOpener()
        self.intensity_range = as_range(intensity_range)
        self.root, self.transform = name_root(root), transform
        self.holdout = DEFAULT_HOLDOUT if holdout is None else holdout
        fold = 0 if folds and fold is None else fold
        self.partition = Partition(self.holdout, folds, fold, bool(keep_copies))
        keys = self.options.as_arguments()
        keys |= {"group_pattern": group_pattern, "folds": folds, "fold": fold}
        keys |= {"keep_copies": True} if keep_copies else {}
        self.stated = {key: value for key, value in keys.items() if value is not None}

        self.corrections = read_corrections(corrections or Corrections([]))
        catalog = self.opener.open_catalog(root, download, self.options, group_pattern)
        require_keys_match(catalog, self.options.label_map, self.root)
        require(
            (file := self.corrections.file) not in catalog.label_files,
            f"{file} holds the corrections, but is read as the dataset's table of labels. "
            "Call it corrections.csv, or move it out of the dataset.",
        )
        for warning in catalog.warnings:
            _warn_once(warning)
        self.catalog = catalog = apply_corrections(catalog, self.corrections)
        self.storage = self.opener.storage_of(self.root, catalog)
        self._reader = self.storage.image_reader(catalog)
        if self.partition.needs_digests(catalog, split or "val"):
            self.catalog = catalog = self.opener.with_digests(catalog, self.root, self.read_row)
        self.split, mask = self.partition.select(catalog, split or "val")
        if len(catalog.corrected):
            mask &= catalog.corrected != LEFT_OUT
            require(mask.any(), f"The corrections leave no images in {self.root} ({self.split}).")
        self.num_dropped_copies = 0
        if self.split == "train" and catalog.splits.any() and not keep_copies:
            is_copy = copies_of_scored(catalog, mask)
            self.num_dropped_copies, mask = int(is_copy.sum()), mask & ~is_copy
        self.rows = np.flatnonzero(mask).astype(np.int32)
        if targets or (catalog.targets and not catalog.has_only_flags):
            self._take_targets(list(map(Target.of, targets or ())), classes)
        elif catalog.targets:
            self._take_partly_known_flags(classes)
        else:
            self._number_labels(classes)
        self.size_of_split, self.unused = len(self.rows), (self.rows[:0], self.labels[:0])
        if max_images is not None:
            self._take_sample(max_images)
        self.cache = MemoryCache(int(cache_mb * 1e6)) if cache_mb > 0 else None

    def _take_sample(self, limit: int) -> None:
        require(limit > 0, f"max_images must be positive, not {limit}.")
        if limit < len(self.rows):
            classes = rarest_labels(self) if self.split == "train" else None
            is_chosen, is_apart = sample_split(self.catalog, self.rows, limit, classes)
            self.unused = self.rows[is_apart], self.labels[is_apart]
            self.rows, self.labels = self.rows[is_chosen], self.labels[is_chosen]
            self._is_sample = True

    def _take_targets(self, targets: list[Target], classes: Sequence[str] | None) -> None:
        catalog, is_given = self.catalog, bool(targets)
        require(
            catalog.targets,
            f"The model predicts {some_of(repr(target.name) for target in targets)}, but "
            f"{self.root} is read as classes. Give a table with those columns, and name them in "
            "label_column and number_column.",
        )
        if not is_given:
            targets = self._training_targets()
        elif len(targets) == len(catalog.targets) == 1 and "number_column" in self.stated:
            renamed = [dataclasses.replace(catalog.targets[0], name=targets[0].name)]
            catalog = dataclasses.replace(catalog, targets=renamed)
        self.targets, self.classes = targets, [n for t in targets for n in t.logit_names]
        require(
            is_given or classes is None or list(classes) == self.classes,
            f"The model predicts the classes {some_of(map(repr, classes or ()))}, but {self.root} "
            f"is read as the outputs {some_of(repr(target.name) for target in targets)}. Name its "
            "classes in label_column, and set number_column=false.",
        )
        self.task = REGRESSION if [t.task for t in targets] == [REGRESSION] else MULTI_OUTPUT
        self._keep_known(
            target_labels.labels_for(catalog, catalog.final_labels[self.rows], targets)
        )
        if self.split == "train" and not is_given:
            target_labels.require_learnable(targets, self.labels, self.root)

    def _training_targets(self) -> list[Target]:
        labels = self.catalog.final_labels
        is_own = np.zeros(len(labels), bool)
        is_own[self.rows] = True
        is_available = (self.catalog.splits == TRAIN) & (labels != LEFT_OUT)
        if self.split == "all" or not is_available.any():
            is_available = is_trained = is_own
        else:
            is_trained = is_own if self.split == "train" else is_available & ~is_own
        return target_labels.fit_targets(self.catalog, labels[is_available], labels[is_trained])

    def _take_partly_known_flags(self, classes: Sequence[str] | None) -> None:
        catalog, labels = self.catalog, self.catalog.final_labels[self.rows]
        names = catalog.classes if classes is None else classes
        self.task, self.classes = MULTI_LABEL, [class_name(str(name)) for name in names]
        present = np.flatnonzero((catalog.values[_distinct(labels)] == 1).any(0)).tolist()
        if classes is None:
            self._warn_of_absent_labels(present)
        positions = map_classes(catalog.classes, self.classes, present)
        self._keep_known(target_labels.flags_for(catalog, labels, positions, len(self.classes)))

    def _keep_known(self, labels: np.ndarray) -> None:
        """Leaves out the images that have values only in columns which the model lacks."""
        is_known = ~np.isnan(labels).all(1)
        require(is_known.any(), f"No image of {self.root} has a label that the model predicts.")
        self.rows, self.labels = self.rows[is_known], labels[is_known]

    def _warn_of_absent_labels(self, present: list[int]) -> None:
        names = self.catalog.classes
        if self.split == "train" and len(present) < len(names):
            absent = sorted(set(names) - {names[label] for label in present})
            _warn_once(f"No training image of {self.root} has the labels {some_of(absent)}.")

    def _number_labels(self, classes: Sequence[str] | None) -> None:
        catalog, labels = self.catalog, self.catalog.final_labels[self.rows]
        sets, used = catalog.label_sets, _distinct(labels)
        if classes is None and sets is None:
            trained = catalog.final_labels[catalog.splits == TRAIN]
            trained = trained[trained != LEFT_OUT] if len(catalog.corrected) else trained
            class_numbers = used if self.split == "all" or not len(trained) else _distinct(trained)
            classes = [catalog.classes[label] for label in class_numbers]
        names = catalog.classes if classes is None else classes
        self.classes = [class_name(str(name)) for name in names]
        if sets is None:
            self.labels = map_classes(catalog.classes, self.classes, used)[labels]
            return
        present = sorted({label for number in used for label in sets[number]})
        if classes is None:
            self._warn_of_absent_labels(present)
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
        if self._is_sample:
            part += f"; a sample of its {self.size_of_split:,} images"
        if len(catalog.corrected):
            left_out = np.count_nonzero(catalog.corrected == LEFT_OUT)
            relabelled = np.count_nonzero(catalog.corrected != catalog.labels) - left_out
            part += f"; corrections relabel {relabelled:,} and leave out {left_out:,}"
        if self.targets:
            counts = f"{len(self):,} images with {describe_targets(self.targets, self.labels)}"
        elif self.task == MULTI_LABEL:
            counts = f"{len(self):,} images with any of {len(self.classes):,} labels"
            if self.labels.dtype.kind == "f":
                counts += f" ({np.isnan(self.labels).mean():.0%} of the cells are unknown)"
        else:
            counts = f"{len(self):,} images in {len(_distinct(self.labels)):,} classes"
        return f"{counts} from {self.root} ({catalog.layout}; {part})"

    def sources(self) -> list[str]:
        """Returns the paths of the folders, tables, shards and corrections that it reads."""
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
        return self.read_row(self.rows.item(index))

    def read_row(self, row: int) -> bytes:
        """Returns the bytes of the image in a row of `catalog`, whichever split it is in."""
        return self._reader.read(row)

    @functools.cached_property
    def content_digests(self) -> np.ndarray:
        return catalog_digests(self.catalog, self.root, self.rows, self.read_row)

    def row_splits(self) -> np.ndarray:
        """Returns the split of each row of `catalog`, before training copies are left out."""
        catalog = self.catalog
        if self.partition.needs_digests(catalog, "val"):
            catalog = self.opener.with_digests(catalog, self.root, self.read_row)
        return self.partition.splits(catalog)

    @property
    def num_divided_groups(self) -> int:
        """How many groups in the dataset's own `val` or `test` split also have training images."""
        catalog = self.catalog
        if not len(catalog.groups) or self.split == "all":
            return 0
        is_training = (catalog.splits == TRAIN) & (catalog.final_labels != LEFT_OUT)
        scored = self.rows[catalog.splits[self.rows] != TRAIN]
        return len(np.intersect1d(catalog.groups[scored], catalog.groups[is_training]))

    def open(self, index: int) -> Picture:
        return self.cache.get(index, super().open) if self.cache else super().open(index)

    def locate(self, indices: Sequence[int]) -> Places | None:
        if self.cache or any(
            getattr(getattr(self, name), "__func__", None) is not method
            for name, method in _READERS
        ):
            return None
        return self._reader.locate(self.rows.take(indices))

    def stored_size(self, index: int) -> int:
        return self._reader.size(self.rows.item(index))

    def fingerprint(self) -> str:
        """Returns a hash of all names and labels, and of the sizes of a sample of the files."""
        digest = hashlib.sha256(repr(self.classes).encode())
        digest.update(self.labels.data)
        digest.update(self.catalog.draws[self.rows].data)
        sample = range(0, len(self), -(-len(self) // _SIZES_IN_FINGERPRINT))
        digest.update(repr([self.stored_size(index) for index in sample]).encode())
        return digest.hexdigest()[:16]


# If a subclass overrides one of these methods, the C extension must not bypass it.
_READERS = (("read", ImageDataset.read), ("open", ImageDataset.open))


def _distinct(labels: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bincount(labels)).tolist()
