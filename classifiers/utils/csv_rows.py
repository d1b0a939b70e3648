"""The CSV parser for tables of labels, corrections and a run's own files."""

import csv
from collections.abc import Iterator


def csv_rows(
    lines: Iterator[tuple[int, str]], separator: str, is_strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Parses numbered lines. Yields the number of each row's last line, and the row's cells.

    Spaces after a separator and stray quotes are tolerated, unless `is_strict` is set.
    """
    last_number = 0

    def texts() -> Iterator[str]:
        nonlocal last_number
        for number, text in lines:
            last_number = number
            yield text

    rows = csv.reader(
        texts(), delimiter=separator, skipinitialspace=not is_strict, strict=is_strict
    )
    for cells in rows:
        yield last_number, cells
