"""The registry of table formats. A new format is a file with a function, and a line here."""

import os
from collections.abc import Callable

from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.data.tables.cells import NoLabels
from classifiers.data.tables.formats.json_file import read_json, read_json_lines
from classifiers.data.tables.formats.workbook import read_workbook
from classifiers.data.tables.sheet import Sheet, TableSource
from classifiers.data.tables.table_text import TableText, explaining_errors, stated_encoding

# By suffix. Any other file is read as delimited text.
FORMATS: dict[str, Callable[[Storage, str, ReadOptions], Sheet]] = {
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
}
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", *FORMATS)
LIKELY_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".xlsm")  # tables, by any name


def open_table(storage: Storage, file: str, options: ReadOptions) -> TableSource:
    """Opens a table of any format, for `read_sheet`. Raises `NoLabels` if it is no table."""
    read = FORMATS.get(os.path.splitext(file)[1].lower())
    if options.sheet is not None and read is not read_workbook:
        raise NoLabels(f"{file} is not a workbook, so it has no sheet {options.sheet!r}.")
    with explaining_errors(file):
        if read:
            return read(storage, file, options)
        return TableText(storage, file, stated_encoding(storage, file, options))
