"""Lists with spaces between their columns, in which paths and labels may hold spaces too."""

import io
import re
from collections.abc import Callable, Iterator

from classifiers.data.sources.catalog import TEST, TRAIN, VAL, split_named
from classifiers.data.sources.cells import (
    LABEL_TITLES,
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
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.walk import IMAGE_SUFFIXES

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_FIRST = re.compile(rf'([^"].*?(?:{_SUFFIX}))\s(.*)', re.IGNORECASE)
_WORD = re.compile(r'"((?:[^"\\]|\\.|"")*)"(?!\S)|(\S+)')

Endings = Callable[[], set[int | None]]  # the splits that end the lines of the lists beside it


def split(text: str, at_gaps: bool = False) -> Iterator[Line]:
    """A path up to an image's suffix is one cell, and so is each word or quoted text after it."""
    cut = re.compile(r"\s{2,}|\t").split if at_gaps else _words
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        line = line.strip()
        if line.startswith("#") and is_header(titles := _words(line.lstrip("#"))):
            yield number, titles
        elif not line.startswith("# "):
            match = _PATH_FIRST.match(line)
            yield number, [match[1], *cut(match[2].strip())] if match else cut(line)


def _words(text: str) -> list[str]:
    if '"' not in text:
        return text.split()
    found = _WORD.findall(text)
    return [word.strip('"') or re.sub(r'["\\]"', '"', quoted) for quoted, word in found]


def arrange(
    file: str,
    text: str,
    titles: list[str],
    lines: list[Line],
    options: ReadOptions,
    warnings: list[str],
    endings: Endings,
) -> tuple[list[str], list[Line], bool]:
    """Puts the words into columns. Also says whether words that might be columns were joined."""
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
            key in ("label_column", "group_column") or (key == "split_column" and column != 2)
            for key, column in options.columns()
        )
        and not (options.label_separator or "").isspace()
    )
    if is_even and (by_position or any(" " in cell for cells in rows for cell in cells[1:])):
        return [], lines, False

    last = {split_named(cells[-1]) for cells in rows}
    has_split = options.split_column is not None or _ends_in_splits(rows)
    if not has_split and len(last) == 1 and None not in last:
        has_split = bool(endings() - last - {None})
        if not has_split:
            warnings.append(
                f"{file}: every line ends in {rows[0][-1]!r}, which is taken as part of the "
                "label. If it is the split, set split_column=2."
            )
    ends_in_numbers = all(map(str.isdecimal, rows[0][-2:])) and len(rows[0]) > 2  # such as a box
    is_columns = ends_in_numbers or (is_even and not has_paths and None in last)
    if is_columns and (is_even or has_paths) and not options.says_several:
        return [], lines, False

    end = -1 if has_split else None
    columns = _as_columns(text, lines, end)
    if columns and by_position:
        return [], columns, False
    joined = [(n, _join(cells, 1, end)) for n, cells in lines]
    if columns and _look_apart(_data(columns), end) and not options.says_several:
        number, cells = next(line for line in columns if line[1][0] == rows[0][0])
        keys = [f"label_column={n} ({cell})" for n, cell in enumerate(cells[1:end], 1)]
        warnings.append(
            f"{file}: {' '.join(cells[1:end])!r} in line {number} is taken as one label. If these "
            f"are columns, choose one: {' or '.join(keys)}."
        )
    return [], joined, bool(columns)


def _data(lines: list[Line]) -> list[list[str]]:
    """Without remarks and totals, where these can be told from the rest."""
    rows = [cells for _, cells in lines]
    return [cells for cells in rows if is_image_name(cells[0])] or rows


def _join(cells: list[str], start: int, end: int | None) -> list[str]:
    if len(cells[start:end]) < 2:
        return cells
    return [*cells[:start], " ".join(cells[start:end]), *(cells[end:] if end else [])]


def _is_header_of(titles: list[str], rows: list[list[str]]) -> bool:
    """Whether the words title columns, unlike `Image label list` or `path class name`."""
    filled = sum(len(cells) >= len(titles) for cells in rows)
    known = ("split", *PATH_TITLES[:-1], *LABEL_TITLES)
    if len(titles) == 2 or all(title_key(title) in known for title in titles):
        return 2 * filled > len(rows)
    is_sentence = titles[0].istitle() and all(t.isalpha() and t.islower() for t in titles[1:])
    return filled == len(rows) and not (is_sentence and is_header(titles))


def _free_the_path(titles: list[str], lines: list[Line]) -> list[Line]:
    """Parts the path from what stands before it: other columns, or R's unquoted row numbers."""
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
    file: str, text: str, titles: list[str], lines: list[Line], options: ReadOptions
) -> list[Line]:
    """Words beyond the header's are the label's, if no other column could own them."""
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
    """Labels may end in a split's name, as `bullet train` and `blood test` do."""
    labels: dict[int | None, set[str]] = {}
    count = 0
    for cells in rows:
        if len(cells) > 2 and (split := split_named(cells[-1])) is not None:
            labels.setdefault(split, set()).add(" ".join(cells[1:-1]))
            count += 1
    if len(labels) < 2 or 2 * count <= len(rows):
        return False
    return VAL in labels or bool(labels[TRAIN] & labels[TEST])


def _at_gaps(text: str, lines: list[Line]) -> list[Line] | None:
    """The lines cut at runs of spaces only, if that gives each the same columns."""
    numbers = {number for number, _ in lines}
    aligned = [line for line in split(text, at_gaps=True) if line[0] in numbers]
    widths = set(map(len, _data(aligned)))
    return aligned if len(widths) == 1 and min(widths) > 2 else None


def _as_columns(text: str, lines: list[Line], end: int | None) -> list[Line] | None:
    """The words between the path and the split as several columns, if they can be."""
    words = [cells[1:end] for cells in _data(lines)]
    if min(map(len, words)) < 2:
        return None
    if len(set(map(len, words))) == 1:
        return lines
    if (aligned := _at_gaps(text, lines)) and len(_data(aligned)[0][1:end]) > 1:
        return aligned
    if all(NUMBER.fullmatch(own[0]) for own in words):
        return [(n, _join(cells, 2, end)) for n, cells in lines]
    if all(NUMBER.fullmatch(own[-1]) for own in words):
        return [(n, _join(cells, 1, (end or 0) - 1)) for n, cells in lines]
    return None


def _look_apart(rows: list[list[str]], end: int | None) -> bool:
    """`golden retriever` and `golden doodle` differ in one word only, and hold no number."""
    columns = [set(column) for column in zip(*(cells[1:end] for cells in rows))]
    has_numbers = any(all(map(NUMBER.fullmatch, column)) for column in columns)
    return has_numbers or sum(len(column) > 1 for column in columns) > 1
