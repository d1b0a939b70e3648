"""Knowing a dataset again: when it has moved, been copied or packed, or only shares its names."""

import contextlib
import functools
import logging
import os
import zlib
from typing import Any

import numpy as np

from classifiers.checkpoint.contents import DatasetRecord, ImageSample
from classifiers.data.images import Crop, open_picture
from classifiers.data.images.render import render
from classifiers.data.labels import fingerprint_of
from classifiers.data.sources.dataset import ImageDataset, select_split
from classifiers.errors import UserError

logger = logging.getLogger(__name__)
_SAMPLES, _SIDE = 16, 4
_COLOUR_TOLERANCE = 3  # mean levels of 255, between an image and its resized copy


def identify(dataset: Any) -> DatasetRecord:
    if isinstance(dataset, ImageDataset):
        indices = range(0, len(dataset), -(-len(dataset) // _SAMPLES))
        return DatasetRecord(
            len(dataset),
            dataset.fingerprint(),
            dataset.root,
            dataset.split,
            dataset.holdout,
            dataset.catalog.fingerprint,
            [sample for index in indices if (sample := _sample(dataset, index))],
        )
    if hasattr(dataset, "__len__"):
        return DatasetRecord(len(dataset), fingerprint_of(dataset))
    return DatasetRecord()


def _sample(dataset: ImageDataset, index: int) -> ImageSample | None:
    colours = np.empty((3, _SIDE, _SIDE), np.uint8)
    try:
        picture = open_picture(data := dataset.read(index))
        render(picture, Crop((0, 0, *picture.size)), colours, oversampling=16)
    except OSError:
        return None
    catalog = dataset.catalog
    is_encoded_again = len(catalog.checksums) and catalog.layout != "a pack"
    checksum = None if is_encoded_again else zlib.crc32(data)
    return ImageSample(
        int(catalog.draws[dataset.rows[index]]), checksum, picture.size, colours.ravel().tolist()
    )


def holds_samples(dataset: ImageDataset, record: DatasetRecord) -> bool:
    """Whether the files in `dataset` that have the names of the recorded samples are those images.
    Most must be, since a few may have been mended."""
    name_hashes, votes = dataset.catalog.draws[dataset.rows], []
    for theirs in record.samples:
        for index in np.flatnonzero(name_hashes == theirs.name_hash)[:1].tolist():
            if not (ours := _sample(dataset, index)):
                continue
            votes.append(_is_same_image(ours, theirs))
    return 2 * sum(votes) >= len(votes)


def _is_same_image(one: ImageSample, other: ImageSample) -> bool:
    """A resized copy counts. At one size the bytes decide: many photos look alike this small."""
    if one.checksum is not None and one.checksum == other.checksum:
        return True
    if one.checksum is not None and other.checksum is not None and one.size == other.size:
        return False
    return bool(np.abs(np.subtract(one.colours, other.colours)).mean() <= _COLOUR_TOLERANCE)


def same_place(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    return len({os.path.realpath(os.path.expanduser(root)) for root in (one, other)}) == 1


def is_recorded(whole: ImageDataset, record: DatasetRecord) -> bool:
    """Whether a root is the recorded one: the same images anywhere, or any in the same place."""
    if record.root is None or same_place(record.root, whole.root):
        return record.root is not None
    if record.catalog != whole.catalog.fingerprint:
        return False
    if not record.samples:  # release 0.1 took none, but its data may still be there
        with contextlib.suppress(UserError):
            record = identify(ImageDataset(record.root, "all"))
    if not (is_same := holds_samples(whole, record)):
        _warn_of_namesake(whole.root, str(record.root))
    return is_same


@functools.lru_cache(8)
def _warn_of_namesake(root: str, training_root: str) -> None:
    logger.warning(
        f"{root} has the file names of {training_root} but other content, so it counts as another "
        "dataset. If it is an edited copy, use one root for both, or training images are scored."
    )


def trained_on(dataset: Any, record: DatasetRecord) -> np.ndarray | None:
    """A mask of the images that are in the recorded training data. None if that is not known."""
    if not isinstance(dataset, ImageDataset) or record.root is None:
        return None
    with contextlib.suppress(UserError):  # the training split may be gone
        if is_recorded(ImageDataset(dataset.root, "all"), record):
            return select_split(dataset.catalog, record.split, record.holdout)[1][dataset.rows]
        if dataset.fingerprint() == record.fingerprint and holds_samples(dataset, record):
            return np.ones(len(dataset), bool)
        roots = [
            os.path.dirname(r) if os.path.isfile(r) else r for r in (dataset.root, record.root)
        ]
        if os.path.commonpath(roots) in roots:  # one lies inside the other
            training = ImageDataset(record.root, record.split, holdout=record.holdout)
            position = {dataset.path(index): index for index in range(len(dataset))}
            mask = np.zeros(len(dataset), bool)
            paths = map(training.path, range(len(training)))
            mask[[position[path] for path in paths if path in position]] = True
            return mask
    return None
