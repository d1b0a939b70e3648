"""Reading every image of a dataset once, and what that shows."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.audit import views
from classifiers.audit.duplicates import SIDE, group_duplicates
from classifiers.data import ImageDataset
from classifiers.data.contrast import contrast_warning
from classifiers.data.images import Crop, open_picture
from classifiers.data.images.deep import Levels
from classifiers.data.images.picture import DeepPicture
from classifiers.data.images.render import render
from classifiers.data.sources.catalog import SPLITS, TRAIN
from classifiers.data.sources.groups import divided_groups
from classifiers.data.threaded import map_in_threads
from classifiers.errors import some_of
from classifiers.logs import progress_bar

FAULTS = ("unreadable", "leaks", "conflicts", "divided_groups")  # the findings that want action
_LEVELS_KEPT = 10_000


class Audit:
    """`findings` is what `--json` writes. An unsplit root is judged with its hold-out, or its fold.

    `keys` are those of `ImageDataset`. `groups` are of duplicates, and `divided` of the dataset's
    own kind, such as patients.
    """

    def __init__(self, root: str, workers: int, **keys: Any) -> None:
        self.dataset = dataset = ImageDataset(root, "all", **keys)
        catalog, rows = dataset.catalog, dataset.rows
        self.splits = dataset.partition.splits(catalog)[rows]
        self.labels = catalog.final_labels[rows]  # one number an image, even for several labels
        self._group_hashes = catalog.groups[rows] if len(catalog.groups) else catalog.groups
        is_training = (self.splits == TRAIN)[: len(self._group_hashes)]
        self.divided = divided_groups(self._group_hashes, is_training)
        self.sizes = np.zeros((len(dataset), 2), np.int64)
        self._digests = np.zeros(len(dataset), np.uint64)
        self._levels: dict[int, Levels] = {}  # of some of the images of more than 8 bits
        thumbnails = np.zeros((len(dataset), 3, SIDE, SIDE), np.uint8)
        examine = functools.partial(self._examine, thumbnails)
        results = map_in_threads(examine, len(dataset), workers)
        progress = progress_bar(results, "reading", len(dataset), leave=False, unit=" images")
        self.reasons = {index: reason for index, reason in enumerate(progress) if reason}

        self.groups = group_duplicates(thumbnails, np.flatnonzero(self.sizes[:, 0]))
        del thumbnails, examine  # most of the memory, which the paths need next
        self.leaks = [g for g in self.groups if len(set(self.splits[g] == TRAIN)) > 1]
        self.conflicts = [g for g in self.groups if len(set(self.labels[g])) > 1]
        self.findings = self._collect()

    def name(self, index: int) -> str:
        return os.fsdecode(self.dataset.catalog.name(self.dataset.rows.item(index)))

    def _class_sizes(self, split: int) -> np.ndarray:
        labels, count = self.dataset.labels[self.splits == split], len(self.dataset.classes)
        return labels.sum(0, int) if labels.ndim == 2 else np.bincount(labels, minlength=count)

    def _examine(self, thumbnails: np.ndarray, index: int) -> str | None:
        """Returns why the image is unreadable, if it is."""
        try:
            picture = open_picture(data := self.dataset.read(index))
            picture = picture.ranged(self.dataset.intensity_range)
            if isinstance(picture, DeepPicture):
                if index % -(-len(self.dataset) // _LEVELS_KEPT) == 0:
                    self._levels[index] = picture.view.levels()
                picture = picture.legible()  # dim pictures would all pass for copies
            render(picture, Crop((0, 0, *picture.size)), thumbnails[index], oversampling=4)
        except OSError as error:
            return str(error)
        self.sizes[index] = picture.size
        self._digests[index] = int.from_bytes(hashlib.sha256(data).digest()[:8])
        return None

    def _collect(self) -> dict[str, Any]:
        dataset, catalog = self.dataset, self.dataset.catalog
        sizes = dict(zip(SPLITS, np.bincount(self.splits).tolist()))
        counts = {name: self._class_sizes(SPLITS.index(name)) for name in sizes if sizes[name]}
        first = next(iter(counts.values()))  # the training images, if there are any
        warnings = catalog.warnings + list(catalog.problems.values())
        if absent := [name for name, count in zip(dataset.classes, first) if not count]:
            warnings.append(f"These classes have no training images: {some_of(absent)}.")
        levels = [self._levels[index] for index in sorted(self._levels)]
        warnings += filter(None, [contrast_warning(levels, dataset.intensity_range)])
        width, height = self.sizes[self.sizes[:, 0] > 0].T
        sides = {"width": width, "height": height, "short_side": np.minimum(width, height)}
        path = functools.cache(dataset.path)  # one string, however many lists name the image

        def paths(groups: Iterable[list[int]]) -> list[list[str]]:
            return [list(map(path, group)) for group in groups]

        return {
            "root": dataset.root,
            "num_images": len(dataset),
            "task": dataset.task,
            "splits": {name: sizes[name] for name in counts},
            "classes": {
                name: {split: int(column[label]) for split, column in counts.items()}
                for label, name in enumerate(dataset.classes)
            },
            "imbalance": float(first.max() / first[first > 0].min()) if first.any() else 1.0,
            "sizes": {
                name: {
                    "min": int(side.min()),
                    "median": int(np.median(side)),
                    "max": int(side.max()),
                }
                for name, side in sides.items()
                if len(side)
            },
            "warnings": warnings,
            "unreadable": list(map(path, self.reasons)),
            "reasons": {path(index): reason for index, reason in self.reasons.items()},
            "duplicates": paths(self.groups),
            "exact_duplicates": paths(self._identical()),
            "leaks": paths(self.leaks),
            "conflicts": paths(self.conflicts),
            "num_groups": len(np.unique(self._group_hashes)),
            "divided_groups": paths(self.divided),
        }

    def _identical(self) -> Iterator[list[int]]:
        for group in self.groups:
            alike: dict[int, list[int]] = {}
            for index in group:
                alike.setdefault(self._digests[index], []).append(index)
            yield from (part for part in alike.values() if len(part) > 1)

    def summary(self) -> str:
        return views.summarize(self)

    def write_page(self, path: Path, corrections: Path | None = None) -> None:
        views.write_check_page(path, self, corrections)
