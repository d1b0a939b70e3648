"""The layout `food101`: `images/<class>/`, with lists of each split's images in `meta/`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import SPLITS, TEST, TRAIN, VAL, Catalog, split_in_name
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.evidence import Keys, Unexplained, UnusedLabels
from classifiers.data.layouts.published import is_food101
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.table_files import table_names
from classifiers.data.storage.walk import list_folder
from classifiers.data.tables.cells import is_image_name
from classifiers.data.tables.table_text import TableText, stated_encoding, unknown_encoding
from classifiers.utils.errors import UserError


@dataclass
class Food101Layout(Layout):
    name = "food101"
    keys = ("encoding",)
    has_label_table = True

    numbers: set[tuple[str, str]] = field(default_factory=set)  # each folder, with a line's number

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        folder = root.unwrapped.folder
        if is_food101(root.storage, folder):
            yield cls(root)
        elif root.options.layout == cls.name:
            raise UserError(
                f"layout=food101 needs images/ and meta/train.txt in {folder}." + KEY_HINT
            )

    def read(self, options: ReadOptions) -> Catalog:
        builder = self.root.builder
        builder.watch(os.path.join(builder.base, "meta"))
        for split in (TRAIN, TEST):
            builder.watch(file := os.path.join(builder.base, "meta", f"{SPLITS[split]}.txt"))
            if builder.storage.is_file(file):
                self._add_list(file, split, options)
        return self.build_catalog("Food-101 layout", options)

    def _add_list(self, file: str, split: int, options: ReadOptions) -> None:
        storage, classes = self.root.storage, defaultdict(list)
        text = TableText(storage, file, stated_encoding(storage, file, options))
        if not text.is_decoded:
            raise unknown_encoding(file)
        for number, line in text.lines():
            if not (line := line.strip()):
                continue
            label, slash, _ = (name := line.replace("\\", "/")).partition("/")
            if not slash:
                cause = f"{file}, line {number}: expected class/image, not {line[:200]!r}."
                raise Ambiguous(cause, [{"layout": "table"}] if options.layout == "auto" else [])
            if match := re.search(r"(?<!\s)\s+(\d+)$", name):  # look-alikes add the class's number
                name = name[: match.start()]
                self.numbers.add((label, match[1]))
            classes[label].append(f"images/{name}" if is_image_name(name) else f"images/{name}.jpg")
        for label, names in classes.items():
            self.root.builder.add(sorted(names), label, split)

    def unexplained(self, catalog: Catalog) -> list[Unexplained]:
        """Other datasets have the same folders, with lists that say more than Food-101's."""
        meta, found = os.path.join(catalog.base, "meta"), list[Unexplained]()
        if any(len(set(column)) < len(self.numbers) for column in zip(*self.numbers)):
            found.append(
                UnusedLabels(f"The numbers in the lists in {meta} do not follow the folders.")
            )
        for name in table_names(list_folder(self.root.storage, meta)):
            if split_in_name(name) == VAL:
                found.append(UnusedLabels(f"Food-101's layout has no place for {meta}/{name}."))
        return found

    def rivals(self, catalog: Catalog) -> list[Keys]:
        return [{"layout": "table"}]
