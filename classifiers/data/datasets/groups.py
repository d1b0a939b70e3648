"""Finds groups of images that must stay together, such as those of one patient or video."""

import os

import numpy as np

from classifiers.data.index.catalog import Catalog, group_hash
from classifiers.data.index.names import class_name
from classifiers.data.index.patterns import PathPattern
from classifiers.utils.errors import require, some_of


def groups_by_pattern(catalog: Catalog, root: str, pattern: str) -> np.ndarray:
    """Returns a hash of each image's group, which `pattern` finds in the image's path.

    The group is the pattern's first capture group, or the whole match if it has none.
    """
    find_group = PathPattern("group_pattern", pattern).find
    root = os.path.join(root, "")
    base = os.path.join(catalog.base, "")
    wrapper = base.removeprefix(root) if base.startswith(root) else ""
    groups, unmatched = np.empty(len(catalog), np.uint64), []
    for row in range(len(catalog)):
        path = class_name(os.path.join(wrapper, os.fsdecode(catalog.name(row))).removeprefix(root))
        if group := find_group(path):
            groups[row] = group_hash(group)
        else:
            unmatched.append(path)
    require(
        not unmatched,
        f"group_pattern {pattern} finds no group in {some_of(unmatched, 3)}. It is searched in "
        "each image's path below the root, and must match them all.",
    )
    return groups


def divided_groups(groups: np.ndarray, is_training: np.ndarray) -> list[list[int]]:
    """Lists the image positions of each group that has both training and other images."""
    divided = np.intersect1d(groups[is_training], groups[~is_training])
    members: dict[int, list[int]] = {}
    for position in np.flatnonzero(np.isin(groups, divided)).tolist():
        members.setdefault(groups.item(position), []).append(position)
    return list(members.values())
