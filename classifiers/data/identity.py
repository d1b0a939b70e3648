"""Knowing a dataset again: when it has moved, been copied or packed, or only shares its names."""

import base64
import contextlib
import dataclasses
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
from classifiers.data.sources.catalog import group_hash
from classifiers.data.sources.corrections import corrections_in
from classifiers.data.sources.dataset import READING_KEYS, ImageDataset, read_options
from classifiers.data.sources.opening import name_root
from classifiers.data.sources.partition import Partition
from classifiers.data.sources.store import is_url, is_within
from classifiers.errors import UserError

logger = logging.getLogger(__name__)
_SAMPLES, _SIDE = 16, 4
_COLOUR_TOLERANCE = 3  # mean levels of 255, between an image and its resized copy


def identify(dataset: Any) -> DatasetRecord:
    if not isinstance(dataset, ImageDataset):
        has_size = hasattr(dataset, "__len__")
        return DatasetRecord(len(dataset), fingerprint_of(dataset)) if has_size else DatasetRecord()
    catalog = dataset.catalog
    has_more = dataset.stated or catalog.label_sets or len(catalog.groups) or len(catalog.corrected)
    return DatasetRecord(
        len(dataset),
        dataset.fingerprint(),
        dataset.root,
        dataset.split,
        dataset.holdout,
        catalog.fingerprint,
        _samples(dataset),
        dataset.stated or None,
        {row.path: row.label for row in corrections_in(catalog)} or None,
        _encode(_name_hashes(dataset)) if has_more else None,
    )


def with_earlier(record: DatasetRecord, earlier: DatasetRecord, dataset: Any) -> DatasetRecord:
    """For a run that goes on with another split of `dataset`, and has then trained on both."""
    if not (isinstance(dataset, ImageDataset) and (record.names or earlier.names)):
        return record
    if record.names == earlier.names:
        return record
    whole = ImageDataset(dataset.root, "all", **_reading_keys(record))
    if (mask := trained_on(whole, earlier)) is None:
        return record
    hashes = np.union1d(_name_hashes(dataset), _name_hashes(whole)[mask])
    return dataclasses.replace(record, names=_encode(hashes))


def _name_hashes(dataset: ImageDataset) -> np.ndarray:
    """Of 64 bits: among a million names, the catalog's 32 would confuse a hundred pairs."""
    names = map(os.fsdecode, map(dataset.catalog.name, dataset.rows.tolist()))
    return np.fromiter(map(group_hash, names), "<u8", len(dataset))


def _encode(hashes: np.ndarray) -> str:
    return base64.b64encode(np.unique(hashes).astype("<u8").tobytes()).decode()


def _reading_keys(record: DatasetRecord) -> dict[str, Any]:
    return {key: value for key, value in (record.keys or {}).items() if key in READING_KEYS}


def _samples(dataset: ImageDataset) -> list[ImageSample]:
    indices = range(0, len(dataset), -(-len(dataset) // _SAMPLES))
    return [sample for index in indices if (sample := _sample(dataset, index))]


def _sample(dataset: ImageDataset, index: int) -> ImageSample | None:
    colours = np.empty((3, _SIDE, _SIDE), np.uint8)
    try:
        picture = open_picture(data := dataset.read(index))
        render(picture, Crop((0, 0, *picture.size)), colours, oversampling=16)
    except OSError:
        return None
    catalog = dataset.catalog
    is_encoded_again = len(catalog.checksums) and catalog.layout not in ("a pack", "Parquet")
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
    names = map(name_root, (one, other))
    return len({name if is_url(name) else os.path.realpath(name) for name in names}) == 1


def is_recorded(whole: ImageDataset, record: DatasetRecord) -> bool:
    """Whether a root is the recorded one: the same images anywhere, or any in the same place."""
    if record.root is None or same_place(record.root, whole.root):
        return record.root is not None
    if record.catalog != whole.catalog.fingerprint:
        return False
    if not record.samples:  # release 0.1 took none, but its data may still be there
        with contextlib.suppress(UserError):
            original = ImageDataset(record.root, "all", **_reading_keys(record))
            record = dataclasses.replace(record, samples=_samples(original))
    if not (is_alike := holds_samples(whole, record)):
        _warn_of_namesake(whole.root, str(record.root))
    return is_alike


def is_same(one: ImageDataset, other: ImageDataset) -> bool:
    """As `is_recorded`, for all of two roots."""
    place = DatasetRecord(root=one.root, catalog=one.catalog.fingerprint, keys=one.stated)
    return is_recorded(other, place)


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
        whole = ImageDataset(dataset.root, "all", **vars(dataset.options))
        # Under other keys the same place may give its images other names.
        is_read_alike = dataset.options == read_options(**_reading_keys(record))
        if (is_read_alike or whole.catalog.fingerprint == record.catalog) and is_recorded(
            whole, record
        ):
            return _in_record(dataset, record)
        if dataset.fingerprint() == record.fingerprint and holds_samples(dataset, record):
            return np.ones(len(dataset), bool)
        roots = [
            os.path.dirname(r) if os.path.isfile(r) else r for r in (dataset.root, record.root)
        ]
        if is_within(*roots) or is_within(*reversed(roots)):
            training = ImageDataset(record.root, "all", **_reading_keys(record))
            position = {dataset.path(index): index for index in range(len(dataset))}
            mask = np.zeros(len(dataset), bool)
            paths = map(training.path, np.flatnonzero(_in_record(training, record)).tolist())
            mask[[position[path] for path in paths if path in position]] = True
            return mask
    return None


def _in_record(dataset: ImageDataset, record: DatasetRecord) -> np.ndarray:
    """`trained_on`, for a part of the recorded dataset."""
    if record.names is not None:
        return np.isin(_name_hashes(dataset), np.frombuffer(base64.b64decode(record.names), "<u8"))
    ungrouped = dataclasses.replace(dataset.catalog, groups=np.empty(0, np.uint64))
    return Partition(record.holdout).select(ungrouped, record.split)[1][dataset.rows]
