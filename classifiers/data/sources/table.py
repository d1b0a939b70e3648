"""Reading a table of paths and labels, as people and spreadsheets save it."""

import csv
import io
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from charset_normalizer import CharsetMatch, from_bytes

from classifiers.data.labels import class_name
from classifiers.data.sources.catalog import TRAIN, VAL, split_in_name, split_named
from classifiers.data.sources.walk import IMAGE_SUFFIXES
from classifiers.errors import UserError, require, some_of

# Headers in lower case, without spaces or punctuation; the likeliest first.
_PATH_HEADERS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "fname", "image", "img"),
    *("imagename", "imagefile", "photo", "imageid", "id", "name"),
)
_LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "labelname", "category", "species", "breed"),
    *("target", "classid", "labelid", "predictionstring"),
)
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset", "phase", "usage", "isvalid")
_IS_VALID = {"true": VAL, "1": VAL, "false": TRAIN, "0": TRAIN}
_NO_LABEL = re.compile(r"|n/a|nan|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"-?\d+([.,]0+)?|\d[.,]\d+E\+0\d")
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LIST_LINE = re.compile(rf"(.*?(?:{_SUFFIX}))\s(.*)", re.IGNORECASE)
_ENCODINGS = [
    "utf_8",
    "utf_16",
    "utf_32",
    "utf_16_le",
    "utf_16_be",
    "cp1252",
]  # the likeliest first
_SAMPLE = 200  # rows that decide the format

Cells = tuple[int, list[str]]  # a line's number, and its cells


class Row(NamedTuple):
    line: int
    path: str
    label: str  # empty where the table gives none
    split: int | None


class Table(NamedTuple):
    file: str
    rows: list[Row]
    has_header: bool
    warnings: list[str]

    @property
    def split(self) -> int | None:
        return split_in_name(os.path.basename(self.file))


class NoLabels(UserError):
    """The file is not a table of paths and labels at all."""


def is_image_name(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def read_table(file: str) -> Table:
    warnings: list[str] = []
    text = _read_text(file, warnings)
    separator = max([",", ";", "\t", "|", " "], key=lambda s: _separator_score(_sample(text, s)))
    try:
        lines = list(_split(text, separator))
    except csv.Error as error:
        raise NoLabels(f"{file} is not a table: {error}. Is a quote left open?") from error
    header = next((row for row in lines[:_SAMPLE] if _is_header(row[1])), None)
    if header:
        lines = [row for row in lines if row[0] > header[0] and row[1] != header[1]]
    else:  # title rows, or a header of unknown words, may come before the first image
        first = next((n for n, row in enumerate(lines) if any(map(is_image_name, row[1]))), 0)
        lines = lines[first:]
    if not lines:
        raise NoLabels(f"{file} has no rows of images.")
    names = [_header_key(cell) for cell in header[1]] if header else []
    path, label, split = _find_columns(file, names, lines)
    titles: dict[int | None, str] = dict(enumerate(names))  # a column may have none

    rows = []
    for number, cells in lines:
        cells += [""] * (max(path, label, split or 0) + 1 - len(cells))
        where = f"{file}, line {number}"
        require(
            not any(cells[len(names) :]) or not header or not is_image_name(cells[path]),
            f"{where} has more cells than the header. Quote text that contains {separator!r}.",
        )
        name = "" if _NO_LABEL.fullmatch(cells[label]) else class_name(cells[label])
        require("\n" not in name, f"{where}: the label spans lines. Is a quote left open?")
        if titles.get(label) == "predictionstring":  # Kaggle's ImageNet: the class, then boxes
            name = name.partition(" ")[0]
        code = None
        if split is not None:
            is_flag = titles.get(split) == "isvalid"
            code = _IS_VALID.get(cells[split].lower()) if is_flag else split_named(cells[split])
            require(
                code is not None or not (is_image_name(cells[path]) or (name and cells[split])),
                f"{where}: the split is {cells[split]!r}, but must be train, val or test.",
            )
        rows.append(Row(number, cells[path].replace("\\", "/"), name, code))
    return Table(file, _unify_labels(file, rows, warnings), bool(header), warnings)


def _read_text(file: str, warnings: list[str]) -> str:
    try:
        with open(file, "rb") as stream:
            data = stream.read()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    # With no limits, it gives every reading that decodes. The one most like a table is taken.
    limits: dict[str, Any] = dict(
        threshold=math.inf, language_threshold=2, preemptive_behaviour=False
    )
    matches = from_bytes(data, cp_isolation=_ENCODINGS, **limits)
    readings = (reading for match in matches for reading in (match, *match.submatch))
    reading = max(readings, key=_likeness_to_a_table, default=None)
    if reading is None or (data and not _likeness_to_a_table(reading)[0]):
        raise NoLabels(f"{file} is not text, or holds NUL bytes. Save it as CSV in UTF-8.")
    if reading.encoding == "cp1252":
        warnings.append(f"{file} is not UTF-8, and is read as Windows-1252.")
    return str(reading)


def _likeness_to_a_table(reading: CharsetMatch) -> tuple[int, int]:
    text = str(reading)
    separators = 0 if "\0" in text else sum(map(text.count, ".,;\t\n"))
    return separators, -_ENCODINGS.index(reading.encoding)


def _split(text: str, separator: str) -> Iterator[Cells]:
    """The lines that are not empty."""
    stream = io.StringIO(text, newline=None)
    if separator == " ":
        numbered = ((number, _words(line)) for number, line in enumerate(stream, 1))
    else:
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        numbered = ((reader.line_num, cells) for cells in reader)
    for number, cells in numbered:
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        if any(cells) and not (cells[0].startswith("# ") and not _is_header(cells)):
            yield number, cells


def _words(line: str) -> list[str]:
    """In `path label [split]`, both may hold spaces if the path ends in an image's suffix."""
    if not (match := _LIST_LINE.match(line.strip()[:4096])):
        return [word.strip('"') for word in line.split()]
    words = match[2].split()
    if len(words) > 1 and split_named(words[-1]) is not None:
        return [match[1], " ".join(words[:-1]), words[-1]]
    if len(words) > 1 and all(map(str.isdecimal, words[-2:])):  # further columns, such as a box
        return [match[1], *words]
    return [match[1], " ".join(words)]


def _sample(text: str, separator: str) -> list[list[str]]:
    try:
        return [cells for _, cells in islice(_split(text[:200_000], separator), _SAMPLE)]
    except csv.Error:
        return []


def _separator_score(rows: list[list[str]]) -> tuple[bool, int, int]:
    several = [cells for cells in rows if sum(map(bool, cells)) > 1]
    with_image = sum(any(map(is_image_name, cells)) for cells in several)
    return any(map(_is_header, rows)) and len(several) > len(rows) // 2, with_image, len(several)


def _header_key(header: str) -> str:
    return re.sub(r"\(.*?\)|[\W_]", "", header[:100].lower())


def _is_header(cells: list[str]) -> bool:
    names = set(map(_header_key, cells))
    known = names & set(_PATH_HEADERS) and names & set(_LABEL_HEADERS)
    return bool(known) and not any(map(is_image_name, cells))


def _find_columns(file: str, names: list[str], lines: list[Cells]) -> tuple[int, int, int | None]:
    """The columns of the paths, the labels and the splits: by their headers, else by content."""
    sample = [cells for _, cells in lines[:: max(1, len(lines) // _SAMPLE)]]
    width = max(len(names), *map(len, sample))
    columns = [[cells[n] if n < len(cells) else "" for cells in sample] for n in range(width)]

    def titled(headers: tuple[str, ...]) -> list[int]:
        return [n for header in headers for n, name in enumerate(names) if name == header]

    def mostly(column: int, test: Callable[[str], bool]) -> bool:
        return 2 * sum(map(test, columns[column])) > len(sample)

    with_images = [n for n in (*titled(_PATH_HEADERS), *range(width)) if mostly(n, is_image_name)]
    path = (with_images or titled(_PATH_HEADERS) or [0])[0]
    labels = titled(_LABEL_HEADERS)
    others = [n for n in range(width) if n != path and n not in labels and any(columns[n])]
    splits = [n for n in others if mostly(n, lambda cell: split_named(cell) is not None)]
    if not labels:
        labels = [n for n in others if n not in splits]
        # A class may be called "train", but not all of them.
        labels = labels or [n for n in splits if None in map(split_named, columns[n][1:])]
        if len(labels) != 1:
            problem = "has several columns that could be the label" if labels else "has no labels"
            raise NoLabels(
                f"{file} {problem}. Give it a header line that names `path` and `label`."
            )
    splits = [n for n in splits if n != labels[0]]
    # A column titled "dataset" may hold anything, but one titled "split" must hold splits.
    splits += titled(("split", "isvalid"))
    splits.sort(key=lambda n: n not in titled(_SPLIT_HEADERS))

    for other in labels[1:]:
        pairs = {(cells[labels[0]], cells[other]) for _, cells in lines if len(cells) > max(labels)}
        require(
            names[labels[0]] == "label" != names[other]
            or len(pairs) == len(dict(pairs)) == len({second for _, second in pairs}),
            f"{file} has the columns {names[labels[0]]!r} and {names[other]!r}, which group the "
            "images differently. Title the one to learn `label`, and no other.",
        )
    return path, labels[0], splits[0] if splits else None


def _as_digits(number: str) -> str:
    """Leading zeros stay: "007" may be a name."""
    text = unicodedata.normalize("NFKC", number).replace(",", ".")
    return f"{float(text):.15g}" if "E" in text else text.partition(".")[0]


def _unify_labels(file: str, rows: list[Row], warnings: list[str]) -> list[Row]:
    """A spreadsheet turns 3 into 3.0, and a typist turns rose into Rose."""
    first_line = {row.label: row.line for row in reversed(rows) if row.label}
    if all(map(_WHOLE_NUMBER.fullmatch, first_line)):
        whole = {label: _as_digits(label) for label in first_line}
        return [row._replace(label=whole.get(row.label, "")) for row in rows]
    seen: dict[str, str] = {}
    for label in sorted(first_line, key=first_line.__getitem__):
        key = " ".join(label.casefold().rstrip(".").split()) if len(label) > 1 else label
        other = seen.setdefault(key, label)
        require(
            other == label,
            f"{file} has the label {other!r} in line {first_line[other]} and {label!r} in line "
            f"{first_line[label]}. Spell them alike or, if they are two classes, further apart.",
        )
    if doubtful := [label for label in first_line if label.lower() in ("na", "null", "-", "?")]:
        warnings.append(f"{file}: {some_of(map(repr, doubtful))} is taken as the name of a class.")
    return rows
