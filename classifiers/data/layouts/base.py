"""The base class of layouts. `registry.py` lists them."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from classifiers.data import limits
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.evidence import Keys, Unexplained
from classifiers.data.layouts.root import DatasetRoot
from classifiers.utils.errors import UserError


@dataclass
class Layout(abc.ABC):
    """One way of arranging and labelling images. An instance is a proposed reading of one root.

    A subclass keeps in its fields what `detect` has learnt, so that `read` need not look again.

    Attributes:
        name: the value of the key `layout` that selects it.
        keys: the other keys that it takes, apart from `multi_label`. Any further one is refused.
    """

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()
    has_label_table: ClassVar[bool] = False  # then `encoding` is the table's, as well as a zip's

    root: DatasetRoot

    @classmethod
    @abc.abstractmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        """Yields the reading that it proposes for a folder, if any. It adds no images.

        Raises `UserError` if the user stated this layout and the folder does not have it.
        """

    @classmethod
    def detect_file(cls, root: DatasetRoot) -> Iterator[Self]:
        """As `detect`, for a root that is a single file."""
        yield from ()

    @abc.abstractmethod
    def read(self, options: ReadOptions) -> Catalog:
        """Adds the images to `root.builder`, and returns the result of `build_catalog`."""

    def unexplained(self, catalog: Catalog) -> list[Unexplained]:
        """The images and label files that `catalog`, the result of `read`, leaves unexplained."""
        return []

    def rivals(self, catalog: Catalog) -> list[Keys]:
        """The keys of other readings that are worth a trial if this one is in doubt."""
        return []

    def build_catalog(
        self, description: str, options: ReadOptions, table_keys: Sequence[dict[str, Any]] = ()
    ) -> Catalog:
        """`description` is for the log. `table_keys` say how each table was read."""
        root, builder = self.root, self.root.builder
        if not len(builder):
            problem = f"There are no images in {root.path}."
            problem = f"{root.path} has no labelled images." if root.is_file else problem
            raise UserError(next(iter(builder.problems.values()), problem))
        builder.chosen = _guessed_keys(self.name, table_keys, options, builder.multi_label)
        catalog = builder.build(description)
        _check_classes(root.path, catalog)
        return catalog


def _check_classes(root: str, catalog: Catalog) -> None:
    limits.check_classes(root, len(catalog.classes))
    if catalog.label_sets is not None or catalog.has_only_flags:
        flags, unit = len(catalog) * len(catalog.classes), "0/1 labels (images times classes)"
        advice = "Keep only the labels that are needed."
        limits.check_limit(flags, limits.MAX_LABEL_FLAGS, root, unit, advice)


def _guessed_keys(
    layout: str, tables: Sequence[dict[str, Any]], options: ReadOptions, multi_label: bool
) -> dict[str, Any]:
    """The keys that were not stated, and that hold for every table."""
    keys: dict[str, Any] = {"layout": layout} if options.layout == "auto" else {}
    for key, value in tables[0].items() if tables else ():
        if value is not None and not options.stated([key]) and all(t[key] == value for t in tables):
            keys[key] = value
    return keys | ({"multi_label": True} if multi_label and not options.says_several else {})
