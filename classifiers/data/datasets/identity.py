"""Recognises a dataset that was moved, copied or packed, and tells it from a lookalike.

A `DatasetRecord` holds a fingerprint of the names and labels, and tiny thumbnails of a few sample
images. The thumbnails distinguish a copy from another dataset that merely has the same file names.
"""

import contextlib
import dataclasses
import os
import zlib
from typing import Any

import numpy as np

from classifiers.checkpoint.contents import DatasetRecord, ImageSample, encode_hashes
from classifiers.checkpoint.sharing import is_digest, root_digest
from classifiers.data.datasets.corrections import corrections_in
from classifiers.data.datasets.digests import content_digests
from classifiers.data.datasets.earlier_reading import earlier_keys
from classifiers.data.datasets.image_dataset import READING_KEYS, ImageDataset
from classifiers.data.datasets.labels import fingerprint_of
from classifiers.data.datasets.opening import DatasetOpener, name_root
from classifiers.data.images import Crop, open_picture
from classifiers.data.images.render import render
from classifiers.data.index.catalog import group_hash
from classifiers.utils.errors import UserError
from classifiers.utils.urls import is_url

_SAMPLES, _SIDE = 16, 4
_COLOUR_TOLERANCE = 3  # mean levels of 255, between an image and its resized copy
_ENCODING_TOLERANCE = 1.5  # the same for a copy of the same size


def identify(dataset: Any) -> DatasetRecord:
    """Returns the record of `dataset` that a checkpoint stores."""
    if not hasattr(dataset, "__len__"):
        return DatasetRecord()
    hashes = content_digests(dataset)
    digests = None if hashes is None else encode_hashes(hashes[hashes != 0])
    if not isinstance(dataset, ImageDataset):
        return DatasetRecord(len(dataset), fingerprint_of(dataset), digests=digests)
    catalog = dataset.catalog
    return DatasetRecord(
        len(dataset),
        dataset.fingerprint(),
        dataset.root,
        dataset.split,
        dataset.holdout,
        catalog.fingerprint,
        take_samples(dataset),
        dataset.stated or None,
        {row.path: row.label for row in corrections_in(catalog)} or None,
        encode_hashes(name_hashes(dataset)),
        digests,
    )


def name_hashes(dataset: ImageDataset) -> np.ndarray:
    """Returns a 64-bit hash of each image's name.

    The catalog's 32-bit hashes would give about a hundred collisions among a million names.
    """
    names = map(os.fsdecode, map(dataset.catalog.name, dataset.rows.tolist()))
    return np.fromiter(map(group_hash, names), "<u8", len(dataset))


def open_recorded(root: str, record: DatasetRecord, opener: DatasetOpener | None) -> ImageDataset:
    """Opens all of `root`, and reads it as the recorded run did."""
    opener = opener or DatasetOpener()
    keys = {key: value for key, value in (record.keys or {}).items() if key in READING_KEYS}
    if record.digests is None:
        keys |= earlier_keys(root, keys, record, opener)
    return ImageDataset(root, "all", opener=opener, **keys)


def take_samples(dataset: ImageDataset) -> list[ImageSample]:
    """Returns thumbnails and checksums of a few evenly spaced images."""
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
    is_encoded_again = catalog.image_form != "original"
    checksum = None if is_encoded_again else zlib.crc32(data)
    return ImageSample(
        int(catalog.draws[dataset.rows[index]]), checksum, picture.size, colours.ravel().tolist()
    )


def holds_samples(dataset: ImageDataset, record: DatasetRecord) -> bool:
    """Whether the files that have the names of the recorded samples are still those images.

    Half of them are enough, because a few files may have been repaired.
    """
    votes = [_is_same_image(*pair, record.samples) for pair in _pair_by_name(dataset, record)]
    return 2 * sum(votes) >= len(votes)


def is_copy(whole: ImageDataset, record: DatasetRecord) -> bool:
    """Whether a root has the recorded images under the same names, perhaps resized or re-encoded.

    Images may have been added, removed or relabelled since.
    """
    pairs = _pair_by_name(whole, record)
    if whole.catalog.fingerprint != record.catalog and not all(saved.colours for _, saved in pairs):
        votes = [
            current.checksum == saved.checksum for current, saved in pairs
        ]  # sizes prove little
    else:
        votes = [_is_same_image(*pair, record.samples) for pair in pairs]
    return bool(votes) and 2 * sum(votes) >= len(votes)


def _pair_by_name(
    dataset: ImageDataset, record: DatasetRecord
) -> list[tuple[ImageSample, ImageSample]]:
    """Pairs each recorded sample with the readable image of the same name, if there is one."""
    draws = dataset.catalog.draws[dataset.rows]
    return [
        (current, saved)
        for saved in record.samples
        for index in np.flatnonzero(draws == saved.name_hash)[:1].tolist()
        if (current := _sample(dataset, index))
    ]


def _is_same_image(one: ImageSample, other: ImageSample, samples: list[ImageSample]) -> bool:
    """Whether `one` shows the same image as `other`, which is one of the recorded `samples`.

    A resized or re-encoded copy counts as the same image.
    """
    if one.checksum is not None and one.checksum == other.checksum:
        return True
    has_other_bytes = None not in (one.checksum, other.checksum) and one.size == other.size
    if not other.colours:  # a calibrated checkpoint holds no pixels, so compare the aspect ratios
        (width, height), (other_width, other_height) = one.size, other.size
        skew = abs(width * other_height - height * other_width)
        return not has_other_bytes and skew <= sum((*one.size, *other.size))
    distance = _colour_distance(one, other)
    if not has_other_bytes:
        return distance <= _COLOUR_TOLERANCE
    # Thumbnails from one camera may all look alike, so a copy must be much closer than the rest.
    rivals = [_colour_distance(one, rival) for rival in samples if rival != other and rival.colours]
    return distance <= _ENCODING_TOLERANCE and 2 * distance < min(rivals, default=0)


def _colour_distance(one: ImageSample, other: ImageSample) -> float:
    return float(np.abs(np.subtract(one.colours, other.colours)).mean())


def same_place(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Whether two roots are the same path or URL, after resolving symbolic links."""
    names = map(name_root, (one, other))
    return len({name if is_url(name) else os.path.realpath(name) for name in names}) == 1


def is_recorded_place(root: str | os.PathLike[str], record: DatasetRecord) -> bool:
    """Whether the run trained on `root`. A calibrated checkpoint has only a digest of its root."""
    if record.root is None:
        return False
    if is_digest(record.root):
        return root_digest(name_root(root)) == record.root
    return same_place(root, record.root)


def is_recorded(whole: ImageDataset, record: DatasetRecord) -> bool:
    """Whether a root is the recorded dataset: it has the same path, or the same images."""
    if record.root is None or is_recorded_place(whole.root, record):
        return record.root is not None
    if record.catalog != whole.catalog.fingerprint:
        return False
    # Release 0.1 took no samples, but its data may still be there.
    if not (record.samples or is_digest(record.root) or is_url(record.root)):
        with contextlib.suppress(UserError):
            original = open_recorded(record.root, record, whole.opener)
            record = dataclasses.replace(record, samples=take_samples(original))
    return holds_samples(whole, record)


def is_same(one: ImageDataset, other: ImageDataset) -> bool:
    """Whether two whole roots are the same dataset, in the sense of `is_recorded`."""
    place = DatasetRecord(root=one.root, catalog=one.catalog.fingerprint, keys=one.stated)
    return is_recorded(other, place)
