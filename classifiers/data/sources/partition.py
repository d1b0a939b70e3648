"""Which of a catalog's images train and which validate: given splits, the hold-out, and folds.

All of it goes by the labels as they were listed, so that no correction moves an image.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from classifiers.data.sources.catalog import SPLITS, TEST, TRAIN, VAL, Catalog, split_named
from classifiers.errors import UserError, require

DEFAULT_HOLDOUT = 0.2


@dataclass(frozen=True)
class Partition:
    """`folds` divide the training images, and take the place of the hold-out."""

    holdout: float = DEFAULT_HOLDOUT
    folds: int | None = None
    fold: int | None = None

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
        """Whether we choose the validation images, rather than the dataset."""
        return bool(self.folds) or catalog.is_unsplit

    def describe(self, catalog: Catalog) -> str:
        name = f"the {self.holdout:.0%} hold-out"
        name = f"fold {self.fold or 0} of {self.folds}" if self.folds else name
        return f"{name}, by group" if len(catalog.groups) else name

    def splits(self, catalog: Catalog) -> np.ndarray:
        """The split of each row. Beside a fold, the dataset's own validation images are `TEST`."""
        if self.folds:
            splits = np.where(catalog.splits == TRAIN, np.uint8(TRAIN), np.uint8(TEST))
            rows = np.flatnonzero(catalog.splits == TRAIN)
            splits[rows[_assign_folds(catalog, rows, self.folds) == (self.fold or 0)]] = VAL
            return splits
        if catalog.is_unsplit:
            return _held_out(catalog, self.holdout) * np.uint8(VAL)
        return catalog.splits

    def select(self, catalog: Catalog, name: str) -> tuple[str, np.ndarray]:
        """The split that `name` stands for in this catalog, and a mask of its rows."""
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
            "or set dataloader.test.dataset.root.",
        )
        raise UserError(catalog.problems.get("val") or f"{catalog.base} has no {name} split.")


def _pairs(catalog: Catalog, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each class of each of the catalog's `labels`: its position in them, and the class."""
    positions = np.arange(len(labels), dtype=np.int32)
    if (sets := catalog.label_sets) is None:
        return positions, labels
    sizes = np.array(list(map(len, sets)))
    counts = sizes[labels]
    shifts = np.repeat(sizes.cumsum()[labels] - counts.cumsum(), counts)
    classes = np.fromiter(chain.from_iterable(sets), np.int32)
    return np.repeat(positions, counts), classes[np.arange(len(shifts)) + shifts]


def _held_out(catalog: Catalog, share: float) -> np.ndarray:
    """A mask of about `share` of the units (images, or groups), which adding files does not change.

    Tiny classes excepted: each keeps an image for training, and gives one up if it has three.
    """
    if not share:
        return np.zeros(len(catalog), bool)
    draws, unit_of_row = catalog.draws, None
    units, classes = _pairs(catalog, catalog.labels)
    if len(catalog.groups):
        hashes, unit_of_row = np.unique(catalog.groups, return_inverse=True)
        draws, order = hashes >> np.uint64(32), np.argsort(unit_of_row[units], kind="stable")
        units, classes = unit_of_row[units][order], classes[order]
    mask = draws < share * 2**32
    sizes = np.bincount(classes)
    held = np.bincount(classes[mask[units]], minlength=len(sizes))

    def content(unit: np.ndarray) -> np.ndarray:
        start, end = (units.searchsorted(unit, side) for side in ("left", "right"))
        return np.bincount(classes[start:end], minlength=len(sizes))

    for label in np.flatnonzero((held == sizes) & (sizes > 0)):
        if held[label] == sizes[label]:  # still: a unit may have several classes
            own = units[classes == label]
            mask[unit := own[draws[own].argmax()]] = False
            held -= content(unit)
    for label in np.flatnonzero((held == 0) & (sizes >= 3)):
        own = np.unique(units[classes == label])
        for unit in own[draws[own].argsort(kind="stable")] if not held[label] else ():
            if ((after := held + content(unit)) < sizes)[sizes > 0].all():
                mask[unit], held = True, after
                break
    return mask if unit_of_row is None else mask[unit_of_row]


def _assign_folds(catalog: Catalog, rows: np.ndarray, folds: int) -> np.ndarray:
    """The fold of each of `rows`. Rows of one group, or of one name, stay together."""
    is_grouped = len(catalog.groups) > 0
    keys, labels = (catalog.groups if is_grouped else catalog.draws)[rows], catalog.labels[rows]
    _, unit_of_row, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    require(
        len(sizes) >= folds,
        f"{catalog.base} has {len(sizes)} {'groups of ' * is_grouped}training images, too few for "
        f"folds={folds}.",
    )
    fold_of_unit = np.full(len(sizes), -1)
    if not is_grouped:  # images with the same labels are dealt out, as far as whole rounds go
        alone = np.flatnonzero(sizes[unit_of_row] == 1)
        alone = alone[np.lexsort((unit_of_row[alone], labels[alone]))]
        counts, own = np.bincount(labels[alone]), labels[alone]
        turns = np.arange(len(alone)) - (counts.cumsum() - counts)[own]
        is_dealt = turns < counts[own] // folds * folds
        fold_of_unit[unit_of_row[alone[is_dealt]]] = turns[is_dealt] % folds
    positions, classes = _pairs(catalog, labels)
    _fill_folds(fold_of_unit, sizes, unit_of_row[positions], classes, folds)
    return fold_of_unit[unit_of_row]


def _fill_folds(
    fold_of_unit: np.ndarray, sizes: np.ndarray, units: np.ndarray, classes: np.ndarray, folds: int
) -> None:
    """Gives each unit that has no fold yet the one that most lacks its classes, or the smallest.

    Those that hold the largest share of a class choose first. The arithmetic is in whole numbers,
    so that every machine makes the same folds.
    """
    weights = 2**32 // np.bincount(classes, minlength=1).clip(1)
    is_open = fold_of_unit[units] < 0
    pairs, counts = np.unique(units[is_open] * len(weights) + classes[is_open], return_counts=True)
    owners, labels = np.divmod(pairs, len(weights))
    shares = counts * weights[labels]
    largest, last_class = np.zeros((2, len(sizes)), np.int64)
    np.maximum.at(largest, owners, shares)
    np.maximum.at(last_class, owners, labels)
    order = np.lexsort((-sizes, last_class, -largest))
    bounds = owners.searchsorted(np.arange(len(sizes) + 1))
    filled, totals = np.zeros((folds, len(weights)), np.int64), np.zeros(folds, np.int64)
    for unit in order[fold_of_unit[order] < 0].tolist():
        own = slice(bounds[unit], bounds[unit + 1])
        fold = fold_of_unit[unit] = np.lexsort((totals, filled[:, labels[own]] @ shares[own]))[0]
        filled[fold, labels[own]] += counts[own]
        totals[fold] += sizes[unit]
