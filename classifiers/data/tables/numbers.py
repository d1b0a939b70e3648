"""Reads numbers as people save them: with decimal commas, thousands separators and units."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.tables.cells import is_unknown
from classifiers.utils.errors import UserError

_MAX_LENGTH = 64  # characters
_AS_ASCII = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")
_CELL = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥₹]?) ?(?P<minus>-?)(?P<digits>[\d.,' ]*\d\.?)"
    r"(?P<exponent>[eE][-+]?\d{1,3})? ?(?P<unit>(?:[^\W\d]|[%‰°$€£¥₹])\D{0,15}[23]?)?"
)
# The digits as they are written with each decimal mark. India groups them as in 1,23,456.
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}


class Written(NamedTuple):
    """A number as a cell has it. `values` has its value under each decimal mark that fits."""

    values: dict[str, float]
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        """Whether the value depends on the decimal mark, as that of `1,250` does."""
        return len(set(self.values.values())) > 1

    @property
    def has_fraction(self) -> bool:
        """With both marks possible, `1.250` has one and `1,250` has none."""
        return not next(iter(self.values.values())).is_integer()


class NotNumbers(UserError):
    """Some cells of a number column cannot be read. The first is `cells[0]`."""

    def __init__(self, reason: str, cells: list[str]) -> None:
        super().__init__(reason)
        self.cells = cells


def as_written(cell: str) -> Written | None:
    """Returns None if the cell is no number."""
    if len(cell) > _MAX_LENGTH or not (match := _CELL.fullmatch(cell.translate(_AS_ASCII))):
        return None
    if match["sign"] and match["minus"]:
        return None
    values = {}
    for mark, form in _DIGITS.items():
        if form.fullmatch(match["digits"]):
            digits = re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".")
            values[mark] = float(
                match["sign"] + match["minus"] + digits + (match["exponent"] or "")
            )
    return Written(values, match["currency"] + (match["unit"] or "")) if values else None


def is_missing_number(cell: str) -> bool:
    """Among numbers, these words cannot be the names of classes."""
    return is_unknown(cell) or cell.lower() in ("none", "-", "--", "\u2013", "\u2014", "?", ".")


def read_numbers(
    cells: Collection[str], decimal_mark: str | None, where: Callable[[str], str]
) -> dict[str, float]:
    """Returns the value of each of a column's distinct cells, leaving out the missing ones.

    Args:
        cells: in the order of the rows.
        decimal_mark: as stated by the user. By default, the cells must show it.
        where: names the place of a cell, for a message.

    Raises:
        NotNumbers: if cells are not numbers, or do not share one unit.
        Ambiguous: if the values depend on a decimal mark that the cells do not show.
    """
    parsed = {cell: as_written(cell) for cell in cells if not is_missing_number(cell)}
    if strays := [cell for cell, number in parsed.items() if number is None]:
        raise NotNumbers("is not a finite number", strays)
    numbers = {cell: number for cell, number in parsed.items() if number}
    _require_one_unit(numbers)
    if decimal_mark and (others := [c for c, n in numbers.items() if decimal_mark not in n.values]):
        raise NotNumbers(f"is not a number with the decimal mark {decimal_mark!r}", others)
    mark = decimal_mark or _find_decimal_mark(numbers, where)
    values = {cell: n.values.get(mark, max(n.values.values())) for cell, n in numbers.items()}
    if huge := [cell for cell, value in values.items() if abs(value) > limits.MAX_NUMBER]:
        raise NotNumbers(f"is past the limit of {limits.MAX_NUMBER:g}", huge)
    return values


def _require_one_unit(numbers: dict[str, Written]) -> None:
    """A lone `1.2k` or `50%` is on another scale than the rest. Zero needs no unit."""
    by_unit: dict[str, list[str]] = {}
    for cell, number in numbers.items():
        if any(number.values.values()):
            by_unit.setdefault(number.unit, []).append(cell)
    if len(by_unit) > 1:
        usual, *rest = sorted(by_unit.values(), key=len, reverse=True)
        others = [cell for cells in rest for cell in cells]
        raise NotNumbers(f"does not have the same unit as {usual[0]!r}", others)


def _find_decimal_mark(numbers: dict[str, Written], where: Callable[[str], str]) -> str:
    ambiguous = [cell for cell, number in numbers.items() if number.is_ambiguous]
    shown = {min(number.values) for number in numbers.values() if len(number.values) == 1}
    if len(shown) == 1 or not ambiguous:
        return min(shown, default=".")
    if not shown and not any("," in cell for cell in ambiguous):
        # A program that pads 1.2 to 1.200 would not write a bare 950, unless it means 1,200.
        is_padded = any(re.search(r"\.\d\d0", cell) for cell in ambiguous)
        others = (number for number in numbers.values() if not number.is_ambiguous)
        if not (is_padded and any(number.values["."] for number in others)):
            return "."
    smaller, larger = sorted(numbers[ambiguous[0]].values.values(), key=abs)
    cause = f"{where(ambiguous[0])} may be {smaller:g} or {larger:.0f}."
    if shown:
        raise UserError(f"{cause} The column has both decimal points and commas. Use only one.")
    raise Ambiguous(cause, [{"decimal_mark": "."}, {"decimal_mark": ","}])
