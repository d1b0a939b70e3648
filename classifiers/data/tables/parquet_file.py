"""One Parquet file: its images, and its other columns as the `datasets` library describes them."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.stamps import stamp
from classifiers.data.storage.zip_archive import archive_file
from classifiers.data.tables.cells import PATH_PLURALS, PATH_TITLES, is_image_name, title_key
from classifiers.data.tables.parquet_size import (
    BYTES_PER_ROW,
    BYTES_PER_VALUE,
    DecodedSize,
    content_bytes,
)
from classifiers.utils.errors import UserError, import_extra, require, some_of

FOLDER_KEY = b"classifiers.folder"  # in the metadata: where relative paths start
_POINTER = b"version https://git-lfs"
_BATCH = 16  # images in memory at once, beside the page that they are in
_BATCH_BYTES = 64_000_000  # the most that a batch of repeated values can decode to
_IMAGE_TITLES = ("image", "img", "photo", "picture", "jpg", "png")


def arrow(module: str = "pyarrow") -> Any:
    return import_extra(module, "parquet", "pyarrow")


def open_parquet_files(paths: Sequence[str]) -> list["ParquetFile"]:
    """The files of one dataset, which are held to the limits together."""
    size, files, rows, cells = DecodedSize(paths), [], 0, 0
    for path in paths:
        files.append(file := ParquetFile(path, size))
        rows, cells = rows + len(file), cells + len(file) * len(files[0].titles)
        subject = path if len(files) == 1 else f"{path}, with the files before it,"
        advice = "Keep only the rows and columns that are needed."
        limits.check_limit(rows, limits.MAX_ROWS, subject, "rows", advice)
        limits.check_limit(cells, limits.MAX_CELLS, subject, "cells (rows times columns)", advice)
        size.count(path, None, len(file) * (BYTES_PER_ROW + BYTES_PER_VALUE * len(files[0].titles)))
    return files


class ParquetFile:
    """Reads the columns of one Parquet file, by their titles.

    `stamp` is the file's stamp from before anything was read. `folder` is where relative image
    paths start, if the file's metadata says.
    """

    def __init__(self, path: str, size: DecodedSize | None = None) -> None:
        self.path, self.stamp = path, stamp(path)
        self._size = size or DecodedSize([path])
        self._measured: dict[str, int] = {}
        require(
            not archive_file(path),
            f"{path} is a Parquet file in a zip, where it is not read. Unpack the zip.",
        )
        with self._open() as file:
            self._metadata, self.schema = file.metadata, file.schema_arrow
        self.titles: list[str] = self.schema.names
        limits.check_limit(len(self.titles), limits.MAX_COLUMNS, path, "columns", "Drop some.")
        stored_columns = map(self._metadata.schema.column, range(self._metadata.num_columns))
        self._leaf_paths = {column.path: n for n, column in enumerate(stored_columns)}
        require(len(set(self.titles)) == len(self.titles), f"{path} has two columns of one title.")
        notes = self.schema.metadata or {}
        self.folder = os.fsdecode(notes.get(FOLDER_KEY, b""))
        self._features: dict[str, Any] = {}
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            self._features = dict(json.loads(notes[b"huggingface"])["info"]["features"])

    def __len__(self) -> int:
        return self._metadata.num_rows

    @contextlib.contextmanager
    def _open(self, **options: Any) -> Iterator[Any]:
        parquet = arrow("pyarrow.parquet")
        options |= dict(buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        try:
            FolderStorage().file_size(self.path)  # refuses a pipe, which would wait for a writer
            with open(self.path, "rb") as stream:
                require(
                    stream.read(len(_POINTER)) != _POINTER,
                    f"{self.path} is only Git LFS's pointer to a file. Run `git lfs pull` there.",
                )
                yield parquet.ParquetFile(stream, **options)
        except (arrow().ArrowException, OSError, UnicodeError) as error:
            if reason := getattr(error, "strerror", None):
                raise UserError(f"Cannot read {self.path}: {reason}.") from error
            raise UserError(
                f"{self.path} is cut short, damaged or no Parquet file "
                f"({' '.join(str(error).split())[:80]}). Download or copy it again."
            ) from error

    def _positions(self, column: str) -> list[int]:
        """The positions of the stored columns that make up `column`: itself, or its
        lists' items."""
        exact = self._leaf_paths.get(column)
        below = (n for path, n in self._leaf_paths.items() if path.startswith(f"{column}."))
        return list(below) if exact is None else [exact]

    def _chunks(self, column: str) -> list[list[Any]]:
        """The metadata of a column in each row group."""
        positions = self._positions(column)
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        return [[group.column(position) for position in positions] for group in groups]

    def _arrays(self, column: str, is_image: bool, keep_encoded: bool = False) -> Iterator[Any]:
        """A column in batches. With `keep_encoded`, text that the file stores once is held once."""
        groups, count = self._chunks(column), 0
        encodings = {name for chunks in groups for chunk in chunks for name in chunk.encodings}
        keep_encoded &= not any(name.startswith("DELTA") for name in encodings)  # not supported
        as_dictionary = [chunk.path_in_schema for chunks in groups[:1] for chunk in chunks]
        with self._open(read_dictionary=as_dictionary if keep_encoded else None) as file:
            for group, chunks in enumerate(groups):
                batch_size = _BATCH if is_image else 65_536
                if is_image or (column not in self._measured and not keep_encoded):
                    # Each value may be as large as all of its chunk.
                    largest = sum(chunk.total_uncompressed_size for chunk in chunks)
                    batch_size = min(batch_size, max(1, _BATCH_BYTES // max(largest, 1)))
                for batch in file.iter_batches(batch_size, [group], [column], use_threads=False):
                    if (count := count + len(batch)) > len(self):
                        raise OSError(f"more rows than {len(self)}")
                    yield batch.column(0)
            if count != len(self):
                raise OSError(f"{count} rows instead of {len(self)}")

    def _measure(self, column: str, is_image: bool) -> int:
        """The bytes of a column's text or images. Refuses a column that expands too far."""
        if column not in self._measured:
            chunks = [chunk for chunks in self._chunks(column) for chunk in chunks]
            fixed = BYTES_PER_VALUE * sum(chunk.num_values for chunk in chunks)
            encoded = sum(chunk.total_uncompressed_size for chunk in chunks)
            self._size.count(self.path, column, max(fixed, encoded))
            content = 0
            if any("BYTE_ARRAY" in chunk.physical_type for chunk in chunks):
                for array in self._arrays(column, is_image, keep_encoded=not is_image):
                    content += content_bytes(array)
                    self._size.count(self.path, column, fixed + content)
            self._measured[column] = content
        return self._measured[column]

    def _values(self, column: str, is_image: bool = False) -> Iterator[Any]:
        self._measure(column, is_image)
        for array in self._arrays(column, is_image):
            yield from array.to_pylist()

    def kind(self, title: str) -> str:
        """The type of a column: `image`, `text`, `value`, a list (`texts`, `values`) or `other`."""
        types, arrow_type = arrow().types, self.schema.field(title).type
        if types.is_struct(arrow_type):
            return "image" if arrow_type.get_field_index("bytes") >= 0 else "other"
        is_list = types.is_nested(arrow_type) and hasattr(arrow_type, "value_type")
        while hasattr(arrow_type, "value_type") and (is_list or types.is_dictionary(arrow_type)):
            arrow_type = arrow_type.value_type
        if types.is_nested(arrow_type):
            return "other"
        if "binary" in str(arrow_type):
            return "other" if is_list else "image"
        return ("text" if "string" in str(arrow_type) else "value") + "s" * is_list

    def class_names(self, title: str) -> list[str] | None:
        """The class names of a Hugging Face `ClassLabel` column, or of a list of such labels."""
        feature = self._features.get(title)
        feature = feature[0] if isinstance(feature, list) and feature else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        names = feature.get("names") if isinstance(feature, dict) else None
        is_numbered = title in self.titles and self.kind(title) in ("value", "values")
        return list(map(str, names)) if isinstance(names, list) and is_numbered else None

    def values(self, title: str) -> list[Any]:
        """A column's values. A `ClassLabel`'s numbers become names, and its -1 becomes None."""
        names = self.class_names(title)
        if names is None:
            return list(self._values(title))
        name_of: dict[Any, str | None] = {-1: None, None: None, **dict(enumerate(names))}

        def named(value: Any) -> Any:
            if isinstance(value, list):
                labels = [name for name in map(named, value) if name is not None]
                return labels if labels or not value else None
            if value not in name_of:
                raise UserError(
                    f"{self.path} has the class {value} in the column {title!r}, but names only "
                    f"{len(names)} classes. Write it again with the right ClassLabel."
                )
            return name_of[value]

        return list(map(named, self._values(title)))

    def image_column(self) -> str | None:
        """The title of the column of images, or None if the file has only their paths."""
        titles = [title for title in self.titles if self.kind(title) == "image"]
        titles = [title for title in titles if title_key(title) in _IMAGE_TITLES] or titles
        if len(titles) > 1:
            cause = f"{self.path} has several columns of images: {some_of(titles)}."
            raise Ambiguous(cause, [{"path_column": title} for title in titles])
        return next(iter(titles), None)

    def _is_struct(self, title: str) -> bool:
        return arrow().types.is_struct(self.schema.field(title).type)

    def paths(self, title: str | None) -> list[str]:
        """The name of each image in a column, or "" if it has none.

        It is the path stored with the image, or else the cell in a column of file names.
        """
        if title and self._is_struct(title) and "path" in self.schema.field(title).type.names:
            names = [value and value["path"] for value in self._values(f"{title}.path")]
            if any(names):
                return [path or "" for path in names]
        for other in self.titles:
            if self.kind(other) == "text" and title_key(other) in PATH_TITLES + PATH_PLURALS:
                names = [path or "" for path in self._values(other)]
                if 2 * sum(map(is_image_name, names)) > len(names):
                    return names
        return [""] * len(self)

    def resolve(self, path: str) -> str:
        """The file that a row names."""
        folder = self.folder or os.path.dirname(self.path)
        places = [os.path.normpath(os.path.join(folder, up, path)) for up in ("", "..")]
        return next((place for place in places if storage_at(place).is_file(place)), places[0])

    def _content_column(self, title: str) -> str:
        return f"{title}.bytes" if self._is_struct(title) else title

    def images(self, title: str) -> Iterator[bytes | None]:
        values = self._values(self._content_column(title), is_image=True)
        return (value and value["bytes"] for value in values) if self._is_struct(title) else values

    def has_images(self, title: str) -> bool:
        """False if the column holds only their paths."""
        return any(
            not (chunk.statistics and chunk.statistics.null_count == chunk.num_values)
            for chunks in self._chunks(self._content_column(title))
            for chunk in chunks
        )

    def image_bytes(self, title: str) -> int:
        """The total size of the images. They must be read, since the metadata counts
        repeats once."""
        return self._measure(self._content_column(title), is_image=True)
