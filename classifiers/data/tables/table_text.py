"""The text of a table or a list: its encoding, its limits, and its lines.

The file is read as a stream and is never in memory whole. A first pass only measures it, so a file
that is past a limit is refused before any row is kept.
"""

import codecs
import contextlib
import io
import json
import re
from array import array
from collections.abc import Iterator

import numpy as np

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.encodings import TABLE_ENCODINGS
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.data.tables.cells import NoLabels
from classifiers.utils.errors import UserError

_UNDECODED = re.compile("[\udc80-\udcff]")
_BLOCK = 1 << 20
_START_LENGTH = 200_000
_MANY_REPEATS = 100_000
SEPARATORS = ",;\t| "
SMALLER_TABLE = "If it holds the labels, keep only the rows and columns that are needed."


def stated_encoding(storage: Storage, file: str, options: ReadOptions) -> str | None:
    """The key `encoding`, unless the file is Unicode and the key serves a zip archive's names."""
    if options.encoding and storage.has_undecoded_names():
        size = storage.file_size(file)
        limits.check_limit(size, limits.MAX_JSON_BYTES, file, "bytes", SMALLER_TABLE)
        with open_text(storage, file, None) as stream:
            if all(map(is_decoded, iter(lambda: stream.read(_BLOCK), ""))):
                return None
    return options.encoding


@contextlib.contextmanager
def open_text(
    storage: Storage, file: str, encoding: str | None, newline: str | None = None
) -> Iterator[io.TextIOWrapper]:
    """Opens a file in `encoding`, or else as Unicode. Bytes that are not Unicode are then kept as
    surrogates, since they may be in a column that is never read."""
    name = codecs.lookup(encoding or json.detect_encoding(storage.read_start(file, 4))).name
    errors = "strict" if encoding else "surrogateescape"
    try:
        with storage.open_file(file) as stream:
            yield io.TextIOWrapper(
                stream, "utf-8-sig" if name == "utf-8" else name, errors, newline
            )
    except UnicodeError as error:
        problem = f"does not have encoding={encoding}" if encoding else "is not text"
        raise NoLabels(f"{file} {problem}: {error}.", suggests_key=bool(encoding)) from error


def is_decoded(text: str) -> bool:
    """Whether `open_text` has kept no bytes as surrogates in `text`."""
    return text.isascii() or not _UNDECODED.search(text)


def unknown_encoding(file: str) -> Ambiguous:
    """The error for a table whose reading depends on bytes that are not Unicode."""
    return Ambiguous(
        f"{file} is not UTF-8, and does not say which encoding it has. Save it as UTF-8, or state "
        "the `encoding` in which it reads rightly, by any of Python's names.",
        [{"encoding": encoding} for encoding in TABLE_ENCODINGS],
    )


@contextlib.contextmanager
def explaining_errors(file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}.") from error


class TableText:
    """A text file that is within the limits of a table.

    Args:
        encoding: by default, Unicode. See `open_text`.

    Attributes:
        start: the first lines, which are enough to recognise the format.
        end: the last characters.
        num_lines: of the whole file.
        separator_counts: how often each of `SEPARATORS` occurs.
        num_skipped: the number of repeated lines that `lines` leaves out. It is 0 unless there are
            so many that they would take up the memory for nothing.
        is_decoded: False if it is not Unicode and has no `encoding`.
    """

    def __init__(self, storage: Storage, file: str, encoding: str | None = None) -> None:
        self.storage, self.file, self.encoding = storage, file, encoding
        self.num_skipped, self.is_decoded = 0, True
        with explaining_errors(file):
            size = storage.file_size(file)
            limits.check_limit(size, limits.MAX_TABLE_BYTES, file, "bytes", SMALLER_TABLE)
            self._measure()

    def _check_line_length(self, length: int) -> None:
        advice = "A table has one line for each image."
        subject = f"A line of {self.file}"
        limits.check_limit(length, limits.MAX_LINE_LENGTH, subject, "characters", advice)

    def _measure(self) -> None:
        self.start, self.end, self.num_lines = "", "", 0
        self.separator_counts = dict.fromkeys(SEPARATORS, 0)
        hashes, unfinished = array("q"), ""
        with open_text(self.storage, self.file, self.encoding) as stream:
            while block := stream.read(_BLOCK):
                if "\0" in block:
                    cause = f"{self.file} is not text, or holds NUL bytes. Save it as CSV in UTF-8."
                    if self.encoding or not ("\n\0" in block or "\0\n" in block):
                        raise NoLabels(cause)
                    raise Ambiguous(cause, [{"encoding": f"utf-16-{end}"} for end in ("le", "be")])
                self.start = self.start or block[:_START_LENGTH].removeprefix("\ufeff")
                self.end = (self.end + block[-100:])[-100:]
                lines = (unfinished + block).split("\n")
                self._check_line_length(max(map(len, lines)))
                unfinished = lines.pop()
                self.is_decoded = self.is_decoded and is_decoded(block)
                self.num_lines += len(lines)
                limits.check_limit(
                    self.num_lines, limits.MAX_ROWS, self.file, "lines", SMALLER_TABLE
                )
                hashes.extend(map(hash, filter(None, lines)))
                for separator in filter(block.__contains__, SEPARATORS):
                    self.separator_counts[separator] += block.count(separator)
        self.num_lines += bool(unfinished)
        ordered = np.frombuffer(hashes, np.int64)
        ordered.sort()
        repeats = np.count_nonzero(ordered[1:] == ordered[:-1])
        self._skips_repeats = repeats > max(_MANY_REPEATS, len(ordered) // 2)

    def lines(self, newline: str | None = None) -> Iterator[tuple[int, str]]:
        """Each line with its number, from 1. `newline` is as `open` takes it."""
        opened = open_text(self.storage, self.file, self.encoding, newline)
        with explaining_errors(self.file), opened as stream:
            if not self._skips_repeats:
                yield from enumerate(stream, 1)
                return
            seen, is_in_quotes, self.num_skipped = set(), False, 0
            for number, line in enumerate(stream, 1):
                if line in seen and not is_in_quotes:
                    self.num_skipped += line != "\n"
                    continue
                if line.count('"') % 2:  # a quoted cell that spans lines starts or ends here
                    is_in_quotes = not is_in_quotes
                elif not is_in_quotes:
                    seen.add(line)
                yield number, line
