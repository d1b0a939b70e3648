"""Finding the column, or the 0/1 columns, that hold a table's labels."""

import os
import re
from typing import Any

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, VAL, split_in_name, split_named
from classifiers.data.tables.cells import (
    LABEL_TITLES,
    MAX_CHOICES,
    NoLabels,
    UnclearLabels,
    as_mark,
    is_header,
    is_quoted_list,
)
from classifiers.data.tables.column_kinds import Numbers, holds_numbers, is_numeric
from classifiers.data.tables.column_sample import SPLIT_NAME, ColumnSample
from classifiers.data.tables.group_titles import Level, group_title, is_code, names_a_circumstance
from classifiers.data.tables.other_columns import (
    box_columns,
    holds_ids,
    holds_measurements,
    holds_notes,
    is_bookkeeping,
    numbers_the_rows,
)
from classifiers.utils.errors import some_of

# These count only in a table that has none of `LABEL_TITLES`, and only one of these.
_LIKELY_TITLE = re.compile("dx|diagnosis|choices?|(?!pred|pseudo|has|is|num).+labels?")
# With words such as "cat" below it, such a title names a kind of thing and not an individual.
_KIND_TITLE = re.compile("animal|group|lesion|part|specimen")


def plain_labels(sample: ColumnSample, path: int) -> list[int]:
    """The columns that a header names as labels, or else the only one that is left for them."""
    if is_header(sample.sheet.titles):
        return sample.titled(LABEL_TITLES)
    others = [n for n in range(sample.width) if n != path and any(sample.columns[n])]
    labels = [n for n in others if not sample.holds_splits(n)]
    # A class may be called "train", but not all of them.
    labels = labels or [n for n in others if None in map(split_named, sample.columns[n][1:])]
    if titled := sample.titled(LABEL_TITLES):
        return labels if labels == titled and len(labels) == 1 else []
    if len(labels) == 1:
        return labels
    likely = [n for n in labels if _LIKELY_TITLE.fullmatch(sample.keys[n])]
    return likely if len(likely) == 1 and sum(map(sample.holds_flags, labels)) < 2 else []


def find_labels(
    sample: ColumnSample, path: int, free: list[int], plain: list[int]
) -> int | tuple[int, ...]:
    """Chooses among the `free` columns. Raises `UnclearLabels` unless the choice is clear."""
    sheet = sample.sheet
    if titled := [n for n in sample.titled(LABEL_TITLES) if n in free]:
        for other in titled[1:]:
            _refuse_rivals(sample, titled[0], other, is_table_of_labels=bool(plain))
        return titled[0]
    rest = [n for n in plain if n in free]
    rest = rest or [n for n in free if not sample.is_empty(n) and not sample.holds_splits(n)]
    rest = _candidates(sample, [n for n in rest if not numbers_the_rows(sample, n, path)])
    if len(rest) == 1:
        return rest[0]
    lists = [n for n in rest if sample.mostly(n, lambda cell: cell == "[]" or is_quoted_list(cell))]
    if len(lists) == 1:
        return lists[0]
    flags = [n for n in rest if sample.holds_flags(n)]
    non_flags = sorted(set(rest) - set(flags))
    are_classes = len(flags) > 1 and all(map(sheet.title, flags))
    if are_classes and all(holds_notes(sample, n) for n in non_flags):
        return tuple(flags)

    singles = rest if len(flags) < 3 else non_flags
    choices: list[dict[str, Any]] = [{"label_column": name} for name in sample.names(singles)]
    if len(flags) > 1:
        choices.insert(0, {"label_column": tuple(sample.names(flags))})
    del choices[MAX_CHOICES:]
    measured = [n for n in free if n not in rest and holds_numbers(sample, n) is Numbers.YES]
    choices += _number_choices(sample, measured + non_flags)
    if not sheet.titles:  # all that follows the path may be labels
        choices.append({"label_separator": sheet.separator})
    raise UnclearLabels(
        f"{sheet.file} has several columns that could be the label: "
        f"{some_of(map(repr, sample.names(rest)), 20)}.",
        choices,
    )


