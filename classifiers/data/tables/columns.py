"""Decides which columns hold a table's paths, labels, splits and groups, where no key says."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, split_named
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.read_options import Column, ReadOptions
from classifiers.data.tables.cells import (
    LABEL_TITLES,
    PATH_PLURALS,
    PATH_TITLES,
    NoLabels,
    as_list,
    as_mark,
    is_blank,
    is_choices,
    is_header,
    is_image_name,
    is_quoted_list,
    is_record,
)
from classifiers.data.tables.column_sample import SPLIT_NAME, ColumnSample, GroupColumn
from classifiers.data.tables.label_columns import (
    find_labels,
    plain_labels,
    refuse_identifier,
    refuse_split_among_classes,
)
from classifiers.data.tables.separators import Verdict, find_separator
from classifiers.data.tables.sheet import Sheet
from classifiers.data.tables.target_columns import are_all_flags, find_numbers

_SPLIT_TITLES = ("split", "set", "subset", "partition", "dataset", "phase", "usage", "isvalid")


class Columns(NamedTuple):
    """The positions of a sheet's columns, and the form of its label cells."""

    path: int
    label: int | tuple[int, ...]  # several are 0/1 columns, unless `has_targets`
    split: int | None = None
    group: int | None = None
    separator: str | None = None  # between the labels in a cell
    has_lists: bool = False  # cells such as ['a', 'b']
    more_splits: tuple[int, ...] = ()  # such as `is_test`, beside a `split` that is `is_train`
    possible_groups: tuple[GroupColumn, ...] = ()  # where `group_column` is left open
    has_targets: bool = False  # whether `label` has numbers, or several outputs
    numbers: tuple[int, ...] = ()  # the columns of `label` that hold numbers


class Proposal(NamedTuple):
    columns: Columns
    keys: dict[str, Any]  # the keys that would select the same columns
    is_plain: bool  # whether the labels are the column that a header names, or the only other one
    doubts: list[Ambiguous]  # to be raised if the table is used


def propose_columns(sheet: Sheet, options: ReadOptions) -> Proposal:
    sample = ColumnSample(sheet)
    if options.label_separator == sheet.separator != " " and _join_last_cells(sample, options):
        sample = ColumnSample(sheet)
    doubts: list[Ambiguous] = []
    stated = {key: sample.find(key, column) for key, column in options.columns()}
    taken = [sample.find(key, column) for key, column in options.columns()]
    free = [n for n in range(sample.width) if n not in taken]
    path = stated["path_column"] if "path_column" in stated else _find_path(sample, free)
    plain = plain_labels(sample, path)
    free = [n for n in free if n != path]
    has_no_split = options.split_column is False
    marks = [] if has_no_split else _split_marks(sample, free, stated.get("split_column"))

    label: int | tuple[int, ...]
    if isinstance(options.label_column, tuple):
        label = tuple(sample.find("label_column", column) for column in options.label_column)
    elif options.names_labels:
        label = stated.get("label_column", ())
    else:
        # A cell with no title, in a table that has a header, is not a column of its own.
        width = len(sheet.titles) if len(sheet.titles) > 1 else sample.width
        candidates = [n for n in free if n not in marks and n < width]
        label = find_labels(sample, path, candidates, plain)
        others = [n for n in free if isinstance(label, tuple) and n not in label]
        lacks_split = options.split_column is None and _find_split(sample, others, marks) is None
        if isinstance(label, tuple) and lacks_split:
            refuse_split_among_classes(sample, label)
        if isinstance(label, int) and options.group_column is not False:
            refuse_identifier(sample, label)
    columns = _with_targets(sample, Columns(path, label), options, doubts)
    label = columns.label
    unused = [n for n in free if n not in _as_tuple(label)]
    split = stated.get("split_column")
    if options.split_column is None:
        split = _find_split(sample, unused, marks)
        doubts += _doubts_about_splits(sample, unused) if split is None else ()
    more = tuple(n for n in unused if n != split and (n in marks or sample.marks_a_split(n)))
    columns = columns._replace(split=split, group=stated.get("group_column"), more_splits=more)
    if options.group_column is None:
        groups = sample.group_columns(n for n in unused if n != split)
        columns = columns._replace(possible_groups=groups)

    if isinstance(label, int):
        doubts += _doubts_about_last_cells(sample, columns, options)
        columns = _with_cell_form(sample, columns, label, options, doubts)
    elif options.label_separator:
        raise NoLabels(f"{sheet.file} has 0/1 columns, which have no use for label_separator.")
    others = [n for n in _as_tuple(label) if n not in columns.numbers]
    keys = {
        "path_column": sample.name(path),
        "label_column": sample.name(label)
        if isinstance(label, int)
        else sample.names(others) or None,
        "number_column": _one_or_all(sample.names(columns.numbers)),
        "split_column": None if split is None else sample.name(split),
        "label_separator": columns.separator,
    }
    if sheet.is_joined:  # a position would choose one of the words
        keys["label_column"] = keys["number_column"] = None
    is_plain = plain[:1] == [label] or (columns.has_targets and tuple(plain[:1]) == label)
    return Proposal(columns, keys, is_plain, doubts)


