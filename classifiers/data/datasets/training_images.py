"""Finds the images of a dataset that a model was trained on. See docs/training-images.md."""

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.checkpoint import Checkpoint, DatasetRecord
from classifiers.checkpoint.contents import decode_hashes
from classifiers.checkpoint.sharing import is_digest, name_digest
from classifiers.data.datasets import identity
from classifiers.data.datasets.digests import content_digests
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.datasets.partition import Partition
from classifiers.data.datasets.selection import every_row, select_images
from classifiers.utils.errors import UserError, require
from classifiers.utils.urls import is_url, is_within

SCORE_KEY = "score_training_images"
_SIZE_TOLERANCE = 0.25  # a root this close in size to the recorded one may be an edited copy


@dataclass(frozen=True)
class History:
    """The data that a model, and the models that it started from, were trained on.

    Attributes:
        datasets: a record of each training dataset, the latest first.
        unrecorded_classes: the classes of weights that came without a record of their images.
        is_allowed: whether training images are scored and marked, instead of being left out.
        key: the key that sets `is_allowed` in the current command, for error messages.
        advice: how to give other images to the current command, for error messages.
    """

    datasets: Sequence[DatasetRecord] = ()
    unrecorded_classes: Sequence[str] = ()
    is_allowed: bool = False
    key: str = f"train.{SCORE_KEY}"
    advice: str = "Set dataloader.test.dataset.root to images that it never saw"

    @classmethod
    def of(cls, weights: Checkpoint | None, is_allowed: bool = False) -> "History":
        """Returns the history that a checkpoint records, or an empty one for None."""
        datasets = weights.training_data if weights else []
        classes = weights.card.class_names if weights and weights.card and not datasets else None
        return cls(datasets, classes or (), is_allowed)

    def extended(self, record: DatasetRecord) -> "History":
        """Returns a history that starts with `record`, without the records that it duplicates."""
        earlier = [other for other in self.datasets if not _covers(record, other)]
        return dataclasses.replace(self, datasets=[record, *earlier])

    def trained_on(self, dataset: Any) -> np.ndarray | None:
        """Returns a mask of the training images in `dataset`, or None if that cannot be known.

        Raises:
            UserError: if an old checkpoint leaves it in doubt, unless `is_allowed` is set.
        """
        if isinstance(dataset, ImageDataset):
            self._require_record(dataset)
        records = [record for record in self.datasets if record.digests is not None or record.root]
        if not records or (digests := content_digests(dataset)) is None:
            return None
        mask = np.zeros(len(digests), bool)
        for record in records:
            if record.digests is not None:
                mask |= np.isin(digests, decode_hashes(record.digests))
                if isinstance(dataset, ImageDataset) and _names_identify_images(dataset, record):
                    mask |= _mask_by_name(dataset, record)
            elif (earlier := _mask_from_old_record(dataset, digests, record)) is not None:
                mask |= earlier
            else:
                require(self.is_allowed, self._cannot_tell(dataset))
                return None
        return mask

    def in_trained_groups(self, dataset: Any) -> np.ndarray | None:
        """Returns a mask of the images whose group has a training image anywhere in the root.

        The result is None if there are no groups. It is also None for a dataset's own validation
        split, which is scored as its authors divided it.
        """
        if not (isinstance(dataset, ImageDataset) and len(groups := dataset.catalog.groups)):
            return None
        if (
            not _is_holdout_or_whole_root(dataset)
            or (mask := self.trained_on(every_row(dataset))) is None
        ):
            return None
        return np.isin(groups[dataset.rows], groups[mask])

    def _require_record(self, dataset: ImageDataset) -> None:
        """Refuses a hold-out or whole root that unrecorded training may have included."""
        has_same_classes = set(self.unrecorded_classes) & set(dataset.catalog.classes)
        is_doubtful = has_same_classes and _is_holdout_or_whole_root(dataset)
        require(self.is_allowed or not is_doubtful, self._cannot_tell(dataset))

    def _cannot_tell(self, dataset: Any) -> str:
        return (
            f"{getattr(dataset, 'root', 'The dataset')} may hold images that the model was trained "
            "on, and its weights are from an earlier release, which did not record enough to tell "
            "which. Use the run's checkpoint, with its dataset as it was then. If you know that "
            "the images to score are new to the model, as the hold-out (split val) is while files "
            f"keep their names, set {self.key}=true."
        )


def _covers(record: DatasetRecord, other: DatasetRecord) -> bool:
    """Whether `record` describes the same training images as `other`."""
    if other.digests is None:
        return other.fingerprint == record.fingerprint and other.samples == record.samples
    return (other.digests, other.names) == (record.digests, record.names)


