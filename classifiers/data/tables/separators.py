"""Whether a cell such as `desert,trees` is one label or several, judged by the whole column."""

import enum
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from classifiers.data.tables.cells import SAMPLE, without_brackets

_MARKS = (";", "|", ",")
_RARE = 0.2  # up to this share of names may have a part in common by chance, as in ImageNet
_ENOUGH_COMBINATIONS = 5  # fewer may be names, such as `apple pie` beside `apple` and `pie`
_MAX_WORDS = 20  # of a cell that are tried, which bounds the time that a long one takes
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


class Verdict(enum.Enum):
    ONE = enum.auto()
    SEVERAL = enum.auto()
    UNCLEAR = enum.auto()


class Separator(NamedTuple):
    """A mark that occurs in a column's cells, and what it does there."""

    mark: str
    verdict: Verdict


def find_separator(cells: Collection[str]) -> Separator | None:
    """Judges a column by its distinct cells. None if they have no mark that could join labels."""
    marks = [mark for mark in _MARKS if any(mark in cell for cell in cells)]
    marks.sort(key=lambda mark: -sum(mark in cell for cell in cells))
    found = [Separator(mark, _judge_mark(cells, mark)) for mark in marks]
    if not found and any(" " in cell for cell in cells):
        return Separator(" ", _judge_spaces(cells))
    # In `tench, Tinca tinca|goldfish, Carassius auratus`, the commoner mark is part of the names.
    found.sort(key=lambda each: (each.verdict is Verdict.ONE, each.mark == ","))
    if len(found) > 1 and _joins_labels(_all_parts(cells, found[0].mark), found[1].mark):
        return Separator(found[0].mark, Verdict.UNCLEAR)  # the rows use different marks
    return next(iter(found), None)


def _all_parts(cells: Collection[str], mark: str) -> set[str]:
    return {part for cell in cells for part in _parts(cell, mark)}


def _joins_labels(cells: Collection[str], mark: str) -> bool:
    return any(mark in cell for cell in cells) and _judge_mark(cells, mark) is Verdict.SEVERAL


def _parts(cell: str, mark: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, without_brackets(cell).split(mark))))


def _judge_mark(cells: Collection[str], mark: str) -> Verdict:
    """Labels also occur alone or in other combinations. The parts of a name do not."""
    marked = [cell for cell in cells if mark in cell]
    if all(mark not in re.sub(r"(?<=.)\([^()]*\)", "", cell) for cell in marked):
        return Verdict.ONE  # as in `cat (small, black)`
    if mark == "," and all(_DECIMAL_COMMA.fullmatch(c) or _THOUSANDS.fullmatch(c) for c in marked):
        has_padding = any(re.search(r",0\d", cell) for cell in marked)
        is_number = has_padding or all(cell.endswith(",0") for cell in cells)
        return Verdict.ONE if is_number else Verdict.UNCLEAR

    combinations = {_parts(cell, mark) for cell in cells}
    if not (joined := [parts for parts in combinations if len(parts) > 1]):
        return Verdict.UNCLEAR
    counts = Counter(part for parts in combinations for part in set(parts))
    with_shared = sum(any(counts[part] > 1 for part in parts) for parts in joined)
    # Only a comma and a space are usual within a name, so they need more evidence.
    is_prose = mark == "," and all(", " in cell for cell in marked)
    if with_shared <= _RARE * len(joined):
        return Verdict.ONE if is_prose else Verdict.UNCLEAR
    if _are_fields(combinations):
        return Verdict.UNCLEAR
    # In `Pepper,_bell_healthy` and `Pepper,_bell_spotted`, only one of the parts recurs.
    all_shared = sum(all(counts[part] > 1 for part in parts) for parts in joined)
    return Verdict.SEVERAL if 2 * all_shared > len(joined) else Verdict.UNCLEAR


def _are_fields(combinations: Collection[tuple[str, ...]]) -> bool:
    """Whether each part has a fixed place and is never alone, as in `apple, scab`."""
    joined = [parts for parts in combinations if len(parts) > 1]
    places = {(part, place) for parts in joined for place, part in enumerate(parts)}
    are_fixed = len(set(map(len, joined))) == 1 and len(places) == len(dict(places))
    return are_fixed and not any((part,) in combinations for part, _ in places)


def _judge_spaces(cells: Collection[str]) -> Verdict:
    """Spaces are common in names, and so are shared words, as in `ace of clubs`, `ace of hearts`.

    Words are labels if they also stand alone, or if cells grow one word at a time, as
    `clear primary` does to `clear primary water`.
    """
    combinations = {tuple(cell.split()) for cell in cells}
    joined = [words for words in combinations if len(words) > 1]
    vocabulary = {word for words in combinations for word in words}
    of_labels = sum(
        all((word,) in combinations or word.isdecimal() for word in words) for words in joined
    )
    are_few = len(combinations) <= len(vocabulary) and not _are_nested(joined)
    if of_labels <= _RARE * len(joined) and (are_few or _are_fields(combinations)):
        return Verdict.ONE
    if len(joined) < max(_ENOUGH_COMBINATIONS, len(vocabulary) / 2) or _are_fields(combinations):
        return Verdict.UNCLEAR
    grown = sum(
        any(words[:n] + words[n + 1 :] in combinations for n in range(min(len(words), _MAX_WORDS)))
        for words in joined
    )
    has_many = len(combinations) > 2 * len(vocabulary) and len(set(map(len, joined))) > 2
    stand_alone = 2 * of_labels > len(joined) and len(joined) < len(combinations)
    are_labels = stand_alone or (has_many and 2 * grown > len(joined))
    return Verdict.SEVERAL if are_labels else Verdict.UNCLEAR


def _are_nested(joined: list[tuple[str, ...]]) -> bool:
    """Whether many cells have all the words of another one, and more."""
    sets = [set(words) for words in sorted(joined)[:SAMPLE]]
    return sum(any(other < words for other in sets) for words in sets) > _RARE * len(sets)