def _as_tuple(label: int | tuple[int, ...]) -> tuple[int, ...]:
    return label if isinstance(label, tuple) else (label,)


def _one_or_all(names: list[Column]) -> Column | list[Column] | None:
    return names[0] if len(names) == 1 else names or None


def _with_targets(
    sample: ColumnSample, columns: Columns, options: ReadOptions, doubts: list[Ambiguous]
) -> Columns:
    """Adds the number columns to the labels, and decides whether these are separate outputs."""
    labels, file = _as_tuple(columns.label), sample.sheet.file
    stated = tuple(sample.find(k, c) for k, c in options.columns() if k == "number_column")
    for key, named in (("label_column", labels), ("number_column", stated)):
        if columns.path in named or len(set(named)) < len(named):
            raise NoLabels(f"{file}: {key} names the paths, or names a column twice.")
    found = find_numbers(sample, tuple(n for n in labels if n not in stated), options, doubts)
    if stated or found:
        labels = tuple(dict.fromkeys(labels + stated))
        numbers = tuple(n for n in labels if n in stated + found)
        return columns._replace(label=labels, has_targets=True, numbers=numbers)
    if not isinstance(options.label_column, tuple) or are_all_flags(
        sample.sheet, columns.path, labels, options.label_map or LabelMap()
    ):
        return columns
    if len(labels) == 1:
        return columns._replace(label=labels[0])
    if options.label_separator:
        raise NoLabels(f"{file} has several outputs, which have no use for label_separator.")
    return columns._replace(has_targets=True)


def _join_last_cells(sample: ColumnSample, options: ReadOptions) -> bool:
    """Makes one cell of labels that lack their quotes, as in `a.jpg,desert,trees`.

    It changes the sheet, and returns whether it did.
    """
    sheet = sample.sheet
    last = len(sheet.titles) - 1 if sheet.titles else 1
    has_other_columns = not sheet.titles and (
        any(column not in (0, 1) for _, column in options.columns())
        or any(map(sample.holds_splits, range(2, sample.width)))
        or any(sheet.separator in cell for column in sample.columns[1:] for cell in column)
        or any(map(is_image_name, sample.columns[min(1, sample.width - 1)]))
    )
    if has_other_columns or not any(any(cells[last + 1 :]) for _, cells in sheet.lines):
        return False
    stated = options.label_column
    labels = sample.titled(LABEL_TITLES)[:1]
    labels = [sample.find("label_column", stated)] if isinstance(stated, str | int) else labels
    if labels not in ([], [last]) or (not labels and last > 1):
        return False
    sheet.lines = [
        (number, [*cells[:last], sheet.separator.join(filter(None, cells[last:]))])
        for number, cells in sheet.lines
    ]
    return True


def _doubts_about_last_cells(
    sample: ColumnSample, columns: Columns, options: ReadOptions
) -> Iterator[Ambiguous]:
    """Cells that follow the label and have no title may be further labels."""
    sheet, width = sample.sheet, len(sample.sheet.titles) or sample.width
    if columns.label != width - 1:
        return
    while width in (columns.split, columns.group) and not is_header(sheet.titles):
        width += 1  # the titles are only a caption
    long = ((n, cells) for n, cells in sheet.lines if len(cells) > width and any(cells[width:]))
    if not (line := next(long, None)):
        return
    number, cells = line
    are_labels = sheet.separator != " " and split_named(cells[-1]) is None
    cause = (
        f"{sheet.file}, line {number} has more cells than the "
        f"{'header' if sheet.titles else 'other lines'}. Give each column a title, and quote text "
        f"that contains {sheet.separator!r}."
    )
    choices: list[dict[str, Any]] = [{"label_separator": sheet.separator}] if are_labels else []
    if is_header(sheet.titles) and any(map(is_image_name, cells)):  # its rows cannot be read
        raise Ambiguous(cause, choices)
    if options.multi_label is not False:
        yield Ambiguous(cause, [*choices, {"multi_label": False}])


def _doubts_about_splits(sample: ColumnSample, unused: list[int]) -> Iterator[Ambiguous]:
    if marks := [n for n in unused if sample.marks_a_split(n, SPLIT_NAME)]:
        yield Ambiguous(
            f"{sample.sheet.file}: the 0/1 column {sample.sheet.title(marks[0])!r} may mark a "
            "split, or state another fact about the images.",
            [{"split_column": sample.name(marks[0])}, {"split_column": False}],
        )


