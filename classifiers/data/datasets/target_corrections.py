"""The cells of a corrections file, for a dataset of numbers, outputs or unknown labels."""

import math
import re
from collections.abc import Iterator

import numpy as np

from classifiers.checkpoint import Target
from classifiers.checkpoint.card import MULTI_LABEL, REGRESSION
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.label_map import column_key
from classifiers.data.tables.cells import NO_LABEL, as_flag
from classifiers.data.tables.numbers import read_numbers
from classifiers.runtime.results import LABEL_SEPARATOR
from classifiers.utils.errors import UserError, require, some_of, suggestion


def values_cell(catalog: Catalog, label: int) -> str:
    """Returns a number such as `2.5`, or each column's value as in `kind=rust;severity=2;age=`."""
    texts = list(map(_text, catalog.targets, catalog.values[label].tolist()))
    if [target.task for target in catalog.targets] == [REGRESSION]:
        return texts[0]
    return LABEL_SEPARATOR.join(column_key(t.name, text) for t, text in zip(catalog.targets, texts))


def _text(target: Target, value: float) -> str:
    if math.isnan(value):
        return ""
    return target.classes[int(value)] if target.classes else repr(value).removesuffix(".0")


def changes_in(catalog: Catalog, cell: str, before: np.ndarray, where: str) -> dict[int, float]:
    """Returns the new value of each target that a cell changes, by the target's position.

    With only 0/1 columns, the cell may also list the labels that are 1. The others then become 0,
    unless they were unknown in `before`.
    """
    targets = catalog.targets
    position = {target.name: n for n, target in enumerate(targets)}
    if len(targets) == 1 and not catalog.has_only_flags:
        return {0: _value(targets[0], cell.removeprefix(column_key(targets[0].name, "")), where)}
    changes: dict[int, float] = {}
    is_list = False
    for part in _parts(catalog, cell):
        names = [part[: mark.start()].strip() for mark in re.finditer("=", part)]
        if catalog.has_only_flags and part.strip() in ("", *position):
            is_list = True
            changes |= {position[part.strip()]: 1.0} if part.strip() else {}
        elif known := [name for name in names if name in position]:
            text = part.lstrip().removeprefix(known[-1]).lstrip()[1:]
            changes[position[known[-1]]] = _value(targets[position[known[-1]]], text, where)
        else:
            raise UserError(
                f"{where}: {part!r} names none of the dataset's columns ({some_of(position)}). "
                f"Write each correction as column=value, with {LABEL_SEPARATOR!r} between them."
                + suggestion(part.partition("=")[0], position)
            )
    known_before = np.flatnonzero(~np.isnan(before)).tolist() if is_list else []
    return dict.fromkeys(known_before, 0.0) | changes


def _parts(catalog: Catalog, cell: str) -> Iterator[str]:
    """Splits a cell at the separators, apart from those within a title or a class's name."""
    names = [name for target in catalog.targets for name in (target.name, *target.classes)]
    whole = sorted((name for name in names if LABEL_SEPARATOR in name), key=len, reverse=True)
    start = 0
    for match in re.finditer("|".join(map(re.escape, [*whole, LABEL_SEPARATOR])), cell):
        if match[0] == LABEL_SEPARATOR:
            yield cell[start : match.start()]
            start = match.end()
    if cell[start:].strip():
        yield cell[start:]


def _value(target: Target, text: str, where: str) -> float:
    if (text := text.strip()) in target.classes:
        return float(target.classes.index(text))
    if NO_LABEL.fullmatch(text):
        return math.nan
    if target.task == REGRESSION:
        is_plain = "," not in text  # as this program writes numbers
        try:
            return read_numbers([text], "." if is_plain else None, repr).get(text, math.nan)
        except UserError:
            raise UserError(
                f"{where}: {target.name!r} takes a number such as 1250.5, not {text!r}."
            ) from None
    require(
        target.task == MULTI_LABEL,
        f"{where}: {text!r} is not a class of the column {target.name!r}, and corrections choose "
        f"among those ({some_of(target.classes)}).{suggestion(text, target.classes)}",
    )
    require(as_flag(text) is not None, f"{where}: {target.name!r} takes 0 or 1, not {text!r}.")
    return float(bool(as_flag(text)))
