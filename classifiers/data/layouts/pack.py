"""The layout `pack`: what `classifiers pack` writes. Its index is a finished catalog."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.storage.pack import is_pack, open_pack
from classifiers.utils.errors import require


class PackLayout(Layout):
    name = "pack"
    keys = ("group_column",)

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        if is_pack(root.unwrapped.folder) or root.options.layout == cls.name:
            yield cls(root)

    def read(self, options: ReadOptions) -> Catalog:
        folder = self.root.unwrapped.folder
        catalog = open_pack(folder)
        options.refuse_unused(["group_column"] if len(catalog.groups) else [], folder, "pack")
        require(
            (catalog.label_sets is None and not catalog.has_only_flags)
            or options.multi_label is not False,
            f"The pack {folder} has several labels an image. Leave out multi_label=false."
            + KEY_HINT,
        )
        if options.group_column is False:
            catalog = dataclasses.replace(catalog, groups=catalog.groups[:0])
        if options.multi_label and catalog.label_sets is None and not catalog.targets:
            return dataclasses.replace(
                catalog, label_sets=[[n] for n in range(len(catalog.classes))]
            )
        return catalog
