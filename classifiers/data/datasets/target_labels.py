"""The labels of a dataset with numbers, several outputs, or 0/1 labels that are partly unknown.

They are floats, images x targets: a class number, a 0 or 1, or a number. NaN means unknown.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from classifiers.checkpoint import Target
from classifiers.checkpoint.card import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from classifiers.data.index.catalog import Catalog
from classifiers.data.tables.cells import as_flag
from classifiers.utils.errors import UserError, require, some_of

_KINDS = {SINGLE_LABEL: "classes", MULTI_LABEL: "0s and 1s", REGRESSION: "numbers"}


def fit_targets(catalog: Catalog, available: np.ndarray, trained: np.ndarray) -> list[Target]:
    """Returns the catalog's targets, with their training classes and statistics.

    Args:
        available: the labels of the training split before any hold-out. They give the classes, so
            that all folds have the same ones.
        trained: the labels of the images that are trained on.
    """
    targets = []
    for target, column in zip(catalog.targets, catalog.values.T):
        if target.task == SINGLE_LABEL:
            used = np.unique(_known(column[available])).astype(int).tolist()
            classes = tuple(target.classes[n] for n in used)
            target = dataclasses.replace(target, classes=classes or target.classes)
        elif target.task == REGRESSION and len(values := _known(column[trained])):
            target = dataclasses.replace(
                Target.for_numbers(target.name, values),
                is_whole=not (_known(column[available]) % 1).any(),
                lowest=float(values.min()),
                highest=float(values.max()),
            )
        targets.append(target)
    return targets


def require_learnable(targets: Sequence[Target], labels: np.ndarray, root: str) -> None:
    """Refuses training labels in which a column of classes or numbers does not vary."""
    for target, column in zip(targets, labels.T):
        count = len(np.unique(_known(column)))
        require(
            count >= (1 if target.task == MULTI_LABEL else 2),
            f"The training images of {root} have {'only one' if count else 'no known'} value in "
            f"the column {target.name!r}, so there is nothing to learn from it. Leave it out, or "
            "add labels.",
        )


def labels_for(catalog: Catalog, labels: np.ndarray, targets: Sequence[Target]) -> np.ndarray:
    """Returns the values of the catalog's `labels` as the model's `targets` number them.

    Raises:
        UserError: if a target has no column of its name and kind, or lacks one of its classes.
    """
    position = {target.name: n for n, target in enumerate(catalog.targets)}
    values = np.empty((len(labels), len(targets)), np.float32)
    for n, target in enumerate(targets):
        require(
            target.name in position,
            f"The model predicts {target.name!r}, but the labels of {catalog.base} are the columns "
            f"{some_of(map(repr, position))}. Give the column that title, and name it in "
            "label_column or number_column.",
        )
        column = catalog.values[labels, position[target.name]]
        values[:, n] = _converted(column, catalog.targets[position[target.name]], target)
    return values


def _converted(column: np.ndarray, own: Target, target: Target) -> np.ndarray:
    """A few rows of classes, such as 0, 1 and 2, may look like a 0/1 column."""
    number: dict[object, int] = {name: n for n, name in enumerate(target.classes)}
    names: Sequence[object] = own.classes
    if (own.task, target.task) == (MULTI_LABEL, SINGLE_LABEL):
        names, number = (False, True), {as_flag(name): n for n, name in enumerate(target.classes)}
    elif own.task != target.task:
        raise UserError(
            f"The model predicts {_KINDS[target.task]} for the column {target.name!r}, but the "
            f"data has {_KINDS[own.task]} there. Name number columns in number_column, and the "
            "others in label_column."
        )
    elif target.task != SINGLE_LABEL:
        return column
    used = np.unique(_known(column)).astype(int).tolist()
    unknown = [names[n] for n in used if names[n] not in number]
    require(
        not unknown,
        f"The evaluation data has classes in the column {target.name!r} that the model does not: "
        f"{some_of(map(repr, unknown))}. Its classes are {some_of(map(repr, target.classes))}. "
        "Rename or remove those, or train on them.",
    )
    new_number = np.array([*(number.get(name, np.nan) for name in names), np.nan])
    return new_number[np.nan_to_num(column, nan=-1).astype(int)]


def flags_for(
    catalog: Catalog, labels: np.ndarray, positions: np.ndarray, width: int
) -> np.ndarray:
    """Returns the 0/1 values of the catalog's `labels`, with each column moved to its position.

    A column whose position is -1 is dropped, and a position that no column takes is unknown. The
    result is in bytes, as for any multi-label data, unless some of it is unknown.
    """
    table = np.full((len(catalog.values), width), np.nan, np.float32)
    table[:, positions[positions >= 0]] = catalog.values[:, positions >= 0]
    flags = table[labels]
    return flags if np.isnan(flags).any() else flags.astype(np.uint8)


def logit_members(labels: np.ndarray, targets: Sequence[Target]) -> np.ndarray:
    """Returns a mask, images x logits, of each class's images. For a number, it has the known."""
    masks = []
    for target, column in zip(targets, labels.T):
        if target.task == REGRESSION:
            masks.append(~np.isnan(column)[:, None])
        else:
            masks.append(
                column[:, None] == (np.arange(len(target.classes)) if target.classes else 1)
            )
    return np.concatenate(masks, 1)


def strata(
    labels: np.ndarray, targets: Sequence[Target], bin_size: int, max_bins: int
) -> np.ndarray:
    """Returns a stratum for each image and target, or -1 for unknown. No two targets share one.

    A class, a 0 and a 1 are each a stratum. A number's range is cut at its quantiles, into at most
    `max_bins` strata of at least `bin_size` images. Equal numbers stay together.
    """
    result, start = np.full(labels.shape, -1), 0
    for n, (target, column) in enumerate(zip(targets, labels.T)):
        values = column[is_known := ~np.isnan(column)]
        if target.task == REGRESSION and len(values):
            bins = min(max(len(values) // bin_size, 1), max_bins)
            values = np.sort(values).searchsorted(values) * bins // len(values)
        result[is_known, n] = start + values
        start = max(start, result[:, n].max(initial=-1) + 1)
    return result


def rarest_strata(labels: np.ndarray, targets: Sequence[Target], bins: int = 10) -> np.ndarray:
    """Returns the rarest stratum of each image, for balanced sampling.

    A number's range is cut into `bins` of equal width. The outermost 1% at each end join the bin
    beside them, so that a lone outlier does not fill a tenth of every batch.
    """
    binned = np.array(labels, float)
    for target, column in zip(targets, binned.T):
        if target.task == REGRESSION and len(known := _known(column)):
            low, high = np.quantile(known, [0.01, 0.99], method="nearest")
            column[:] = np.floor((column - low) * bins / (high - low or 1)).clip(0, bins - 1)
    as_classes = [Target(target.name, "single_label") for target in targets]
    numbers = strata(binned, as_classes, 1, 1)
    sizes = np.append(np.bincount(numbers[numbers >= 0]), len(labels) + 1)  # -1 is never rarest
    return numbers[np.arange(len(labels)), sizes[numbers].argmin(1)] + 1


def _known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]
