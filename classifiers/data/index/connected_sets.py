"""Joining rows into sets by the values that they share, such as a patient or a file's digest."""

from collections.abc import Sequence

import numpy as np


def connected_sets(columns: Sequence[np.ndarray]) -> np.ndarray:
    """A number from 0 for each row, shared by rows that are linked by equal values in any column.

    SciPy has this too, but importing it takes as long as opening a million images.
    """
    firsts = []  # for each column and row, the first row that has the same value
    for column in columns:
        _, first, numbers = np.unique(column, return_index=True, return_inverse=True)
        firsts.append(first[numbers])
    roots = np.arange(len(columns[0]))  # the lowest row that each is known to be linked with
    links = np.stack([np.tile(roots, len(columns)), np.concatenate(firsts)])
    while (links := links[:, roots[links[0]] != roots[links[1]]]).size:
        ends = roots[links]
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
    return np.unique(roots, return_inverse=True)[1]
