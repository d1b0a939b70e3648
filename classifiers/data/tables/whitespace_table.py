"""Lists with spaces between their columns, in which paths and labels may hold spaces too."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, TRAIN, VAL, split_named
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import (
    LABEL_TITLES,
    MAX_CHOICES,
    NUMBER,
    PATH_TITLES,
    SAMPLE,
    Line,
    NoLabels,
    as_flag,
    is_header,
    is_image_name,
    title_key,
)
from classifiers.data.tables.table_text import TableText
from classifiers.runtime.images.file_names import IMAGE_SUFFIXES

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_FIRST = re.compile(rf'([^"].*?(?:{_SUFFIX}))\s(.*)', re.IGNORECASE)
_WORD = re.compile(r'"((?:[^"\\]|\\.|"")*)"(?!\S)|(\S+)')

Endings = Callable[[], set[int | None]]  # the splits that end the lines of the lists beside it


def split(lines: Iterable[tuple[int, str]], at_gaps: bool = False) -> Iterator[Line]:
    """A path up to an image's suffix is one cell, and so is each word or quoted text after it."""
    cut = re.compile(r"\s{2,}|\t").split if at_gaps else _words
    for number, line in lines:
        line = line.strip()
        if line.startswith("#") and is_header(titles := _words(line.lstrip("#"))):
            yield number, titles
        elif not line.startswith("# "):
            match = _PATH_FIRST.match(line)
            yield number, [match[1], *cut(match[2].strip())] if match else cut(line)


def _words(text: str) -> list[str]:
    if '"' not in text:
        return text.split()
    matches = _WORD.findall(text)
    return [word.strip('"') or re.sub(r'["\\]"', '"', quoted) for quoted, word in matches]


def arrange(
    file: str,
    text: TableText,
    titles: list[str],
    lines: list[Line],
    options: ReadOptions,
    doubts: list[Ambiguous],
    endings: Endings,
) -> tuple[list[str], list[Line], bool]:
    """Puts the words into columns. Also says whether words that might be columns were joined.

    What only a key can settle is added to `doubts`.
    """
    if titles:
        lines = _free_the_path(titles, lines)
        if _is_header_of(titles, _data(lines)):
            return titles, _under_titles(file, text, titles, lines, options), False
    rows = _data(lines)
    is_even, has_paths = len(set(map(len, rows))) == 1, is_image_name(rows[0][0])
    if max(map(len, rows)) <= 2 or (not has_paths and any(map(is_image_name, rows[0]))):
        return [], lines, False
    by_position = (
        any(
            key != "path_column" and (key != "split_column" or column != 2)
            for key, column in options.columns()
        )
        and not (options.label_separator or "").isspace()
    )
    if is_even and (by_position or any(" " in cell for cells in rows for cell in cells[1:])):
        return [], lines, False

    last = {split_named(cells[-1]) for cells in rows}
    if options.split_column is not None:
        has_split = options.split_column is not False
    elif len(last) == 1 and None not in last:
        # The lists of the other splits tell: they end in their own names, or in the same word.
        other_endings = endings() - {None}
        has_split = bool(other_endings - last)
        if not other_endings:
            cause = (
                f"{file}: every line ends in {rows[0][-1]!r}, which may be the split, or a part of "
                "the label."
            )
            doubts.append(Ambiguous(cause, [{"split_column": 2}, {"split_column": False}]))
    else:
        has_split = _ends_in_splits(rows)
    ends_in_numbers = all(map(str.isdecimal, rows[0][-2:])) and len(rows[0]) > 2  # such as a box
    is_columns = ends_in_numbers or (is_even and not has_paths and None in last)
    if is_columns and (is_even or has_paths) and not options.says_several:
        return [], lines, False

    end = -1 if has_split else None
    columns = _as_columns(text, lines, end)
    if columns and by_position:
        return [], columns, False
    joined = [(n, _join(cells, 1, end)) for n, cells in lines]
    is_open = options.multi_label is None and not options.label_separator
    if columns and is_open and _look_apart(_data(columns), end):
        number, cells = next(line for line in columns if line[1][0] == rows[0][0])
        words = cells[1:end]
        cause = (
            f"{file}, line {number}: {' '.join(words)!r} may be several columns, one label, or "
            "several labels."
        )
        positions = [{"label_column": n} for n in range(1, len(words) + 1)][:MAX_CHOICES]
        others: list[dict[str, Any]] = [{"multi_label": False}, {"label_separator": " "}]
        for n, column in enumerate(islice(zip(*_data(columns)), 1, MAX_CHOICES), 1):
            if all(map(NUMBER.fullmatch, column)) and any(
                float(cell.replace(",", ".")) % 1 for cell in column
            ):
                others.append({"number_column": n})
        doubts.append(Ambiguous(cause, [*positions, *others]))
    return [], joined, bool(columns)


def _data(lines: list[Line]) -> list[list[str]]:
    """The rows without remarks and totals, where those can be told from the rest."""
    rows = [cells for _, cells in lines]
    return [cells for cells in rows if is_image_name(cells[0])] or rows


def _join(cells: list[str], start: int, end: int | None) -> list[str]:
    if len(cells[start:end]) < 2:
        return cells
    return [*cells[:start], " ".join(cells[start:end]), *(cells[end:] if end else [])]


