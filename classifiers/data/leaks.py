"""What would flatter a run's validation, as far as a moment's work can tell. `check` tells all."""

import contextlib
import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from classifiers.data.sources import ImageDataset
from classifiers.data.sources.archive import CRC
from classifiers.data.sources.groups import divided_groups
from classifiers.errors import some_of

logger = logging.getLogger(__name__)
_MAX_FILES, _MAX_BYTES, _PIECE = 60_000, 1 << 28, 1024
_ADVICE = "`classifiers check` lists them, and writes corrections that leave them out."
Image = tuple[ImageDataset, int]


def warn_of_leaks(train: object, test: object) -> None:
    """For two splits of one dataset. Of any other datasets it says nothing."""
    if not (isinstance(train, ImageDataset) and isinstance(test, ImageDataset)):
        return
    if train.catalog.fingerprint != test.catalog.fingerprint or test.split in (train.split, "all"):
        return
    if train.split == "all" or train.partition != test.partition:
        return  # whoever scores says which images were trained on
    if len(groups := train.catalog.groups):
        rows = np.concatenate([train.rows, test.rows])
        if divided := divided_groups(groups[rows], np.arange(len(rows)) < len(train)):
            logger.warning(
                f"The dataset's own split puts {len(divided):,} of its groups on both sides, so "
                "the scores may be too good. `classifiers check` lists them. Folds keep groups "
                "whole: dataloader.train.dataset.folds=5."
            )
    if train.partition.divides(train.catalog):
        _warn_of_copies(train, test)


def _warn_of_copies(train: ImageDataset, test: ImageDataset) -> None:
    checksums = train.catalog.entries[:, CRC] if train.catalog.archive else train.catalog.checksums
    if len(checksums):  # a pack's index or an archive's knows, however large it is
        ours, theirs = checksums[train.rows], checksums[test.rows]
        shared = np.intersect1d(ours, theirs)
        indices = [np.flatnonzero(np.isin(side, shared)) for side in (ours, theirs)]
        is_all = True
    else:  # rows in a run, since a class's rows are together and most copies are within one
        rows = np.sort(np.concatenate([train.rows, test.rows]))
        indices = [np.flatnonzero(side.rows <= rows[:_MAX_FILES][-1]) for side in (train, test)]
        is_all = len(rows) <= _MAX_FILES
    images = [(side, n) for side, own in zip((train, test), indices) for n in own.tolist()]
    sets = _alike([images], lambda side, index: side.stored_size(index) or None)
    if train.catalog.is_loose and test.catalog.is_loose:
        sets = _alike(sets, _middle)
    sizes = np.cumsum([len(own) * own[0][0].stored_size(own[0][1]) for own in sets])
    affordable = sets[: max(1, int(np.searchsorted(sizes, _MAX_BYTES)))]
    is_all = is_all and len(affordable) == len(sets)
    sets = _alike(affordable, lambda side, index: hashlib.sha256(side.read(index)).digest())
    if sets:
        count = sum(side is test for own in sets for side, _ in own)
        pairs = [f"{test.path(own[-1][1])} = {train.path(own[0][1])}" for own in sets]
        logger.warning(
            f"{'' if is_all else 'At least '}{count:,} of the {len(test):,} validation images are "
            f"identical to training images, so the scores will be too good: {some_of(pairs, 1)}. "
            + _ADVICE
        )
    elif not is_all:
        logger.info(
            "Only a part of so large a dataset is searched for identical files in training and "
            "validation. `classifiers check` searches all of it."
        )


def _alike(
    sets: Iterable[list[Image]], key: Callable[[ImageDataset, int], Hashable | None]
) -> list[list[Image]]:
    """Divides each set by `key`, and keeps the parts that have images of both sides."""
    parts = defaultdict(list)
    for number, images in enumerate(sets):
        for image in images:
            with contextlib.suppress(OSError):  # the loader names an unreadable file
                if (value := key(*image)) is not None:
                    parts[number, value].append(image)
    return [images for images in parts.values() if images[0][0] is not images[-1][0]]


def _middle(dataset: ImageDataset, index: int) -> int:
    """A hash of a piece of the file. Uncompressed formats give every file the same size."""
    with open(dataset.path(index), "rb", buffering=0) as file:
        start = max(0, (os.fstat(file.fileno()).st_size - _PIECE) // 2)
        return hash(os.pread(file.fileno(), _PIECE, start))
