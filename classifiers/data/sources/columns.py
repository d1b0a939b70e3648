"""Proposing which columns of a table mean what, as far as the keys leave it open."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from classifiers.data.labels import class_name
from classifiers.data.sources.catalog import TRAIN, split_named
from classifiers.data.sources.cells import (
    LABEL_TITLES,
    NUMBER,
    PATH_PLURALS,
    PATH_TITLES,
    SAMPLE,
    NoLabels,
    as_flag,
    as_list,
    as_mark,
    is_header,
    is_image_name,
    is_quoted_list,
    title_key,
)
from classifiers.data.sources.options import Column, ReadOptions, format_keys
from classifiers.data.sources.sheet import Sheet
from classifiers.errors import UserError, some_of, suggestion

_SPLIT_TITLES = ("split", "set", "subset", "partition", "dataset", "phase", "usage", "isvalid")
_SPLIT_WORD = r"(train(ing)?|val(id(ation)?)?|test(ing)?)(image|img|set)?"
_SPLIT_FLAG = re.compile(f"is{_SPLIT_WORD}")
_GROUP_TITLE = re.compile(
    r"(group|patient|subject|person|participant|individual|animal|case|study|series|exam|lesion"
    r"|slide|specimen|part|batch|lot|video|clip|sequence|session|site|user)"
    r"(id|uid|no|nr|num|number|name|code)?|pid"
)
_NO_LABEL_TITLES = ("", "unnamed0", "index", "id", "imageid", "width", "height")
_SEPARATORS = (";", "|", ",")


class Columns(NamedTuple):
    """All that it takes to read a sheet."""

    path: int
    label: int | tuple[int, ...]  # several are 0/1 columns
    split: int | None = None
    group: int | None = None
    separator: str | None = None  # between the labels in a cell
    has_lists: bool = False  # cells such as ['a', 'b']
    more_splits: tuple[int, ...] = ()  # such as `is_test`, beside a `split` that is `is_train`


class Proposal(NamedTuple):
    columns: Columns
    keys: dict[str, Any]  # that state the same
    is_plain: bool  # whether the labels are the column that a header names, or the only other one
    warnings: list[str]


class MissingColumn(NoLabels):
    """The table has labels, but not the stated column of splits or groups."""


class _Sample:
    """Rows from all over a sheet, by column."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.keys = sheet, list(map(title_key, sheet.titles))
        rows = [cells for _, cells in sheet.lines[:: max(1, len(sheet.lines) // SAMPLE)]]
        self.width = max(len(self.keys), *map(len, rows))
        self.keys += [""] * (self.width - len(self.keys))
        self.columns = [[row[n] if n < len(row) else "" for row in rows] for n in range(self.width)]

    def titled(self, titles: Sequence[str]) -> list[int]:
        return [n for title in titles for n, key in enumerate(self.keys) if key == title]

    def mostly(self, column: int, test: Callable[[str], object]) -> bool:
        return 2 * sum(map(bool, map(test, self.columns[column]))) > len(self.columns[column])

    def values(self, column: int) -> set[str]:
        """Of the whole sheet."""
        return {cells[column] for _, cells in self.sheet.lines if column < len(cells)} - {""}

    def holds_flags(self, column: int, read: Callable[[str], bool | None] = as_flag) -> bool:
        """A few stray words are faults, to be named by their line. Other numbers are not."""
        cells = [cell for cell in self.columns[column] if cell]
        cells = cells[:-1] if len(cells) > 2 else cells  # the last may be a total
        strays = [cell for cell in cells if read(cell) is None]
        return 2 * len(strays) < len(cells) and not any(map(NUMBER.fullmatch, strays))

    def holds_splits(self, column: int) -> bool:
        cells = {cell.lower() for cell in self.columns[column]}
        is_word = "dev" in cells and TRAIN not in map(split_named, cells)
        return not is_word and self.mostly(column, lambda cell: split_named(cell) is not None)

    def marks_a_split(self, column: int, title: re.Pattern[str] | str = _SPLIT_FLAG) -> bool:
        return bool(re.fullmatch(title, self.keys[column])) and self.holds_flags(column, as_mark)

    def looks_like_group(self, column: int) -> bool:
        return bool(_GROUP_TITLE.fullmatch(self.keys[column])) and not self.holds_flags(column)

    def name(self, column: int) -> Column:
        """As a key states it."""
        title = self.sheet.title(column)
        is_clear = self.sheet.titles.count(title) == 1 and title.isprintable() and "$" not in title
        return title if title and is_clear else column

    def find(self, key: str, column: Column) -> int:
        file, titles = self.sheet.file, list(map(class_name, self.sheet.titles))
        error = NoLabels if key in ("path_column", "label_column") else MissingColumn
        if isinstance(column, str):
            found = [n for n, title in enumerate(titles) if title == class_name(column)]
            found = found or self.titled([title_key(column) or column])
            if len(found) > 1:
                raise error(f"{file} has {column!r} twice. Give a position: {key}={found[0]}.")
            if found:
                return found[0]
        if str(column).isdecimal() and int(column) < self.width:
            return int(column)
        has = f"the columns {some_of(map(repr, titles), 12)}" if titles else "no header"
        raise error(
            f"{format_keys({key: column})} is no column of {file}, which has {has}. Positions go "
            f"from 0 to {self.width - 1}.{suggestion(str(column), titles)}"
        )


def find_column(sheet: Sheet, key: str, column: Column) -> int:
    """The position of the column that a key states."""
    return _Sample(sheet).find(key, column)


def propose_columns(sheet: Sheet, options: ReadOptions) -> Proposal:
    sample = _Sample(sheet)
    warnings: list[str] = []
    stated = {key: sample.find(key, column) for key, column in options.columns()}
    taken = [sample.find(key, column) for key, column in options.columns()]
    free = [n for n in range(sample.width) if n not in taken]
    path = stated["path_column"] if "path_column" in stated else _find_path(sample, free)
    others = [n for n in range(sample.width) if n != path and any(sample.columns[n])]
    plain = _plain_labels(sample, others)

    label: int | tuple[int, ...]
    if isinstance(options.label_column, tuple):
        label = tuple(sample.find("label_column", column) for column in options.label_column)
    elif "label_column" in stated:
        label = stated["label_column"]
    else:
        label = _find_labels(sample, [n for n in free if n != path], plain)
    labels = label if isinstance(label, tuple) else (label,)
    if path in labels or len(set(labels)) < len(labels):
        raise NoLabels(f"{sheet.file}: label_column names the paths, or names a column twice.")
    unused = [n for n in free if n != path and n not in labels]
    split = stated["split_column"] if "split_column" in stated else _find_split(sample, unused)
    more = tuple(n for n in unused if n != split and sample.marks_a_split(n))
    columns = Columns(path, label, split, stated.get("group_column"), more_splits=more)

    if isinstance(label, int):
        columns = _with_cell_form(sample, columns, label, options, warnings)
    elif options.label_separator:
        raise NoLabels(f"{sheet.file} has 0/1 columns, which have no use for label_separator.")
    warnings += _passed_over(sample, columns, unused)
    keys = {
        "path_column": sample.name(path),
        "label_column": sample.name(label) if isinstance(label, int) else _names(sample, label),
        "split_column": None if split is None else sample.name(split),
        "label_separator": columns.separator,
        "encoding": sheet.encoding,
    }
    if sheet.is_joined:  # a position would choose one of the words
        keys["label_column"] = None
    return Proposal(columns, keys, plain[:1] == [label], warnings)


def _passed_over(sample: _Sample, columns: Columns, unused: list[int]) -> Iterator[str]:
    """Notices of what looks like groups, splits or further labels, and is not read."""
    sheet = sample.sheet
    for n in unused:
        notice = f"{sheet.file}: the column {sheet.title(n)!r} is not used."
        is_group = columns.group is None and sample.looks_like_group(n)
        if is_group and 1 < len(sample.values(n)) < len(sheet.lines):
            key = _key("group_column", sample.name(n))
            yield f"{notice} To keep its groups together in a hold-out or fold, set {key}."
        if columns.split is None and sample.marks_a_split(n, f"(in)?{_SPLIT_WORD}"):
            yield f"{notice} If it marks a split, set {_key('split_column', sample.name(n))}."
    if columns.label == (width := len(sheet.titles) or sample.width) - 1:
        rows = ((n, cells) for n, cells in sheet.lines if len(cells) > width)
        if long := [n for n, cells in rows if any(cells[width:])]:
            yield (
                f"{sheet.file}: what follows the label is not used, in the lines {some_of(long)}. "
                f"Quote text that contains {sheet.separator!r}."
            )


def _key(key: str, value: Any) -> str:
    return format_keys({key: value})


def _names(sample: _Sample, columns: Sequence[int]) -> list[Column]:
    return list(map(sample.name, columns))


def _find_path(sample: _Sample, free: list[int]) -> int:
    titled = [n for n in sample.titled(PATH_TITLES + PATH_PLURALS) if n in free]
    every = (*titled, *range(sample.width))
    with_images = [n for n in every if sample.mostly(n, is_image_name)]
    after_row_names = [n for n in free if sample.keys[n]] if sample.sheet.titles else []
    return (with_images or titled or after_row_names or free or [0])[0]


def _plain_labels(sample: _Sample, others: list[int]) -> list[int]:
    """The columns that a header names as labels, or else the only one that is left for them."""
    if is_header(sample.sheet.titles):
        return sample.titled(LABEL_TITLES)
    labels = [n for n in others if not sample.holds_splits(n)]
    # A class may be called "train", but not all of them.
    labels = labels or [n for n in others if None in map(split_named, sample.columns[n][1:])]
    return labels if len(labels) == 1 and sample.titled(LABEL_TITLES) in ([], labels) else []


def _find_labels(sample: _Sample, free: list[int], plain: list[int]) -> int | tuple[int, ...]:
    sheet = sample.sheet
    if titled := [n for n in plain or sample.titled(LABEL_TITLES) if n in free]:
        for other in titled[1:]:
            _refuse_rivals(sample, titled[0], other, UserError if plain else NoLabels)
        return titled[0]
    rest = [n for n in free if any(sample.columns[n]) and not sample.holds_splits(n)]
    if sheet.titles:
        rest = [n for n in rest if not _is_bookkeeping(sample, n)] or rest
    if len(rest) == 1:
        return rest[0]
    flags = [n for n in rest if sample.holds_flags(n)]
    lists = [n for n in rest if sample.mostly(n, lambda cell: cell == "[]" or is_quoted_list(cell))]
    # A column in which nothing repeats holds names or notes.
    rivals = [n for n in rest if len(sample.values(n)) < len(sheet.lines) and n not in flags]
    if len(lists) == 1:
        return lists[0]
    if len(flags) > 1 and not rivals and all(map(sheet.title, flags)):
        return tuple(flags)
    if not rest:
        raise NoLabels(
            f"{sheet.file} has no labels. Give it a header line that names `path` and `label`, or "
            "name the column, as in label_column=1."
        )
    choices = [
        f"{_key('label_column', sample.name(n))} (such as {max(sample.columns[n][:3], key=len)!r})"
        for n in rest
        if n not in flags or len(flags) < 3
    ]
    if len(flags) > 1:
        choices.insert(0, f"{_key('label_column', _names(sample, flags))} (0/1 columns)")
    if sheet.separator == " " and not sheet.titles:
        choices.append("label_separator=' ' (all are labels)")
    raise NoLabels(
        f"{sheet.file} has several columns that could be the label. Choose one of "
        f"{some_of(choices, 8)}."
    )


def _is_bookkeeping(sample: _Sample, column: int) -> bool:
    key = sample.keys[column]
    has_title = column < len(sample.sheet.titles) and (key or not column)
    is_number = has_title and key in _NO_LABEL_TITLES and sample.mostly(column, NUMBER.fullmatch)
    is_split = key == "split" or _SPLIT_FLAG.fullmatch(key)
    return bool(is_number or is_split or sample.looks_like_group(column))


def _refuse_rivals(sample: _Sample, one: int, other: int, error: type[UserError]) -> None:
    lines, keys = sample.sheet.lines, sample.keys
    pairs = {(cells[one], cells[other]) for _, cells in lines if len(cells) > max(one, other)}
    agree = len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})
    if not (agree or keys[one] == "label" != keys[other]):
        choices = " or ".join(_key("label_column", name) for name in _names(sample, [one, other]))
        raise error(
            f"{sample.sheet.file} has the columns {keys[one]!r} and {keys[other]!r}, which group "
            f"the images differently. Choose {choices}."
        )


def _find_split(sample: _Sample, unused: list[int]) -> int | None:
    splits = [n for n in unused if sample.keys[n] not in LABEL_TITLES and sample.holds_splits(n)]
    # A column titled "dataset" may hold anything, but one titled "split" must hold splits.
    splits += [n for n in sample.titled(("split", "isvalid")) if n in unused]
    splits.sort(key=lambda n: sample.keys[n] not in _SPLIT_TITLES)
    flags = [n for n in unused if sample.marks_a_split(n)]
    flags.sort(key=lambda n: "train" not in sample.keys[n])
    return next(iter(splits + flags), None)


def _with_cell_form(
    sample: _Sample, columns: Columns, label: int, options: ReadOptions, warnings: list[str]
) -> Columns:
    """Whether a cell is one label, a list, or labels with a separator between them."""
    cells = sample.values(label)
    lists = [items for items in map(as_list, cells) if items is not None]
    are_single = all(len(items) == 1 for items in lists)
    # `[0-9]` is a name, and with multi_label=false so is `[0, 9]`.
    has_lists = any(map(is_quoted_list, cells)) or (
        sample.mostly(label, lambda cell: not cell or as_list(cell) is not None) and not are_single
    )
    if has_lists and (options.multi_label is not False or are_single):
        return columns._replace(has_lists=True)
    if options.label_separator or options.multi_label is False:
        return columns._replace(separator=options.label_separator)
    if sample.keys[label] == "predictionstring" or not (separator := _find_separator(cells)):
        return columns
    if options.multi_label and separator != " ":
        return columns._replace(separator=separator)
    example = min(cell for cell in cells if separator in cell)
    warnings.append(
        f"{sample.sheet.file}: {example!r} is taken as one label. If it is several, set "
        f"{_key('label_separator', separator)}; if not, multi_label=false."
    )
    return columns


def _find_separator(cells: Collection[str]) -> str | None:
    counts = Counter(mark for mark in _SEPARATORS for cell in cells if mark in cell)
    if counts:
        return counts.most_common(1)[0][0]
    # Spaces are common within names. Between labels, they join words that occur otherwise too.
    several = [cell.split() for cell in cells if " " in cell]
    words = {word for cell in cells for word in cell.split()}
    recur = len(words) < len(cells) or any(
        all(word in cells or word.isdecimal() for word in own) for own in several
    )
    return " " if several and recur else None
