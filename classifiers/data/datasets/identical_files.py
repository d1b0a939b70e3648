"""Finds identical files in a dataset, so that none is both trained on and scored."""

import numpy as np

from classifiers.data.index.catalog import LEFT_OUT, TRAIN, Catalog
from classifiers.data.index.connected_sets import connected_sets
from classifiers.utils.errors import require, some_of

KEEP_COPIES = "dataloader.train.dataset.keep_copies=true"
_SCRAMBLER = np.uint32(0x9E3779B1)


def _is_among(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A faster `np.isin` for hashes: a table of low bits rules out most values before sorting."""
    low_bits = np.uint64(2**22 - 1)
    is_possible = np.zeros(2**22, bool)
    is_possible[wanted & low_bits] = True
    mask = is_possible[values & low_bits]
    mask[mask] = np.isin(values[mask], wanted)
    return mask


def has_copy(digests: np.ndarray) -> np.ndarray:
    """Returns a mask of the files whose content occurs more than once."""
    ordered = np.sort(digests[digests != 0])
    return _is_among(digests, ordered[1:][ordered[1:] == ordered[:-1]])


def join_copies(keys: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Merges `keys`, such as group hashes, so that keys which share a file become one key.

    The hold-out consists of the lowest keys. If the lowest key always represented a merged set, far
    too many copies would be held out, so the representative is chosen in a scrambled order.
    """
    if not (is_copy := has_copy(digests)).any():
        return keys
    linked, numbers = np.unique(keys[is_copy], return_inverse=True)
    sets = np.empty(len(linked), np.int64)
    sets[numbers] = connected_sets([numbers, digests[is_copy]])
    order = np.argsort(linked.astype(np.uint32) * _SCRAMBLER, kind="stable")
    leaders = linked[order[np.unique(sets[order], return_index=True)[1]]]
    joined, is_linked = keys.copy(), _is_among(keys, linked)
    joined[is_linked] = leaders[sets[linked.searchsorted(keys[is_linked])]]
    return joined


def copies_of_scored(catalog: Catalog, is_training: np.ndarray) -> np.ndarray:
    """Returns a mask of the training rows that are identical to a validation or test image.

    Raises:
        UserError: if removing them would leave a class without training images.
    """
    digests, labels = catalog.digests, catalog.final_labels
    is_scored = (catalog.splits != TRAIN) & (labels != LEFT_OUT) & (digests != 0)
    is_copy = is_training & _is_among(digests, digests[is_scored])
    if not is_copy.any():
        return is_copy

    def classes_in(mask: np.ndarray) -> set[str]:
        used = np.flatnonzero(np.bincount(labels[mask])).tolist()
        return {name for label in used for name in catalog.class_names(label)}

    is_kept = is_training & ~is_copy
    lost = sorted(classes_in(is_copy) - classes_in(is_kept))
    which = f" of {some_of(map(repr, lost))}" if is_kept.any() else ""
    require(
        is_kept.any() and not lost,
        f"Every training image{which} in {catalog.base} is identical to one of its validation or "
        "test images, so none is left to train on. Add other images, or give only the training "
        "images as the root, to have a part of them held out. `classifiers check` lists the "
        f"copies. {KEEP_COPIES} trains on them all the same.",
    )
    return is_copy