def _candidates(sample: ColumnSample, columns: list[int]) -> list[int]:
    """Drops the columns that hold something other than labels. Raises if none is left.

    Measurements count only where no column has classes.
    """
    file, box = sample.sheet.file, box_columns(sample, columns)
    usable = [n for n in columns if n not in box and not is_bookkeeping(sample, n)]
    repeating = [n for n in usable if not (holds_ids(sample, n) or holds_measurements(sample, n))]
    if split_in_name(os.path.basename(file)) in (VAL, TEST):  # it may have one image of each class
        repeating = repeating or usable
    if sum(map(sample.holds_flags, repeating)) == 1:  # only among classes may `train` be one
        repeating = [n for n in repeating if not sample.marks_a_split(n, SPLIT_NAME)]
    if labels := [n for n in repeating if not _is_circumstance(sample, n)]:
        return sorted(labels)
    numbers = [n for n in usable if holds_numbers(sample, n) is Numbers.YES]
    if repeating and not (numbers and None not in map(sample.group_level, repeating)):
        return sorted(repeating)
    if len(numbers) == 1:
        return numbers
    if numbers:
        raise UnclearLabels(
            f"{file} has several columns of numbers that could be predicted: "
            f"{some_of(map(repr, sample.names(numbers)), 20)}.",
            [{"number_column": tuple(sample.names(numbers))}, *_number_choices(sample, numbers)],
        )
    if not columns:
        raise NoLabels(
            f"{file} has no labels. Give it a header line that names `path` and `label`."
        )
    raise UnclearLabels(
        f"{file} has no labels: {some_of(map(repr, sample.names(columns)))} is a column of ids, "
        "measurements, notes or splits. Add a column titled `label`.",
        [{"label_column": name} for name in sample.names(columns[:MAX_CHOICES])]
        + _number_choices(sample, usable),
    )


def _number_choices(sample: ColumnSample, columns: list[int]) -> list[dict[str, Any]]:
    numbers = [n for n in columns if is_numeric(sample, n)][:MAX_CHOICES]
    return [{"number_column": name} for name in sample.names(numbers)]


def _is_circumstance(sample: ColumnSample, column: int) -> bool:
    key = sample.keys[column]
    is_named = names_a_circumstance(key) and not sample.holds_flags(column)
    if _KIND_TITLE.match(key) and sample.mostly(column, lambda c: len(c) > 1 and not is_code(c)):
        is_named = False
    return is_named or sample.group_level(column) is not None


def refuse_split_among_classes(sample: ColumnSample, flags: tuple[int, ...]) -> None:
    """A 0/1 column titled `train` is a class, as in Pascal VOC, if it behaves like the others."""
    rows = [
        [bool(as_mark(cell)) for cell in row] for row in zip(*(sample.columns[n] for n in flags))
    ]
    if all(sum(row) == 1 for row in rows):
        return
    for at, column in enumerate(flags):
        if not sample.marks_a_split(column, SPLIT_NAME):
            continue
        is_rare = 4 * sum(row[at] for row in rows) < len(rows)
        is_needless = all(sum(row) - row[at] == 1 for row in rows)
        if sample.keys[column] != "train" or is_needless or not is_rare:
            raise UnclearLabels(
                f"{sample.sheet.file}: the 0/1 column {sample.sheet.title(column)!r} may mark a "
                "split, or be a class like the others.",
                [{"split_column": sample.name(column)}, {"split_column": False}],
            )


def refuse_identifier(sample: ColumnSample, label: int) -> None:
    """Refuses a column of patients or similar identifiers as the label.

    A model that tells patients apart would score well, but is not what anyone meant to train.
    """
    title, level = group_title(sample.sheet.title(label)), sample.group_level(label)
    if title and level is not None and (level != Level.BATCH or title.has_id_word):
        raise UnclearLabels(
            f"{sample.sheet.file} has no labels: the column {sample.sheet.title(label)!r} says "
            "which images belong together. Add a column titled `label`.",
            [{"label_column": sample.name(label)}],
        )


def _refuse_rivals(sample: ColumnSample, one: int, other: int, is_table_of_labels: bool) -> None:
    lines, keys = sample.sheet.lines, sample.keys
    pairs = {(cells[one], cells[other]) for _, cells in lines if len(cells) > max(one, other)}
    agree = len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})
    if not (agree or keys[one] == "label" != keys[other]):
        error = Ambiguous if is_table_of_labels else UnclearLabels
        raise error(
            f"{sample.sheet.file} has the columns {keys[one]!r} and {keys[other]!r}, which group "
            "the images differently.",
            [{"label_column": name} for name in sample.names([one, other])],
        )