def _is_holdout_or_whole_root(dataset: ImageDataset) -> bool:
    """Whether `dataset` is a hold-out, a fold or a whole root, and not a published split."""
    is_divided = dataset.split == "val" and dataset.partition.divides(dataset.catalog)
    return is_divided or dataset.split == "all"


def _names_identify_images(dataset: ImageDataset, record: DatasetRecord) -> bool:
    """Whether files with the recorded names are the recorded images, even if re-encoded."""
    return record.names is not None and identity.is_copy(every_row(dataset), record)


def _mask_by_name(dataset: ImageDataset, record: DatasetRecord) -> np.ndarray:
    """Returns a mask of the training images, judged by their names.

    `dataset` must be a part of the recorded dataset, or of a copy of it.
    """
    if record.names is not None:
        return np.isin(identity.name_hashes(dataset), decode_hashes(record.names))
    ungrouped = dataclasses.replace(dataset.catalog, groups=np.empty(0, np.uint64))
    try:
        mask = Partition(record.holdout, keep_copies=True).select(ungrouped, record.split)[1]
    except UserError:  # the training split is gone
        return np.zeros(len(dataset), bool)
    return mask[dataset.rows]


def _mask_from_old_record(
    dataset: Any, digests: np.ndarray, record: DatasetRecord
) -> np.ndarray | None:
    """Does the work of `trained_on` for a record of release 0.1 or 0.2, which has no digests.

    Such a record has at most the images' names and a few samples. The result is None if the dataset
    may hold training images that cannot be identified.
    """
    is_image_dataset = isinstance(dataset, ImageDataset)
    original = _open_original(
        record, dataset.root if is_image_dataset else None, getattr(dataset, "opener", None)
    )
    if original and not record.samples:  # release 0.1 took none
        record = dataclasses.replace(record, samples=identity.take_samples(original))
    if is_image_dataset:
        if _has_recorded_names(whole := every_row(dataset), record):
            return _mask_by_name(dataset, record) | _mask_by_content(digests, whole, record)
        if dataset.fingerprint() == record.fingerprint and identity.holds_samples(dataset, record):
            return np.ones(len(dataset), bool)
        if not original and _is_holdout_or_whole_root(dataset) and _resembles(whole, record):
            return None
    return _mask_by_content(digests, original, record) if original else np.zeros(len(digests), bool)


def _has_recorded_names(whole: ImageDataset, record: DatasetRecord) -> bool:
    """Whether a root holds the recorded images under their recorded names.

    Being at the recorded path is not enough, because files may have been renamed.
    """
    if identity.is_copy(whole, record):
        return True
    return whole.catalog.fingerprint == record.catalog and identity.is_recorded(whole, record)


def _mask_by_content(digests: np.ndarray, whole: ImageDataset, record: DatasetRecord) -> np.ndarray:
    """Returns a mask of the `digests` that belong to training images of the root `whole`."""
    training = content_digests(select_images(whole, _mask_by_name(whole, record)))
    assert training is not None
    return np.isin(digests, training[training != 0])


def _open_original(
    record: DatasetRecord, near: str | None, opener: DatasetOpener | None
) -> ImageDataset | None:
    """Opens the recorded root, if it still exists and its images still have their names.

    `near` is the root being scored. It helps to find a root of which only a digest is recorded.
    """
    root = record.root
    if root and is_digest(root):
        root = near and _find_root(root, near)
    # A checkpoint must not make us fetch from a URL outside the root that the user gave.
    if not root or (is_url(root) and not (near and is_within(root, near))):
        return None
    with contextlib.suppress(UserError):
        original = identity.open_recorded(root, record, opener)
        if _has_recorded_names(original, record):
            return original
    return None


def _find_root(digest: str, near: str) -> str | None:
    """Finds the root whose path has this digest, among the parents and children of `near`."""
    if is_url(near):
        candidates = [near[:end] for end, letter in enumerate(near) if letter == "/"]
    else:
        folder = os.path.realpath(near if os.path.isdir(near) else os.path.dirname(near))
        candidates = [folder, *map(str, Path(folder).parents)]
        with contextlib.suppress(OSError):
            candidates += [os.path.join(folder, name) for name in os.listdir(folder)]
    return next((root for root in candidates if name_digest(root) == digest), None)


def _resembles(whole: ImageDataset, record: DatasetRecord) -> bool:
    """Whether a root holds a sampled training image under any name.

    If the record has no samples, a root resembles it by having its path or about its size.
    """
    if checksums := {sample.checksum for sample in record.samples} - {None}:
        for index in range(len(whole)):
            with contextlib.suppress(OSError):
                if zlib.crc32(whole.read(index)) in checksums:
                    return True
        return False
    size, expected = np.count_nonzero(_mask_by_name(whole, record)), record.size or 0
    is_as_large = abs(size - expected) <= _SIZE_TOLERANCE * expected
    return bool(is_as_large) or identity.is_recorded_place(whole.root, record)
