"""Chooses the sample of a split that `max_images` asks for."""

import numpy as np

from classifiers.data.datasets.identical_files import join_copies
from classifiers.data.index.catalog import Catalog

_MOST_RESERVED = 20  # images of each class that a training sample takes before any others


def sample_split(
    catalog: Catalog, rows: np.ndarray, limit: int, classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Chooses `limit` of the `rows` by a hash of their names, taking groups whole where possible.

    Args:
        classes: each row's class. If given, up to a quarter of the sample is first spread evenly
            over the classes, so that none is lost.

    Returns:
        A mask of the chosen rows, and a mask of those that have no group or copy among the chosen.
    """
    keys = (catalog.groups if len(catalog.groups) else catalog.draws)[rows].astype(np.uint64)
    if len(catalog.digests):
        keys = join_copies(keys, catalog.digests[rows])
    # The hold-out takes the lowest keys, so the order here must be unrelated to theirs.
    order = np.argsort(keys * np.uint64(0x9E3779B97F4A7C15), kind="stable")
    if classes is not None:
        by_class = order[np.argsort(classes[order], kind="stable")]
        place = np.empty(len(rows), np.int64)
        place[by_class] = np.arange(len(rows)) - classes[by_class].searchsorted(classes[by_class])
        reserved = np.clip(limit // (4 * len(np.unique(classes))), 1, _MOST_RESERVED)
        order = order[np.argsort(np.minimum(place[order], reserved), kind="stable")]
    is_chosen = np.zeros(len(rows), bool)
    is_chosen[order[:limit]] = True
    return is_chosen, ~np.isin(keys, keys[is_chosen])