def _split_marks(sample: ColumnSample, free: list[int], stated: int | None) -> list[int]:
    """The 0/1 columns titled `train`, `val` or `test`, if they are known to mark the splits.

    They are if a key names one of them, or if each row is in exactly one of several.
    """
    marks = [n for n in free if sample.marks_a_split(n, SPLIT_NAME)]
    if stated is not None:
        return marks if sample.marks_a_split(stated, SPLIT_NAME) else []
    rows = zip(*(sample.columns[n] for n in marks))
    divide_rows = all(sum(bool(as_mark(cell)) for cell in row) == 1 for row in rows)
    return marks if len(marks) > 1 and divide_rows else []


def _find_path(sample: ColumnSample, free: list[int]) -> int:
    titled = [n for n in sample.titled(PATH_TITLES + PATH_PLURALS) if n in free]
    every = (*titled, *range(sample.width))
    with_images = [n for n in every if sample.mostly(n, is_image_name)]
    after_row_names = [n for n in free if sample.keys[n]] if sample.sheet.titles else []
    return (with_images or titled or after_row_names or free or [0])[0]


def _find_split(sample: ColumnSample, unused: list[int], marks: list[int]) -> int | None:
    splits = [n for n in unused if sample.keys[n] not in LABEL_TITLES and sample.holds_splits(n)]
    # A column titled "dataset" may hold anything, but one titled "split" must hold splits.
    splits += [n for n in sample.titled(("split", "isvalid")) if n in unused]
    splits.sort(key=lambda n: sample.keys[n] not in _SPLIT_TITLES)
    flags = [n for n in unused if n in marks or sample.marks_a_split(n)]
    flags.sort(key=lambda n: "train" not in sample.keys[n])
    return next(iter(splits + flags), None)


def _with_cell_form(
    sample: ColumnSample,
    columns: Columns,
    label: int,
    options: ReadOptions,
    doubts: list[Ambiguous],
) -> Columns:
    """Decides whether a cell is one label, a list, or labels with a separator between them."""
    file, cells = sample.sheet.file, sample.values(label)
    if record := min(filter(is_record, cells), default=None):
        raise NoLabels(
            f"{file}: the column {sample.name(label)!r} holds JSON objects, such as "
            f"{record[:60]!r}, and not the names of classes. Write one name, or a list of names, "
            "in each cell."
        )
    lists = [items for items in map(as_list, cells) if items is not None]
    are_single = all(len(items) == 1 for items in lists)
    # `[0-9]` is a name, and with multi_label=false so is `[0, 9]`.
    has_lists = any(map(is_quoted_list, cells)) or (
        sample.mostly(label, lambda cell: not cell or as_list(cell) is not None) and not are_single
    )
    may_be_lists = options.multi_label is not False or are_single or any(map(is_choices, cells))
    if has_lists and may_be_lists:
        return columns._replace(has_lists=True)
    if options.label_separator or options.multi_label is False:
        return columns._replace(separator=options.label_separator)
    label_map = options.label_map or LabelMap()
    # A cell that `label_map` names is one label, whatever marks it has.
    cells -= {cell for cell in cells if re.search("[;|, ]", cell) and label_map.key_of(cell)}
    if sample.keys[label] == "predictionstring" or not (found := find_separator(cells)):
        return columns
    mark, verdict = found
    if verdict is Verdict.SEVERAL or (options.multi_label and mark != " "):
        columns = columns._replace(separator=mark)
        doubts += (
            () if options.multi_label else _doubts_about_blanks(sample, columns, label, label_map)
        )
        return columns
    if verdict is Verdict.UNCLEAR:
        example = min(cell for cell in cells if mark in cell)
        # With multi_label=true, a separator that no cell has keeps each cell whole.
        whole = {"label_separator": ";"} if options.multi_label else {"multi_label": False}
        cause = f"{file}: {example[:100]!r} may be one label, or several."
        doubts.append(Ambiguous(cause, [{"label_separator": mark}, whole]))
    return columns


def _doubts_about_blanks(
    sample: ColumnSample, columns: Columns, label: int, label_map: LabelMap
) -> Iterator[Ambiguous]:
    """Among separated labels, a blank is also the only way to say that an image has none."""
    has_file_names = sample.mostly(columns.path, is_image_name)
    first_lines: dict[str, int] = {}
    for number, cells in sample.sheet.lines:
        if label < len(cells) and not is_blank(cells[label]):
            continue
        path, cell, split = (
            cells[n] if n is not None and n < len(cells) else ""
            for n in (columns.path, label, columns.split)
        )
        is_image = is_image_name(path) if has_file_names else bool(path)
        if is_image and split_named(split) != TEST and label_map.key_of(cell) is None:
            first_lines.setdefault(cell, number)
    if first_lines:
        several = {"label_separator": columns.separator}
        yield Ambiguous(
            f"{sample.sheet.file}, line {min(first_lines.values())}: the blank cell may mean that "
            "nobody has labelled the image, or that it has none of the classes.",
            [several | label_map.choice(dict.fromkeys(first_lines)), several],
        )
