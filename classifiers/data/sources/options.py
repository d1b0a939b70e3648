"""The keys that say how a root is read. docs/data.md describes them."""

from dataclasses import dataclass

Column = str | int  # a title, or a position from 0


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