def _is_header_of(titles: list[str], rows: list[list[str]]) -> bool:
    """Whether the words title columns, unlike `Image label list` or `path class name`."""
    filled = sum(len(cells) >= len(titles) for cells in rows)
    usual_titles = ("split", *PATH_TITLES[:-1], *LABEL_TITLES)
    if len(titles) == 2 or all(title_key(title) in usual_titles for title in titles):
        return 2 * filled > len(rows)
    is_sentence = titles[0].istitle() and all(t.isalpha() and t.islower() for t in titles[1:])
    return filled == len(rows) and not (is_sentence and is_header(titles))


def _free_the_path(titles: list[str], lines: list[Line]) -> list[Line]:
    """Separates the path from what precedes it: other columns, or R's unquoted row numbers."""
    if all(cells[0].startswith(f"{n} ") for n, (_, cells) in enumerate(lines, 1)):
        counted = [(n, [cells[0].partition(" ")[2], *cells[1:]]) for n, cells in lines]
        if len(lines) > 1 and all(len(cells) >= len(titles) for _, cells in counted):
            return counted
    keys = list(map(title_key, titles))
    at = next((keys.index(key) for key in PATH_TITLES if key in keys), 0)
    if not at or not all(
        " " in cells[0] and is_image_name(cells[0]) for _, cells in lines[:SAMPLE]
    ):
        return lines
    return [(n, [*cells[0].split(None, at), *cells[1:]]) for n, cells in lines]


def _under_titles(
    file: str, text: TableText, titles: list[str], lines: list[Line], options: ReadOptions
) -> list[Line]:
    """Fits the rows to the header. Extra words join the label, if no other column could
    hold them."""
    rows, width = _data(lines), len(titles)
    if all(len(cells) <= width for cells in rows):
        return lines
    if (aligned := _at_gaps(text, lines)) and len(_data(aligned)[0]) == width:
        return aligned
    if width == 2 and _ends_in_splits(rows):  # which is then refused, as a cell with no title
        return [(n, _join(cells, 1, -1)) for n, cells in lines]
    keys = list(map(title_key, titles))
    wanted = (title_key(str(options.label_column)), *LABEL_TITLES)
    label = next((keys.index(key) for key in wanted if key in keys), 1)
    arranged = []
    for number, cells in lines:
        if len(cells) > width:
            cells = _join(cells, label, label + 1 - width or None)
            others = [cell for n, cell in enumerate(cells) if n != label]
            if sum(not _is_code(cell) for cell in others[1:]) > sum(map(is_image_name, others[1:])):
                raise NoLabels(
                    f"{file}, line {number} has more words than the header. Quote text that "
                    "contains spaces."
                )
        arranged.append((number, cells))
    return arranged


def _is_code(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) or (split_named(cell), as_flag(cell)) != (None, None)


def _ends_in_splits(rows: list[list[str]]) -> bool:
    """Whether the last word is a split, and not part of a label such as `bullet train`."""
    labels: dict[int | None, set[str]] = {}
    count = 0
    for cells in rows:
        if len(cells) > 2 and (split := split_named(cells[-1])) is not None:
            labels.setdefault(split, set()).add(" ".join(cells[1:-1]))
            count += 1
    if len(labels) < 2 or 2 * count <= len(rows):
        return False
    return VAL in labels or bool(labels[TRAIN] & labels[TEST])


def _at_gaps(text: TableText, lines: list[Line]) -> list[Line] | None:
    """The lines cut at runs of spaces only, if that gives each the same columns."""
    numbers = {number for number, _ in lines}
    aligned = [line for line in split(text.lines(), at_gaps=True) if line[0] in numbers]
    widths = set(map(len, _data(aligned)))
    return aligned if len(widths) == 1 and min(widths) > 2 else None


def _as_columns(text: TableText, lines: list[Line], end: int | None) -> list[Line] | None:
    """The words between the path and the split as several columns, if they can be."""
    words = [cells[1:end] for cells in _data(lines)]
    if min(map(len, words)) < 2:
        return None
    if len(set(map(len, words))) == 1:
        return lines
    if (aligned := _at_gaps(text, lines)) and len(_data(aligned)[0][1:end]) > 1:
        return aligned
    if all(NUMBER.fullmatch(row_words[0]) for row_words in words):
        return [(n, _join(cells, 2, end)) for n, cells in lines]
    if all(NUMBER.fullmatch(row_words[-1]) for row_words in words):
        return [(n, _join(cells, 1, (end or 0) - 1)) for n, cells in lines]
    return None


def _look_apart(rows: list[list[str]], end: int | None) -> bool:
    """Whether the words look like separate columns: one holds numbers, or they vary independently.

    `grade 1` and `grade 2` are names. So are `golden retriever`, `golden doodle` and `great dane`,
    where one word decides the other.
    """
    labels = {tuple(cells[1:end]) for cells in rows}
    columns = [set(column) for column in zip(*labels)]
    if all(len(column) == 1 and not NUMBER.fullmatch(min(column)) for column in columns[:-1]):
        return False
    has_numbers = any(all(map(NUMBER.fullmatch, column)) for column in columns)
    return has_numbers or max(map(len, columns)) < len(labels)
