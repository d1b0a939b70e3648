"""The keys that say how a root is read. docs/labels.md describes them."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.patterns import PathPattern
from classifiers.utils.errors import UserError, require

Column = str | int  # a title, or a position from 0

TRAINING_PREFIX = "dataloader.train.dataset."
COLUMN_KEYS = ("path_column", "label_column", "number_column", "split_column", "group_column")
FILE_KEYS = ("label_file", "image_folder", "image_suffix")
TABLE_KEYS = (*COLUMN_KEYS, *FILE_KEYS, "sheet", "label_separator", "decimal_mark", "encoding")
# Ends each message that suggests a key. Other commands take the key without a prefix.
KEY_HINT = f" (In training, put `{TRAINING_PREFIX}` before the key.)"


@dataclass(frozen=True)
class ReadOptions:
    """The keys that say how to read a root. Any that is None or `auto` is detected.

    A new key is a field here, an argument of `ImageDataset` and a line in the checkpoint's
    `_DatasetKeys`. Lists and mappings may be given in any form, and are stored as hashable ones.
    """

    layout: str = "auto"
    label_pattern: str | None = None
    path_column: Column | None = None
    label_column: Column | tuple[Column, ...] | None = None
    number_column: Column | tuple[Column, ...] | None = None  # False means no numbers
    decimal_mark: str | None = None
    split_column: Column | None = None  # False means no splits
    group_column: Column | None = None  # False means no groups
    multi_label: bool | None = None
    label_separator: str | None = None
    encoding: str | None = None
    label_file: str | tuple[str, ...] | None = None
    image_folder: str | tuple[str, ...] | None = None
    image_suffix: str | None = None
    sheet: str | None = None
    zip_encoding: str | None = None
    label_map: LabelMap | None = None
    join_copies: bool | None = None  # whether copies in several class folders are one image

    def __post_init__(self) -> None:
        for key in ("label_column", "number_column"):
            if not isinstance(columns := getattr(self, key), str | int | float | None):
                object.__setattr__(self, key, tuple(columns))
                require(len(columns), f"{key} is an empty list. Name the columns.")
        for key in self.stated(["label_file", "image_folder"]):
            object.__setattr__(self, key, _as_paths(key, getattr(self, key)))
        if self.sheet is not None:
            object.__setattr__(self, "sheet", str(self.sheet))
        object.__setattr__(self, "label_map", LabelMap(self.label_map) or None)
        if self.label_pattern is not None:
            _check_pattern(self.label_pattern)
        for key, column in self.columns():
            require(
                (isinstance(column, str) and column) or (type(column) is int and column >= 0),
                f"{key} takes a column's title, or its position from 0, not {column!r}.",
            )
        require(
            self.multi_label in (None, True, False),
            f"multi_label must be true, false or null, not {self.multi_label!r}.",
        )
        require(
            self.decimal_mark in (None, ".", ","),
            f"decimal_mark must be '.' or ',', not {self.decimal_mark!r}.",
        )
        require(
            not (self.label_separator and self.in_use(["number_column"])),
            "label_separator cannot be used with number_column. Beside numbers, each label needs "
            "a 0/1 column.",
        )
        require(self.label_separator != "", "label_separator is empty. For a space, write ' '.")
        require(
            not self.label_separator or self.multi_label is not False,
            "label_separator means several labels an image, but multi_label is false.",
        )
        for key in self.stated(["encoding", "zip_encoding"]):
            _check_encoding(key, getattr(self, key))

    def mapped(self, label: str) -> str | None:
        """Returns a label or a cell after `label_map`, or None if the map drops it."""
        return self.label_map.rename(label) if self.label_map else label

    def columns(self) -> list[tuple[str, Column]]:
        """Returns the key and the value of each stated column."""
        values = ((key, getattr(self, key)) for key in self.in_use(COLUMN_KEYS))
        return [(key, one) for key, v in values for one in (v if isinstance(v, tuple) else [v])]

    def stated(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]

    def in_use(self, keys: Iterable[str]) -> list[str]:
        """The stated keys, without those such as `group_column=false`, which ask for no column."""
        optional = ("group_column", "split_column", "number_column")
        unused = [key for key in optional if getattr(self, key) is False]
        return [key for key in self.stated(keys) if key not in unused]

    def as_arguments(self) -> dict[str, Any]:
        """Returns the keys that differ from their defaults, as plain values."""
        keys = {k: value for k, value in vars(self).items() if value != getattr(ReadOptions, k)}
        return keys | ({"label_map": dict(self.label_map)} if self.label_map else {})

    @property
    def names_labels(self) -> bool:
        """Whether a key says which columns are to be predicted."""
        return bool(self.in_use(["label_column", "number_column"]))

    @property
    def says_several(self) -> bool:
        return bool(self.multi_label or self.label_separator)

    @property
    def asks_for_table(self) -> bool:
        """Whether the layout is stated as a table, or is open and a table's keys are stated."""
        keys = self.in_use((*COLUMN_KEYS, *FILE_KEYS, "sheet", "label_separator"))
        has_keys = keys and not self.label_pattern
        return self.layout == "table" or (self.layout == "auto" and bool(has_keys))

    def refuse_unused(self, usable: Iterable[str], root: str, layout: str) -> None:
        for key in self.in_use(k for k in ("label_pattern", *TABLE_KEYS) if k not in usable):
            raise UserError(
                f"{root} is read as layout={layout}, which has no use for {key} here. Leave out "
                f"{key}, or state another layout." + KEY_HINT
            )


def _as_paths(key: str, value: Any) -> str | tuple[str, ...]:
    """A folder's name may arrive as a number, such as 2019."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    paths = tuple(map(str, value if is_list else [value]))
    require(paths and all(paths), f"{key} is empty. Give a path, or leave the key out.")
    for path in filter(os.path.isabs, paths):  # the key is stored in models that are handed on
        raise UserError(f"{key} takes a path that starts from the dataset's root, not {path}.")
    return paths if is_list else paths[0]


def _check_encoding(key: str, name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"{key} {name!r} is unknown. Give Python's name for it, such as cp1251, shift_jis or "
            "gbk."
        ) from error


def _check_pattern(pattern: str) -> None:
    groups = PathPattern("label_pattern", pattern).groups
    require(groups, f"label_pattern {pattern} has no group. Put the label's part in parentheses.")


def format_keys(chosen: Mapping[str, Any], prefix: str = "") -> str:
    """Writes keys and values as overrides that can be pasted into a shell."""
    return " ".join(f"{prefix}{key}={_quote(_typed(value))}" for key, value in chosen.items())


def format_key(key: str, value: Any) -> str:
    """Writes one key as `format_keys` does."""
    return format_keys({key: value})


def _quote(text: str) -> str:
    """Quotes for a shell. A comma is quoted too, or it would look like punctuation in a message."""
    return "','" if text == "," else shlex.quote(text)


def _typed(value: Any, in_list: bool = False) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_typed(item, True) for item in value)}]"
    if isinstance(value, Mapping):
        return json.dumps(dict(value), ensure_ascii=False)
    if not isinstance(value, str):
        return json.dumps(value)
    if in_list:
        is_bare = re.fullmatch(r"[^\W\d]([\w -]*\w)?", value)
        return value if is_bare else json.dumps(value, ensure_ascii=False)
    # Quotes keep as text what would pass for a number, a list or null.
    needs_quotes = re.fullmatch(r"[-+.\d_e]+|null|none|[\[{'\"].*|\(.*\)", value, re.I | re.S)
    return f'"{value}"' if needs_quotes else value
