"""Judges by its cells whether a column of labels holds numbers, 0s and 1s, or classes."""

import enum
import re
from collections import Counter
from collections.abc import Mapping

from classifiers.data.index.label_map import LabelMap
from classifiers.data.tables.cells import is_sign_or_flag, is_unknown
from classifiers.data.tables.column_sample import ColumnSample
from classifiers.data.tables.numbers import as_written, is_missing_number
from classifiers.data.tables.other_columns import ENOUGH_ROWS

_MANY_VALUES = 20
_JUDGED_CELLS = 2000
_QUANTITY = re.compile(
    r"(?i)(.*[\W_])?(age|price|weight|mass|count|score|length|area|percent(age)?|temperature|bmi)"
    r"([\W_].*)?"
)


class Numbers(enum.Enum):
    """Whether a column holds numbers to predict."""

    YES = enum.auto()
    NO = enum.auto()
    PERHAPS = enum.auto()


def holds_numbers(sample: ColumnSample, column: int, label_map: LabelMap | None = None) -> Numbers:
    """Many distinct fractions are measurements. A few, as in 0, 0.33, 0.67 and 1, are classes."""
    filled = sample.filled(column)
    cells = filled[:: len(filled) // _JUDGED_CELLS | 1]
    cells = [cell for cell in cells if not is_missing_number(cell)]
    cells = [cell for cell in cells if not label_map or label_map.key_of(cell) is None]
    numbers = {cell: number for cell in set(cells) if (number := as_written(cell))}
    if 10 * sum(cell in numbers for cell in cells) < 9 * len(cells):
        return Numbers.NO
    if len({number.unit for number in numbers.values()}) > 2:  # names, such as `1.5 litre bottle`
        return Numbers.NO
    fractions = [cell for cell, number in numbers.items() if number.has_fraction]
    if len(fractions) < ENOUGH_ROWS:
        is_quantity = _QUANTITY.fullmatch(sample.sheet.title(column)[:100])
        return Numbers.PERHAPS if is_quantity and len(numbers) >= _MANY_VALUES else Numbers.NO
    pairs = [cell.split(",") for cell in fractions if re.fullmatch(r"\d+,(0|[1-9]\d*)", cell)]
    if len(pairs) == len(fractions):  # `3,7` may be the classes 3 and 7
        if all(int(one) < int(other) for one, other in pairs):
            return Numbers.NO
        if all(one != other for one, other in pairs) and {b for _, b in pairs} <= set(numbers):
            return Numbers.PERHAPS
    # Codes have leading zeros, as in `003.1`, or tell `1.1` from `1.10`.
    are_codes = any(re.match(r"0\d", cell) or f"{cell}0" in numbers for cell in fractions)
    is_varied = 2 * len(fractions) > len(cells)
    is_clear = is_varied or (len(fractions) >= _MANY_VALUES and not are_codes)
    return Numbers.YES if is_clear else Numbers.PERHAPS


def is_numeric(sample: ColumnSample, column: int) -> bool:
    """Whether a column could be predicted as a number, and is more than a 0/1 column."""
    cells = {cell for cell in sample.columns[column] if not is_missing_number(cell)}
    return len(cells) > 2 and all(map(as_written, cells)) and not sample.holds_flags(column)


def are_flags(counts: Counter[str], renamed: Mapping[str, str | None]) -> bool:
    """Whether a column that the user has named holds yes/no values, and not classes.

    A rare stray value is more likely a mistake than a class, unless `label_map` names it.

    Args:
        counts: how many rows have each cell.
        renamed: the cells that `label_map` replaces.
    """
    if not all(name is None or is_sign_or_flag(name) for name in renamed.values()):
        return False
    known = {cell: n for cell, n in counts.items() if cell in renamed or not is_unknown(cell)}
    strays = sum(n for cell, n in known.items() if not (cell in renamed or is_sign_or_flag(cell)))
    return strays <= min(max(1, sum(known.values()) // 100), sum(known.values()) - strays)
