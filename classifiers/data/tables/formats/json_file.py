"""Parses JSON and JSON Lines within the limits, and hands the content to the format that it has."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from classifiers.data import limits
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.data.tables.cells import NoLabels
from classifiers.data.tables.formats.coco import is_coco, read_coco
from classifiers.data.tables.formats.json_tables import read_json_table
from classifiers.data.tables.formats.label_studio import is_label_studio, read_label_studio
from classifiers.data.tables.sheet import Sheet
from classifiers.data.tables.table_text import (
    SMALLER_TABLE,
    TableText,
    is_decoded,
    open_text,
    stated_encoding,
    unknown_encoding,
)

_BLOCK = 1 << 20
_ONE_LIST = re.compile(r"\s*\[\s*[{\[]")  # of records or rows, which is not JSON Lines
_JSON_LINES = re.compile(r"\s*+\{.*\}[ \t]*+\n\s*+\ufeff?\{")
# A test and a reader for each kind of document. Any other is read by `read_json_table`.
_KINDS: tuple[tuple[Callable[[Any], bool], Callable[[str, Any, ReadOptions], Sheet]], ...] = (
    (is_coco, read_coco),
    (is_label_studio, read_label_studio),
)


def read_json(storage: Storage, file: str, options: ReadOptions) -> Sheet:
    size = storage.file_size(file)
    limits.check_limit(size, limits.MAX_JSON_BYTES, file, "bytes", SMALLER_TABLE)
    _check_size(storage, file)
    with open_text(storage, file, stated_encoding(storage, file, options)) as stream:
        text = stream.read()
    if _JSON_LINES.match(text):  # which Hugging Face's `to_json` writes, whatever the suffix
        del text
        return read_json_lines(storage, file, options)
    with _explaining_errors(file, decoded := is_decoded(text)):
        document = _DECODER.decode(text)
    del text
    return _read_document(file, document, options, decoded)


def read_json_lines(storage: Storage, file: str, options: ReadOptions) -> Sheet:
    storage.file_size(file)  # refuses a pipe, which would wait for a writer
    encoding = stated_encoding(storage, file, options)
    with open_text(storage, file, encoding) as stream:
        if _ONE_LIST.match(stream.read(100)):
            return read_json(storage, file, options)
    text = TableText(storage, file, encoding)
    _check_size(storage, file)
    records: list[Any] = []
    numbers: list[int] = []
    with _explaining_errors(file, text.is_decoded, lambda: numbers[-1]):
        for number, line in text.lines():
            if not line.isspace():
                numbers.append(number)
                records.append(_DECODER.decode(line.lstrip("\ufeff")))
    sheet = _read_document(file, records, options, text.is_decoded)
    sheet.lines = [(numbers[record - 1], cells) for record, cells in sheet.lines]
    return sheet


def _check_size(storage: Storage, file: str) -> None:
    """Counts punctuation, which bounds the memory that parsing will take."""
    values = containers = 0
    with storage.open_file(file) as stream:
        while block := stream.read(_BLOCK):
            values += block.count(b",")
            containers += block.count(b"{") + block.count(b"[")
            limits.check_limit(values, limits.MAX_JSON_VALUES, file, "values", SMALLER_TABLE)
            limit = limits.MAX_JSON_CONTAINERS
            limits.check_limit(containers, limit, file, "objects and lists", SMALLER_TABLE)


def _read_document(file: str, document: Any, options: ReadOptions, decoded: bool) -> Sheet:
    read = next((read for is_kind, read in _KINDS if is_kind(document)), read_json_table)
    try:
        sheet = read(file, document, options)
    except (TypeError, AttributeError, LookupError, RecursionError) as error:
        raise NoLabels(
            f"{file} starts like a table of labels, but a later entry has another form "
            f"({type(error).__name__}: {error}). Export it again."
        ) from error
    sheet.is_decoded = decoded
    return sheet


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a file that is given two labels, of which a dictionary would keep only the last."""
    if len(record := dict(pairs)) < len(pairs):
        for name, value in pairs:
            if record[name] != value:
                raise ValueError(f"{name!r} is given twice, with different values")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_conflicts)


@contextlib.contextmanager
def _explaining_errors(
    file: str, decoded: bool, current_line: Callable[[], int] | None = None
) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise limits.OverLimit(
            f"{file} is nested more deeply than Python can read, which is the limit."
        ) from None
    except json.JSONDecodeError as error:
        if not decoded:  # half of a Chinese or Japanese character can look like a backslash
            raise unknown_encoding(file) from error
        line = current_line() if current_line else error.lineno
        raise NoLabels(
            f"{file}, line {line}, column {error.colno} is not valid JSON: {error.msg}."
        ) from error
    except ValueError as error:
        raise NoLabels(f"{file} cannot be read as JSON: {error}.") from error
