"""Images that belong together, such as those of one patient, part or video."""

import os
import re

import numpy as np

from classifiers.data.labels import class_name
from classifiers.data.sources.catalog import Catalog, group_hash
from classifiers.errors import UserError, require, some_of


def groups_by_pattern(catalog: Catalog, root: str, pattern: str) -> np.ndarray:
    """`Catalog.groups`, by what the pattern's first group, or else all of it, finds in a path."""
    try:
        regex = re.compile(class_name(pattern))
    except re.error as error:
        raise UserError(f"group_pattern {pattern} is not a regular expression: {error}.") from error
    root = os.path.join(root, "")
    base = os.path.join(catalog.base, "")
    wrapper = base.removeprefix(root) if base.startswith(root) else ""
    groups, unmatched = np.empty(len(catalog), np.uint64), []
    for row in range(len(catalog)):
        path = class_name(os.path.join(wrapper, os.fsdecode(catalog.name(row))).removeprefix(root))
        if (match := regex.search(path)) and (group := match[min(regex.groups, 1)]):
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
    """The positions of the images of each group that is both in training and out of it."""
    divided = np.intersect1d(groups[is_training], groups[~is_training])
    members: dict[int, list[int]] = {}
    for position in np.flatnonzero(np.isin(groups, divided)).tolist():
        members.setdefault(groups.item(position), []).append(position)
    return list(members.values())
