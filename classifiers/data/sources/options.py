"""The keys that say how a root is read. docs/labels.md describes them."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from classifiers.errors import UserError, require, suggestion

Column = str | int  # a title, or a position from 0

TRAINING_PREFIX = "dataloader.train.dataset."
COLUMN_KEYS = ("path_column", "label_column", "split_column", "group_column")
TABLE_KEYS = (*COLUMN_KEYS, "label_separator", "encoding")
# The keys that each layout can use, beside `multi_label`. A split of a layout of folders may be
# labelled by a list.
LAYOUTS = {
    "class_folders": ("path_column", "label_column", "encoding"),
    "leaf_folders": ("path_column", "label_column", "encoding"),
    "pattern": ("label_pattern", "label_separator"),
    "table": TABLE_KEYS,
    "food101": ("encoding",),
    "parquet": (*COLUMN_KEYS, "label_pattern", "label_separator"),
    "shards": (),
    "pack": (),
}


@dataclass(frozen=True)
class ReadOptions:
    """What is None, or `auto`, is guessed."""

    layout: str = "auto"
    label_pattern: str | None = None
    path_column: Column | None = None
    label_column: Column | tuple[Column, ...] | None = None
    split_column: Column | None = None
    group_column: Column | None = None
    multi_label: bool | None = None
    label_separator: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        require(
            self.layout in ("auto", *LAYOUTS),
            f"layout must be auto or one of {', '.join(LAYOUTS)}, not {self.layout!r}."
            + suggestion(str(self.layout), LAYOUTS),
        )
        require(self.label_pattern or self.layout != "pattern", "That layout needs label_pattern.")
        if self.label_pattern is not None:
            _check_pattern(self.label_pattern)
        require(self.label_column != (), "label_column is an empty list. Name the columns.")
        for key, column in self.columns():
            require(
                (isinstance(column, str) and column) or (type(column) is int and column >= 0),
                f"{key} takes a column's title, or its position from 0, not {column!r}.",
            )
        require(
            self.multi_label in (None, True, False),
            f"multi_label must be true, false or null, not {self.multi_label!r}.",
        )
        require(self.label_separator != "", "label_separator is empty. For a space, write ' '.")
        require(
            not self.label_separator or self.multi_label is not False,
            "label_separator means several labels an image, but multi_label is false.",
        )
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError) as error:
            raise UserError(
                f"encoding {self.encoding!r} is unknown. Give Python's name for it, such as "
                "cp1251, shift_jis or gbk."
            ) from error

    def columns(self) -> list[tuple[str, Column]]:
        """Every column that is stated, with its key."""
        values = ((key, getattr(self, key)) for key in self.stated(COLUMN_KEYS))
        return [(key, one) for key, v in values for one in (v if isinstance(v, tuple) else [v])]

    def stated(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]

    @property
    def says_several(self) -> bool:
        return bool(self.multi_label or self.label_separator)

    def refuse_unused(self, usable: Iterable[str], root: str, layout: str) -> None:
        for key in self.stated(k for k in ("label_pattern", *TABLE_KEYS) if k not in usable):
            raise UserError(
                f"{root} is read as layout={layout}, which has no use for {key} here. Leave out "
                f"{key}, or state another layout."
            )


def _check_pattern(pattern: str) -> None:
    try:
        groups = re.compile(pattern).groups
    except (re.error, TypeError) as error:
        raise UserError(f"label_pattern {pattern} is no regular expression: {error}.") from error
    require(groups, f"label_pattern {pattern} has no group. Put the label's part in parentheses.")


def format_keys(chosen: Mapping[str, Any], prefix: str = "") -> str:
    """As overrides that can be pasted into a shell."""
    return " ".join(f"{prefix}{key}={_quote(_typed(value))}" for key, value in chosen.items())


def _quote(text: str) -> str:
    """A bare comma would be lost among a sentence's own."""
    return "','" if text == "," else shlex.quote(text)


def _typed(value: Any, in_list: bool = False) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_typed(item, True) for item in value)}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if in_list:
        is_bare = re.fullmatch(r"[^\W\d]([\w -]*\w)?", value)
        return value if is_bare else json.dumps(value, ensure_ascii=False)
    # Quotes keep as text what would pass for a number, a list or null.
    needs_quotes = re.fullmatch(r"[-+.\d_e]+|null|none|[\[{'\"].*|\(.*\)", value, re.I | re.S)
    return f'"{value}"' if needs_quotes else value
