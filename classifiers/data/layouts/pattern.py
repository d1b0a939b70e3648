"""The layout `pattern`: a regular expression finds the label in each image's path."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Self

from classifiers.data.index.catalog import TRAIN
from classifiers.data.index.patterns import PathPattern
from classifiers.data.index.read_options import KEY_HINT, ReadOptions, format_keys
from classifiers.data.layouts.evidence import ImagesLeftOut
from classifiers.data.layouts.folders import FolderLayout
from classifiers.data.layouts.root import DatasetRoot
from classifiers.utils.errors import require, some_of


class PatternLayout(FolderLayout):
    name = "pattern"
    keys = ("label_pattern", "label_separator", "group_column", "encoding", "sheet")

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        if root.options.label_pattern:
            yield cls.of(root)
        else:
            require(root.options.layout != cls.name, "That layout needs label_pattern.")

    def add_images(self, options: ReadOptions) -> str:
        for split, folder in sorted(self.splits.items()) or [(TRAIN, "")]:
            self._add_split(split, folder, str(options.label_pattern), options.label_separator)
        return "labels in the paths"

    def _add_split(self, split: int, folder: str, pattern: str, separator: str | None) -> None:
        """The label is the first group of `pattern`, searched in each path below the root."""
        root, builder = self.root.path, self.root.builder
        above = os.path.relpath(builder.base, root)
        above = "" if above == "." else f"{above}/"
        find_label = PathPattern("label_pattern", pattern).find
        classes, missed = defaultdict(list), []
        for name in builder.images_below(folder):
            match = find_label(above + name)
            text = match or ""
            labels = {part.strip() for part in (text.split(separator) if separator else [text])}
            if match is not None and (text.strip() or builder.multi_label):
                classes[tuple(sorted(labels - {""}))].append(name)
            else:
                missed.append(above + name)
        self.add_labelled(classes, split)
        path = os.path.join(builder.base, folder).rstrip("/")
        key = format_keys({"label_pattern": pattern})
        if not classes:
            problem = (
                f"{key} finds no label in any path below {root}, such as {some_of(missed, 3)}."
            )
            self.mark_unusable(
                split, path, problem + KEY_HINT if missed else f"{path} has no images."
            )
        elif missed:
            reason = f"have no label by {key}"
            self.findings.append(ImagesLeftOut(len(missed), tuple(missed), reason))
