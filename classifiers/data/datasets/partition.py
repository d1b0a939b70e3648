"""Divides a catalog into training and validation images: by its splits, a hold-out or folds.

The division uses the labels from before any corrections, so that correcting a label never moves an
image to the other side.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from classifiers.data.datasets.identical_files import KEEP_COPIES, has_copy, join_copies
from classifiers.data.datasets.target_labels import strata
from classifiers.data.index.catalog import SPLITS, TEST, TRAIN, VAL, Catalog, split_named
from classifiers.utils.errors import UserError, require

DEFAULT_HOLDOUT = 0.2
# The parts of a number's range that count as classes: their least size, and their greatest number.
_HOLDOUT_BINS = 10, 10
_MAX_FOLD_BINS = 20


@dataclass(frozen=True)
class Partition:
    """The rule that assigns each image of a catalog to a split.

    Attributes:
        holdout: the share that is held out for validation, if the dataset has no splits.
        folds: the number of cross-validation folds. They divide the training images, and replace
            the hold-out.
        fold: which of the folds is used for validation.
        keep_copies: allow identical files on both sides. By default they stay on one side, if the
            catalog has digests to find them by.
    """

    holdout: float = DEFAULT_HOLDOUT
    folds: int | None = None
    fold: int | None = None
    keep_copies: bool = False

    def __post_init__(self) -> None:
        holdout, folds, fold = self.holdout, self.folds, self.fold
        require(0 <= holdout < 1, f"holdout is a share, from 0 to below 1, not {holdout}.")
        if folds is None:
            require(fold is None, f"fold={fold} needs the number of parts, such as folds=5.")
        else:
            require(folds >= 2, f"folds must be 2 or more, not {folds}.")
            require(
                0 <= (fold or 0) < folds,
                f"With folds={folds}, fold must be from 0 to {folds - 1}, not {fold}.",
            )

    def divides(self, catalog: Catalog) -> bool:
        """Whether this rule chooses the validation images, instead of the dataset's own splits."""
        return bool(self.folds) or catalog.is_unsplit

    def needs_digests(self, catalog: Catalog, name: str) -> bool:
        """Whether the split `name` depends on which files are identical."""
        if self.keep_copies or name == "all":
            return False
        if self.divides(catalog):
            return bool(self.folds or self.holdout)
        return split_named(name) == TRAIN and bool(catalog.splits.any())

    def _digests(self, catalog: Catalog) -> np.ndarray:
        return catalog.digests[:0] if self.keep_copies else catalog.digests

    def describe(self, catalog: Catalog) -> str:
        """Names the validation part for the user, such as "fold 0 of 5, by group"."""
        name = f"the {self.holdout:.0%} hold-out"
        name = f"fold {self.fold or 0} of {self.folds}" if self.folds else name
        return f"{name}, by group" if len(catalog.groups) else name

    def splits(self, catalog: Catalog) -> np.ndarray:
        """Returns the split of each row.

        With folds, the dataset's own validation images count as `TEST`.
        """
        if self.folds:
            splits = np.where(catalog.splits == TRAIN, np.uint8(TRAIN), np.uint8(TEST))
            rows = np.flatnonzero(catalog.splits == TRAIN)
            folds = _assign_folds(catalog, rows, self.folds, self._digests(catalog))
            splits[rows[folds == (self.fold or 0)]] = VAL
            return splits
        if catalog.is_unsplit:
            return _held_out(catalog, self.holdout, self._digests(catalog)) * np.uint8(VAL)
        return catalog.splits

    def select(self, catalog: Catalog, name: str) -> tuple[str, np.ndarray]:
        """Returns the name of the split that `name` resolves to, and a mask of its rows.

        Raises:
            UserError: if that split is missing, empty or unusable.
        """
        if name == "all":
            return name, np.ones(len(catalog), bool)
        wanted = split_named(name)
        if wanted is None:
            raise UserError(f"split must be train, val, test or all, not {name!r}.")
        if self.folds and wanted == TEST and catalog.splits.any():
            return "test", Partition().select(catalog, name)[1]
        if problem := catalog.problems.get("train" if self.folds else SPLITS[wanted]):
            raise UserError(problem)
        splits = self.splits(catalog)
        for split in [wanted] if wanted == TRAIN else [wanted, VAL, TEST]:
            if (mask := splits == split).any():
                return SPLITS[split], mask
        require(
            not catalog.is_unsplit,
            f"{catalog.base} has no validation split, and {self.describe(catalog)} of its "
            f"{len(catalog)} images is empty. Add images, raise dataloader.train.dataset.holdout, "
            f"or set dataloader.test.dataset.root.{_why_few(catalog, self._digests(catalog))}",
        )
        raise UserError(catalog.problems.get("val") or f"{catalog.base} has no {name} split.")


