"""What Parquet files take once they are decoded.

A file stores a repeated value once, so a few kilobytes can stand for any number of gigabytes. Its
metadata gives only the encoded size, and so the values are measured before they are kept.
"""

from collections.abc import Sequence
from typing import Any

from classifiers.data import limits
from classifiers.data.storage.stamps import stamp

BYTES_PER_ROW = 400  # about what a row takes while the dataset is opened
BYTES_PER_VALUE = 8


class DecodedSize:
    """The running total for the files of one dataset, which is refused once it is too large."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._stored = sum(stamp(path)[1] for path in paths)
        self._limit = max(
            limits.PARQUET_ALLOWANCE_BYTES, limits.MAX_PARQUET_EXPANSION * self._stored
        )
        self._parts: dict[tuple[str, str | None], int] = {}
        self._total = 0

    def count(self, path: str, column: str | None, size: int) -> None:
        """Notes that a column of a file, or with None its rows, takes at least `size` bytes."""
        counted = self._parts.get((path, column), 0)
        self._parts[path, column] = max(size, counted)
        self._total += max(size - counted, 0)
        if self._total > self._limit:
            part = "its rows" if column is None else f"its column {column!r}"
            raise limits.OverLimit(
                f"{path} expands too far: with {part}, {self._stored:,} bytes of Parquet decode to "
                f"more than {self._limit / 1e6:,.0f} MB, which is the limit for that size. If the "
                "content is meant, write it again with use_dictionary=False and compression='none'."
            )


def content_bytes(array: Any) -> int:
    """The length of all text and binary values in an Arrow array, counting every repeat."""
    import pyarrow as arrow  # an extra, which whoever has an array has imported
    from pyarrow import compute, types

    if types.is_struct(array.type):
        return sum(content_bytes(field) for field in array.flatten())
    if types.is_dictionary(array.type):
        if not _has_length(array.type.value_type):
            return 0
        lengths = compute.binary_length(array.dictionary).take(array.indices)
    elif types.is_nested(array.type):
        return content_bytes(array.flatten())
    elif _has_length(array.type):
        lengths = compute.binary_length(array.cast(arrow.large_binary()))
    else:
        return 0
    return compute.sum(lengths).as_py() or 0


def _has_length(arrow_type: Any) -> bool:
    return "string" in str(arrow_type) or "binary" in str(arrow_type)
