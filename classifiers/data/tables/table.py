"""Reading the rows of a table: paths with their labels, splits and groups."""

import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, TRAIN, VAL, split_in_name, split_named
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import (
    ROUND_TITLES,
    Labels,
    NoLabels,
    RowLabels,
    as_flag,
    as_mark,
    is_header,
    is_image_name,
    is_minus_one,
    is_sign_or_flag,
    title_key,
    whole_numbers,
)
from classifiers.data.tables.column_sample import GroupColumn
from classifiers.data.tables.columns import Columns, Proposal, propose_columns
from classifiers.data.tables.flag_columns import FlagColumns, column_titles
from classifiers.data.tables.label_cells import LabelCells, check_cell_length
from classifiers.data.tables.sheet import Sheet, TableSource, count_values, read_sheet
from classifiers.data.tables.target_columns import TargetCells
from classifiers.utils.errors import UserError, require

_DOUBTFUL = ("na", "<na>", "null", "-", "?")  # as the name of a class
_SAMPLE_ROWS = 50_000


class Row(NamedTuple):
    line: int
    path: str
    labels: Labels | None  # None where the table does not say, which is not "no label"
    split: int | None
    group: str | None
    fault: str  # what is wrong with the labels. It matters only if the row names an image
    group_cells: tuple[str, ...] = ()  # one for each of `Table.group_columns`
    cells: tuple[str, ...] = ()  # the text under each of `Table.titles`
    unknown: Labels = ()  # the 0/1 columns that say neither yes nor no

    @property
    def label(self) -> str:
        return ";".join(self.labels or ())


class Table(NamedTuple):
    file: str
    rows: list[Row]
    split: int | None  # the split that its name or its folder mentions
    has_header: bool  # whether a header names the columns of paths and labels
    is_plain: bool  # see `Proposal`
    has_sets: bool  # whether its form allows any number of labels in a row
    classes: Labels  # the titles of 0/1 columns
    keys: dict[str, Any]  # the keys that would read it in the same way
    warnings: list[str]
    group_columns: tuple[GroupColumn, ...] = ()  # that look like groups, where none is stated
    doubts: tuple[Ambiguous, ...] = ()  # to be raised if the table is used
    label_map: LabelMap = LabelMap()  # still to be applied to the rows' labels and to `classes`
    mapped_cells: Labels = ()  # the blanks and 0/1 cells that `label_map` has settled
    titles: Labels = ()  # of the columns that hold the labels
    has_targets: bool = False  # numbers or several outputs, to be read from the rows' `cells`
    numbers: tuple[int, ...] = ()  # the positions in `titles` of the number columns
    is_round: bool = False  # whether it has the columns that `classifiers suggest` writes


def parse_table(text: TableSource, options: ReadOptions) -> Table:
    """Reads a table of labels. Columns that `options` leaves open are detected."""
    sheet = read_sheet(text, options)
    return table_of(sheet, propose_columns(sheet, options), options.label_map)


def sample_table(text: TableSource, options: ReadOptions) -> Table:
    """An even sample of a long table's rows. Refuses a table with too many classes."""
    step = text.num_lines // _SAMPLE_ROWS | 1  # odd, so that rows which alternate are all seen
    sheet = read_sheet(text, options, step)
    sample = table_of(sheet, proposal := propose_columns(sheet, options), options.label_map)
    is_varied = 2 * len({row.labels for row in sample.rows}) > len(sample.rows)
    is_rearranged = sheet.separator == " " and sheet.titles  # its words may have moved
    label = proposal.columns.label
    if is_varied and isinstance(label, int) and not (sample.has_sets or is_rearranged):
        title = bool(sheet.titles)
        count = count_values(text, sheet.separator, label, limits.MAX_CLASSES + title)
        limits.check_classes(text.file, count - title)
    return sample


