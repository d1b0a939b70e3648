"""Reads every image of a dataset once, and collects the problems that it finds."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from classifiers.audit.confirm import confirm_group, detail_of, same_picture
from classifiers.audit.duplicates import SIDE, group_duplicates
from classifiers.audit.label_counts import LabelCounts
from classifiers.data import ImageDataset
from classifiers.data.datasets.contrast import contrast_warning
from classifiers.data.datasets.file_digests import digest_of
from classifiers.data.datasets.groups import divided_groups
from classifiers.data.images import Crop, open_picture
from classifiers.data.images.render import render
from classifiers.data.index.catalog import SPLITS, TRAIN
from classifiers.data.loading.threaded import map_in_threads
from classifiers.runtime.images.deep import Levels
from classifiers.runtime.images.picture import DeepPicture
from classifiers.utils.logs import progress_bar

FAULTS = ("unreadable", "leaks", "conflicts", "divided_groups")  # findings that need a fix
_LEVELS_KEPT = 10_000
_SMALL_GROUP = 20  # images


class Audit:
    """Checks a dataset for unreadable images, duplicates, leaks and label conflicts.

    A dataset without splits of its own is checked with the hold-out or fold that training uses.

    Args:
        dataset: the split `all` of a dataset. It has no classes if its images have no labels.
        workers: the number of threads that read images.

    Attributes:
        findings: the results, as `classifiers check --json` writes them.
        counts: how many images have each class or value.
        reasons: why each unreadable image could not be read, by its index.
        groups: the groups of duplicates, as lists of image indices.
        similar: the groups of images that look alike, but are not all copies of one picture.
        leaks: the groups of duplicates that are both inside and outside the training split.
        conflicts: the groups of duplicates that have different labels.
        divided: the dataset's own groups, such as patients, that are both inside and outside the
            training split.
    """

    def __init__(self, dataset: ImageDataset, workers: int) -> None:
        self.dataset, self.workers = dataset, workers
        self.has_labels = bool(dataset.classes)
        catalog, rows = dataset.catalog, dataset.rows
        self.splits = dataset.row_splits()[rows]
        # One number for each image, even in multi-label data.
        self.labels = catalog.final_labels[rows]
        self._group_hashes = catalog.groups[rows] if len(catalog.groups) else catalog.groups
        is_training = (self.splits == TRAIN)[: len(self._group_hashes)]
        self.divided = divided_groups(self._group_hashes, is_training)
        self.sizes = np.zeros((len(dataset), 2), np.int64)
        self._digests = np.zeros(len(dataset), np.uint64)
        self._levels: dict[int, Levels] = {}  # for a sample of the images with more than 8 bits
        thumbnails = np.zeros((len(dataset), 3, SIDE, SIDE), np.uint8)
        examine = functools.partial(self._examine, thumbnails)
        results = map_in_threads(examine, len(dataset), workers)
        progress = progress_bar(results, "reading", len(dataset), leave=False, unit=" images")
        self.reasons = {index: reason for index, reason in enumerate(progress) if reason}

        self.groups, self.similar = self._find_copies(thumbnails)
        del thumbnails, examine  # frees most of the memory before the paths are built
        self.leaks = [g for g in self.groups if self.crosses_training(g)]
        self.conflicts = [g for g in self.groups if self._labels_conflict(g)]
        self._in_split = {SPLITS[n]: self.splits == n for n in np.unique(self.splits).tolist()}
        self.counts = LabelCounts(dataset, self._in_split)
        self.findings = self._collect()

    def name(self, index: int) -> str:
        return os.fsdecode(self.dataset.catalog.name(self.dataset.rows.item(index)))

    def crosses_training(self, group: list[int]) -> bool:
        """Whether some of the images are in the training split, and some are not."""
        return len(set(self.splits[group] == TRAIN)) > 1

    def _labels_conflict(self, group: list[int]) -> bool:
        """Whether the images have different labels. An unknown label contradicts none."""
        labels = self.dataset.labels[group]
        return bool((np.fmax.reduce(labels) > np.fmin.reduce(labels)).any())

    def _examine(self, thumbnails: np.ndarray, index: int) -> str | None:
        """Records an image's thumbnail, size and digest. Returns the reason if it is unreadable."""
        try:
            picture = open_picture(data := self.dataset.read(index))
            picture = picture.ranged(self.dataset.intensity_range)
            if isinstance(picture, DeepPicture):
                if index % -(-len(self.dataset) // _LEVELS_KEPT) == 0:
                    self._levels[index] = picture.view.levels()
                picture = picture.legible()  # otherwise all dim images would look like duplicates
            render(picture, Crop((0, 0, *picture.size)), thumbnails[index], oversampling=4)
        except OSError as error:
            return str(error)
        self.sizes[index] = picture.size
        self._digests[index] = digest_of(data)
        return None

    def _find_copies(self, thumbnails: np.ndarray) -> tuple[list[list[int]], list[list[int]]]:
        """Returns the groups of copies, and the groups of images that only look alike."""
        suspects = group_duplicates(thumbnails, np.flatnonzero(self.sizes[:, 0]))
        differing = [group for group in suspects if len(set(self._digests[group])) > 1]
        copies = [group for group in suspects if len(set(self._digests[group])) == 1]

        def confirm(number: int, workers: int = 0) -> list[list[int]]:
            are_copies = functools.partial(self._are_copies, workers=workers)
            group = differing[number]
            return confirm_group(group, thumbnails, self._digests, self.sizes, are_copies)

        # The threads take whole groups while those are small, and then the pairs of each large one.
        differing.sort(key=len)
        num_small = sum(len(group) <= _SMALL_GROUP for group in differing)
        results = itertools.chain(
            map_in_threads(confirm, num_small, self.workers),
            (confirm(number, self.workers) for number in range(num_small, len(differing))),
        )
        progress = progress_bar(results, "comparing", len(differing), leave=False, unit=" groups")
        similar = []
        for parts, group in zip(progress, differing, strict=True):
            copies += parts
            if parts != [group]:
                similar.append(group)
        return sorted(copies), sorted(similar)

    def _are_copies(self, pairs: list[tuple[int, int]], workers: int) -> list[bool]:
        """Reads both images of each pair again, and compares them in detail."""

        def compare(number: int) -> bool:
            one, other = pair = pairs[number]
            width, height = np.minimum(self.sizes[one], self.sizes[other]).tolist()
            try:
                a, b = (detail_of(self.dataset.open(i).legible(), (width, height)) for i in pair)
            except OSError:  # the file has changed since it was read
                return False
            return same_picture(a, b, resized=bool((self.sizes[one] != self.sizes[other]).any()))

        if not workers:  # the caller is a worker itself
            return list(map(compare, range(len(pairs))))
        return list(map_in_threads(compare, len(pairs), workers))

    def _collect(self) -> dict[str, Any]:
        dataset, catalog = self.dataset, self.dataset.catalog
        warnings = catalog.warnings + list(catalog.problems.values()) + self.counts.warnings
        levels = [self._levels[index] for index in sorted(self._levels)]
        warnings += filter(None, [contrast_warning(levels, dataset.intensity_range)])
        width, height = self.sizes[self.sizes[:, 0] > 0].T
        sides = {"width": width, "height": height, "short_side": np.minimum(width, height)}
        path = functools.cache(dataset.path)  # shares one string among all lists that name an image

        def paths(groups: Iterable[list[int]]) -> list[list[str]]:
            return [list(map(path, group)) for group in groups]

        return {
            "root": dataset.root,
            "num_images": len(dataset),
            "task": dataset.task if self.has_labels else None,
            "splits": {k: int(rows.sum()) for k, rows in self._in_split.items() if self.has_labels},
            **self.counts.findings,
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
            "similar": paths(self.similar),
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