def _why_few(catalog: Catalog, digests: np.ndarray) -> str:
    """Explains, for an error message, what keeps images together and which keys change that."""
    text = ""
    if len(catalog.groups):
        column = catalog.chosen.get("group_column")
        origin = "" if column is None else f" by the column {column!r}"
        text += (
            f" The images are in {len(np.unique(catalog.groups)):,} group(s){origin}. A group is "
            "never divided, and each class keeps one for training. If a group's images are "
            "independent, set dataloader.train.dataset.group_column=false."
        )
    if count := int(has_copy(digests).sum()):
        text += (
            f" {count:,} of the images have identical copies, which stay on one side. "
            f"{KEEP_COPIES} divides them too."
        )
    return text


def _image_class_pairs(
    catalog: Catalog, labels: np.ndarray, bins: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Expands `labels` into (image position, class) pairs, returned as two arrays.

    A multi-label image gives one pair for each of its classes. With targets, an image gives one for
    each known value, and `bins` says how `strata` cuts the range of a number.
    """
    if catalog.targets:
        classes = strata(catalog.values[labels], catalog.targets, *bins)
        return np.nonzero(classes >= 0)[0], classes[classes >= 0]
    positions = np.arange(len(labels), dtype=np.int32)
    if (sets := catalog.label_sets) is None:
        return positions, labels
    sizes = np.array(list(map(len, sets)))
    counts = sizes[labels]
    shifts = np.repeat(sizes.cumsum()[labels] - counts.cumsum(), counts)
    classes = np.fromiter(chain.from_iterable(sets), np.int32)
    return np.repeat(positions, counts), classes[np.arange(len(shifts)) + shifts]


def _held_out(catalog: Catalog, share: float, digests: np.ndarray) -> np.ndarray:
    """Returns a mask of the held-out rows, which make up about `share` of the units.

    A unit is an image with its identical copies, or a group with all groups that share a file with
    it. A hash of its name decides its side, so adding other files does not move it. Tiny classes
    are the exception: each keeps at least one image for training, and holds one out if it has three
    or more.
    """
    if not share:
        return np.zeros(len(catalog), bool)
    draws, unit_of_row = catalog.draws, None
    units, classes = _image_class_pairs(catalog, catalog.labels, _HOLDOUT_BINS)
    if len(catalog.groups):
        hashes, unit_of_row = np.unique(join_copies(catalog.groups, digests), return_inverse=True)
        draws = hashes >> np.uint64(32)
    elif len(copies := np.flatnonzero(has_copy(digests))):
        draws, unit_of_row = draws.copy(), np.arange(len(catalog))
        draws[copies] = join_copies(draws[copies], digests[copies])
        _, first, numbers = np.unique(draws[copies], return_index=True, return_inverse=True)
        unit_of_row[copies] = copies[first][numbers]
    if unit_of_row is not None:
        order = np.argsort(unit_of_row[units], kind="stable")
        units, classes = unit_of_row[units][order], classes[order]
    mask = draws < share * 2**32
    sizes = np.bincount(classes)
    held = np.bincount(classes[mask[units]], minlength=len(sizes))

    def class_counts(unit: np.ndarray) -> np.ndarray:
        start, end = (units.searchsorted(unit, side) for side in ("left", "right"))
        return np.bincount(classes[start:end], minlength=len(sizes))

    for label in np.flatnonzero((held == sizes) & (sizes > 0)):
        if held[label] == sizes[label]:  # an earlier turn may have changed this
            class_units = units[classes == label]
            mask[unit := class_units[draws[class_units].argmax()]] = False
            held -= class_counts(unit)
    for label in np.flatnonzero((held == 0) & (sizes >= 3)):
        class_units = np.unique(units[classes == label])
        for unit in (
            class_units[draws[class_units].argsort(kind="stable")] if not held[label] else ()
        ):
            if ((after := held + class_counts(unit)) < sizes)[sizes > 0].all():
                mask[unit], held = True, after
                break
    return mask if unit_of_row is None else mask[unit_of_row]


def _assign_folds(
    catalog: Catalog, rows: np.ndarray, folds: int, digests: np.ndarray
) -> np.ndarray:
    """Returns the fold of each of `rows`. Rows with the same group, name or content share one."""
    is_grouped = len(catalog.groups) > 0
    keys, labels = (catalog.groups if is_grouped else catalog.draws)[rows], catalog.labels[rows]
    keys = join_copies(keys, digests[rows]) if len(digests) else keys
    _, unit_of_row, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(sizes) < folds:
        raise UserError(
            f"{catalog.base} has {len(sizes)} {'groups of ' * is_grouped}training images, too few "
            f"for folds={folds}.{_why_few(catalog, digests)}"
        )
    fold_of_unit = np.full(len(sizes), -1)
    if not is_grouped:  # deal out each label's images in turn, in complete rounds only
        alone = np.flatnonzero(sizes[unit_of_row] == 1)
        alone = alone[np.lexsort((unit_of_row[alone], labels[alone]))]
        counts, alone_labels = np.bincount(labels[alone]), labels[alone]
        turns = np.arange(len(alone)) - (counts.cumsum() - counts)[alone_labels]
        is_dealt = turns < counts[alone_labels] // folds * folds
        fold_of_unit[unit_of_row[alone[is_dealt]]] = turns[is_dealt] % folds
    positions, classes = _image_class_pairs(catalog, labels, (folds, _MAX_FOLD_BINS))
    _fill_folds(fold_of_unit, sizes, unit_of_row[positions], classes, folds)
    return fold_of_unit[unit_of_row]


def _fill_folds(
    fold_of_unit: np.ndarray, sizes: np.ndarray, units: np.ndarray, classes: np.ndarray, folds: int
) -> None:
    """Assigns each unit that has no fold yet to the fold that has the least of its classes.

    Ties go to the smallest fold. Units that hold the largest share of a class are placed first. The
    arithmetic uses integers, so that every machine makes the same folds.
    """
    weights = 2**32 // np.bincount(classes, minlength=1).clip(1)
    is_unassigned = fold_of_unit[units] < 0
    pairs, counts = np.unique(
        units[is_unassigned] * len(weights) + classes[is_unassigned], return_counts=True
    )
    owners, labels = np.divmod(pairs, len(weights))
    shares = counts * weights[labels]
    largest, last_class = np.zeros((2, len(sizes)), np.int64)
    np.maximum.at(largest, owners, shares)
    np.maximum.at(last_class, owners, labels)
    order = np.lexsort((-sizes, last_class, -largest))
    bounds = owners.searchsorted(np.arange(len(sizes) + 1))
    filled, totals = np.zeros((folds, len(weights)), np.int64), np.zeros(folds, np.int64)
    for unit in order[fold_of_unit[order] < 0].tolist():
        unit_pairs = slice(bounds[unit], bounds[unit + 1])
        fold = fold_of_unit[unit] = np.lexsort(
            (totals, filled[:, labels[unit_pairs]] @ shares[unit_pairs])
        )[0]
        filled[fold, labels[unit_pairs]] += counts[unit_pairs]
        totals[fold] += sizes[unit]
