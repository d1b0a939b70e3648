"""The registry of layouts. A new layout is a file with a `Layout` class, and a line here."""

from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.class_folders import ClassFoldersLayout
from classifiers.data.layouts.food101 import Food101Layout
from classifiers.data.layouts.leaf_folders import LeafFoldersLayout
from classifiers.data.layouts.pack import PackLayout
from classifiers.data.layouts.parquet import ParquetLayout
from classifiers.data.layouts.pattern import PatternLayout
from classifiers.data.layouts.shards import ShardsLayout
from classifiers.data.layouts.table import TableLayout
from classifiers.utils.errors import require, suggestion

# With layout=auto, they are asked in this order. Each has files of its own, which those after it
# would leave unexplained.
LAYOUTS: dict[str, type[Layout]] = {
    layout.name: layout
    for layout in (
        ParquetLayout,
        PackLayout,
        ShardsLayout,
        PatternLayout,
        Food101Layout,
        TableLayout,
        ClassFoldersLayout,
        LeafFoldersLayout,
    )
}


def layouts_named(name: str) -> list[type[Layout]]:
    """The layouts to try for a value of the key `layout`. Raises `UserError` for an unknown one."""
    require(
        name in ("auto", *LAYOUTS),
        f"layout must be auto or one of {', '.join(LAYOUTS)}, not {name!r}."
        + suggestion(str(name), LAYOUTS),
    )
    return list(LAYOUTS.values()) if name == "auto" else [LAYOUTS[name]]
