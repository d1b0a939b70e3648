"""One Parquet file: its images, and its other columns as the `datasets` library describes them."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from classifiers.data.sources import storage
from classifiers.data.sources.cells import PATH_PLURALS, PATH_TITLES, is_image_name, title_key
from classifiers.data.sources.options import format_keys
from classifiers.errors import UserError, import_extra, require

FOLDER_KEY = b"classifiers.folder"  # in the metadata: where relative paths start
_POINTER = b"version https://git-lfs"
_BATCH = 16  # images in memory at once, beside the page that they are in
_IMAGE_TITLES = ("image", "img", "photo", "picture", "jpg", "png")


def arrow(module: str = "pyarrow") -> Any:
    return import_extra(module, "parquet", "pyarrow")


class ParquetFile:
    """Columns go by their titles.

    Attributes:
        stamp: from before anything was read.
        folder: where relative paths start, if the file says.
    """

    def __init__(self, path: str) -> None:
        self.path, self.stamp = path, storage.stamp(path)
        require(
            not storage.archive_file(path),
            f"{path} is a Parquet file in a zip, where it is not read. Unpack the zip.",
        )
        with self._open() as file:
            self._metadata, self.schema = file.metadata, file.schema_arrow
        self.titles: list[str] = self.schema.names
        require(len(set(self.titles)) == len(self.titles), f"{path} has two columns of one title.")
        notes = self.schema.metadata or {}
        self.folder = os.fsdecode(notes.get(FOLDER_KEY, b""))
        self._features: dict[str, Any] = {}
        with contextlib.suppress(ValueError, LookupError, TypeError):
            self._features = dict(json.loads(notes[b"huggingface"])["info"]["features"])

    def __len__(self) -> int:
        return self._metadata.num_rows

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        parquet = arrow("pyarrow.parquet")
        options = dict(buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        try:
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

    def _values(self, column: str, batch_size: int = 4096) -> Iterator[Any]:
        count = 0
        with self._open() as file:
            for batch in file.iter_batches(batch_size, columns=[column], use_threads=False):
                count += len(batch)
                yield from batch.column(0).to_pylist()
            if count != len(self):
                raise OSError(f"{count} rows instead of {len(self)}")

    def kind(self, title: str) -> str:
        """`image`, `text`, `value`, `texts`, `values` or `other`."""
        types, own = arrow().types, self.schema.field(title).type
        if types.is_struct(own):
            return "image" if own.get_field_index("bytes") >= 0 else "other"
        is_list = types.is_nested(own) and hasattr(own, "value_type")
        while hasattr(own, "value_type") and (is_list or types.is_dictionary(own)):
            own = own.value_type
        if types.is_nested(own):
            return "other"
        if "binary" in str(own):
            return "other" if is_list else "image"
        return ("text" if "string" in str(own) else "value") + "s" * is_list

    def class_names(self, title: str) -> list[str] | None:
        """Of a `ClassLabel`, or of a list of them in any of its spellings."""
        feature = self._features.get(title)
        feature = feature[0] if isinstance(feature, list) and feature else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        names = feature.get("names") if isinstance(feature, dict) else None
        is_numbered = title in self.titles and self.kind(title) in ("value", "values")
        return list(map(str, names)) if isinstance(names, list) and is_numbered else None

    def values(self, title: str) -> list[Any]:
        """With names for a `ClassLabel`'s numbers, and None for its -1."""
        names = self.class_names(title)
        if names is None:
            return list(self._values(title))
        known: dict[Any, str | None] = {-1: None, None: None, **dict(enumerate(names))}

        def named(value: Any) -> Any:
            if isinstance(value, list):
                own = [name for name in map(named, value) if name is not None]
                return own if own or not value else None
            if value not in known:
                raise UserError(
                    f"{self.path} has the class {value} in the column {title!r}, but names only "
                    f"{len(names)} classes. Write it again with the right ClassLabel."
                )
            return known[value]

        return list(map(named, self._values(title)))

    def image_column(self) -> str | None:
        """None if there are only paths, as text."""
        found = [title for title in self.titles if self.kind(title) == "image"]
        found = [title for title in found if title_key(title) in _IMAGE_TITLES] or found
        choices = " or ".join(format_keys({"path_column": title}) for title in found)
        require(len(found) < 2, f"{self.path} has several columns of images. Choose {choices}.")
        return next(iter(found), None)

    def _is_struct(self, title: str) -> bool:
        return arrow().types.is_struct(self.schema.field(title).type)

    def paths(self, title: str | None) -> list[str]:
        """What the images of that column are called: by their own paths, or else by a column of
        file names. Empty for an image with no name."""
        if title and self._is_struct(title) and "path" in self.schema.field(title).type.names:
            own = [value and value["path"] for value in self._values(f"{title}.path")]
            if any(own):
                return [path or "" for path in own]
        for other in self.titles:
            if self.kind(other) == "text" and title_key(other) in PATH_TITLES + PATH_PLURALS:
                own = [path or "" for path in self._values(other)]
                if 2 * sum(map(is_image_name, own)) > len(own):
                    return own
        return [""] * len(self)

    def resolve(self, path: str) -> str:
        """The file that a row names."""
        folder = self.folder or os.path.dirname(self.path)
        places = [os.path.normpath(os.path.join(folder, up, path)) for up in ("", "..")]
        return next(filter(storage.is_file, places), places[0])

    def images(self, title: str) -> Iterator[bytes | None]:
        if not self._is_struct(title):
            return self._values(title, _BATCH)
        return (value and value["bytes"] for value in self._values(f"{title}.bytes", _BATCH))

    def image_bytes(self, title: str) -> int:
        """About what the images take. 0 if the column holds only their paths."""
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        return sum(
            chunk.total_uncompressed_size
            for group in groups
            for chunk in map(group.column, range(group.num_columns))
            if chunk.path_in_schema in (title, f"{title}.bytes")
            and not (chunk.statistics and chunk.statistics.null_count == group.num_rows)
        )