def table_of(sheet: Sheet, proposal: Proposal, label_map: LabelMap | None = None) -> Table:
    file, columns, label_map = sheet.file, proposal.columns, label_map or LabelMap()
    doubts = sheet.doubts + proposal.doubts
    positions = columns.label if isinstance(columns.label, tuple) else (columns.label,)
    reader: FlagColumns | LabelCells | TargetCells
    if columns.has_targets:
        reader = TargetCells(sheet, positions)
    elif isinstance(columns.label, tuple):
        reader = FlagColumns(sheet, columns.path, columns.label, label_map)
        doubts += reader.doubts
    else:
        reader = LabelCells(sheet, columns.label, columns.separator, columns.has_lists, label_map)
    try:
        rows = _read_rows(sheet, columns, reader.read)
    except UserError as error:
        if proposal.is_plain or isinstance(error, limits.OverLimit):
            raise
        raise NoLabels(str(error)) from error
    return Table(
        file,
        rows,
        split_in_name(os.path.basename(file)),
        is_header(sheet.titles),
        proposal.is_plain,
        bool(reader.classes or columns.has_lists or columns.separator),
        reader.classes,
        proposal.keys,
        list(sheet.warnings),
        columns.possible_groups,
        tuple(doubts),
        label_map,
        reader.mapped_cells,
        column_titles(sheet, positions),
        columns.has_targets,
        tuple(map(positions.index, columns.numbers)),
        tuple(sheet.titles) == ROUND_TITLES,
    )


def _read_rows(
    sheet: Sheet, columns: Columns, read_labels: Callable[[list[str]], RowLabels]
) -> list[Row]:
    path, label, split, group = columns[:4]
    splits = () if split is None else (split, *columns.more_splits)
    width = 1 + max(path, *splits, group or 0, *(label if isinstance(label, tuple) else [label]))
    possible_groups = [column.position for column in columns.possible_groups]
    width = max([width, *(position + 1 for position in possible_groups)])
    read_split = _split_reader(sheet, splits)
    titled = len(sheet.titles) if is_header(sheet.titles) or isinstance(label, tuple) else None
    rows = []
    for number, cells in sheet.lines:
        if len(cells) < width:
            cells = cells + [""] * (width - len(cells))
        check_cell_length(sheet.file, cells[path])
        if titled and any(cells[titled:]) and is_image_name(cells[path]):
            raise UserError(
                f"{sheet.file}, line {number} has more cells than the header. Quote text that "
                f"contains {sheet.separator!r}."
            )
        labels, fault, label_cells, unknown = read_labels(cells)
        if labels and "\n" in "".join(labels):
            raise UserError(
                f"{sheet.file}, line {number}: the label spans lines. Is a quote left open?"
            )
        code = None if split is None else read_split(*(cells[n] for n in splits))
        if split is not None and code is None:
            require(
                not (is_image_name(cells[path]) or (labels and cells[split])),
                f"{sheet.file}, line {number}: the split is {cells[split]!r}, but must be train, "
                "val or test.",
            )
        stated_group = None if group is None else group_name(cells[group])
        group_cells = tuple([group_name(cells[position]) for position in possible_groups])
        image = cells[path].replace("\\", "/")
        rows.append(
            Row(number, image, labels, code, stated_group, fault, group_cells, label_cells, unknown)
        )
    return rows if isinstance(label, tuple) else with_whole_numbers(rows)


def group_name(cell: str) -> str:
    """Removes the ".0" that pandas adds to whole numbers in a column with blanks."""
    return cell[:-2] if cell.endswith(".0") and cell[-3:-2].isdecimal() else cell


def _split_reader(sheet: Sheet, columns: tuple[int, ...]) -> Callable[..., int | None]:
    """Returns a function from cells to a split. Among flags such as `is_train`, the
    first set wins."""
    meanings = [_meaning_of_flags(title_key(sheet.title(n))) for n in columns]

    @functools.cache
    def read(*cells: str) -> int | None:
        if as_mark(cells[0]) is None or not meanings[0]:
            return split_named(cells[0])
        marked = (meaning[1] for meaning, cell in zip(meanings, cells) if as_mark(cell))
        return next(marked, max(meaning[0] for meaning in meanings))

    return read


