"""Turns in-memory data (a `datasets.Dataset` or `DatasetDict`, or a pandas table) into a root.

The data is written to the cache as Parquet, in a folder named by a digest of its content. So
the run's config holds an ordinary path, and the same data always gives the same path.
"""

import hashlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from classifiers.data.tables.parquet_file import FOLDER_KEY, arrow
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import atomic_write

_ROWS_IN_A_GROUP = 100
Parts = Callable[[], Iterable[Any]]  # gives a split as Arrow tables of one schema


def as_root(data: Any) -> Any:
    """Returns the cached folder for in-memory data. Any other value is returned unchanged."""
    if _is_instance(data, "pandas", "DataFrame"):
        require(len(data), "The table has no rows.")
        table = _from_pandas(data)
        return _store({"data": lambda: [table]})
    if _is_instance(data, "datasets", "Dataset"):
        require(len(data), "The dataset has no rows.")
        return _store({"data": partial(_from_dataset, data)})
    if _is_instance(data, "datasets", "DatasetDict"):
        splits = {
            re.sub(r"\W", "_", str(name)): split for name, split in data.items() if len(split)
        }
        require(splits, "The dataset has no rows.")
        return _store({name: partial(_from_dataset, split) for name, split in splits.items()})
    require(
        not (
            _is_instance(data, "datasets", "IterableDataset")
            or _is_instance(data, "datasets", "IterableDatasetDict")
        ),
        "A streamed dataset cannot be shuffled or resumed. Load it without streaming=True.",
    )
    return data


def _is_instance(data: Any, module: str, name: str) -> bool:
    """Avoids importing `module`: a caller who has such an object has already imported it."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _from_dataset(dataset: Any) -> Iterator[Any]:
    schema = dataset.features.arrow_schema  # which has the names of the classes
    for table in dataset.with_format("arrow").iter(_ROWS_IN_A_GROUP):
        yield table.select(schema.names).cast(schema).combine_chunks()


def _from_pandas(frame: Any) -> Any:
    frame = frame.reset_index(drop=frame.index.name in (None, *frame.columns))
    columns = []
    for title, column in frame.items():
        cells = [None if gap else _as_builtin(cell) for cell, gap in zip(column, column.isna())]
        kinds = set(map(type, cells)) - {type(None)}
        if list in kinds:  # a lone label among lists
            cells = [cell if isinstance(cell, list | None) else [cell] for cell in cells]
        elif str in kinds:
            cells = [None if cell is None else str(cell) for cell in cells]
        try:
            columns.append(arrow().array(cells))
        except (arrow().ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(
                f"The table's column {title!r} holds neither paths nor labels "
                f"({str(error)[:80]}). Drop it."
            ) from error
    return arrow().table(columns, names=list(map(str, frame.columns)))


def _as_builtin(cell: Any) -> Any:
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    if isinstance(cell, list | tuple | set | frozenset):
        return list(
            map(_as_builtin, sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell)
        )
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


class _Digest(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return len(data)


def _store(splits: dict[str, Parts]) -> str:
    digest = _Digest()
    for name, parts in sorted(splits.items()):
        digest.write(name.encode())
        _write(parts, digest)
    folder = cache_folder().absolute() / "tables" / digest.hash.hexdigest()[:24]
    for name, parts in splits.items():
        if not (path := folder / f"{name}.parquet").exists():
            with atomic_write(path) as file:
                _write(parts, file)
    return str(folder)


def _write(parts: Parts, file: IO[bytes] | io.RawIOBase) -> None:
    first = next(iter(parts()))
    notes = dict(first.schema.metadata or {})
    if not any(all(map(_needs_no_folder, column.to_pylist())) for column in first.columns):
        notes[FOLDER_KEY] = os.getcwdb()
    schema = first.schema.with_metadata(notes)
    with arrow("pyarrow.parquet").ParquetWriter(file, schema, compression="none") as writer:
        for table in parts():
            writer.write_table(table)


def _needs_no_folder(cell: Any) -> bool:
    """Whether the cell holds an image or an absolute path, and so needs no working folder."""
    cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    return isinstance(cell, bytes) or (isinstance(cell, str) and os.path.isabs(cell))