def _meaning_of_flags(title: str) -> tuple[int, ...]:
    """The splits that 0 and 1 stand for, if the title says."""
    if re.search("train.*(val|test)|split", title):  # `train_test` does not say which is 1
        return ()
    words = {"train": (VAL, TRAIN), "val": (TRAIN, VAL), "test": (TRAIN, TEST)}
    return next((pair for word, pair in words.items() if re.match(f"(i[sn])?{word}", title)), ())


def with_whole_numbers(rows: list[Row]) -> list[Row]:
    """Turns the label `3.0` into `3`, if all labels are whole numbers."""
    sets = {row.labels for row in rows if row.labels}
    digits = whole_numbers({name for labels in sets for name in labels})
    if all(name == number for name, number in digits.items()):
        return rows
    renamed = {labels: tuple(sorted({digits[name] for name in labels})) for labels in sets}
    return [row._replace(labels=renamed[row.labels]) if row.labels else row for row in rows]


def check_spelling(table: Table) -> None:
    """Raises `Ambiguous` for the table's doubts, and for labels that may not be classes.

    A label that `label_map` names is settled.
    """
    if table.doubts:
        raise table.doubts[0]
    label_map = table.label_map
    first_line = {name: row.line for row in reversed(table.rows) for name in row.labels or ()}
    names = () if table.classes else sorted(first_line, key=first_line.__getitem__)
    counts = Counter(name for row in table.rows for name in row.labels or ())
    for doubt in doubts_about_names([n for n in names if label_map.key_of(n) is None], counts):
        one, other = doubt.names[0], doubt.names[-1]
        cause = (
            f"{table.file} has the label {one!r} in line {first_line[one]} and {other!r} in line "
            f"{first_line[other]}, which may be one class or two."
            if one != other
            else f"{table.file}, line {first_line[one]}: {one!r} may mean that the image has no "
            "label, or be the name of a class."
        )
        raise Ambiguous(cause, map(label_map.choice, doubt.maps))


class NameDoubt(NamedTuple):
    """Two names that may be one class, or one name that may be no class at all."""

    names: list[str]
    maps: list[dict[str, str | None]]  # the entries of `label_map` for each reading


def doubts_about_names(names: Sequence[str], counts: Mapping[str, int]) -> Iterator[NameDoubt]:
    """Looks at `names`, in their order. `counts` has the number of rows of every label."""
    spellings = defaultdict(list)
    for name in names:
        spellings[_spelling_key(name, counts)].append(name)
    if clashes := [alike for alike in spellings.values() if len(alike) > 1]:
        usual = {name: max(alike, key=counts.__getitem__) for alike in clashes for name in alike}
        merged: dict[str, str | None] = {name: to for name, to in usual.items() if name != to}
        yield NameDoubt(clashes[0][:2], [merged, {name: name for name in usual}])
    if doubtful := [name for name, *_ in spellings.values() if _may_be_no_label(name, counts)]:
        yield NameDoubt(doubtful[:1], [dict.fromkeys(doubtful), {name: name for name in doubtful}])


def _may_be_no_label(label: str, labels: Collection[str]) -> bool:
    """Whether a label may stand for "unknown". It does not beside its opposite, as `-` and `+`."""
    if is_minus_one(label):
        is_scale = any(other != label and other.startswith("-") for other in labels)
        are_signs = all(map(is_sign_or_flag, labels)) and any(map(as_flag, labels))
        return not (is_scale or are_signs)
    return label.lower() in _DOUBTFUL and not (label == "-" and "+" in labels)


def _spelling_key(label: str, labels: Collection[str]) -> str:
    """Labels that differ only in case, spacing, width or the form of a number have the same key."""
    label = unicodedata.normalize("NFKC", label) if len(label) > 1 else label
    if label.endswith(".000") and label[:-4] in labels:
        return label[:-4]
    key = " ".join(label.casefold().rstrip(".").split()) if len(label) > 1 else label
    return key.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", key) else key
