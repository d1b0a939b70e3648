"""The layout `leaf_folders`: the innermost folders are the classes, however deep they lie."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Self

from classifiers.data.index.catalog import TRAIN
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.folder_evidence import not_classes
from classifiers.data.layouts.folders import FolderNamesLayout
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.storage.walk import Entries
from classifiers.utils.errors import some_of


class LeafFoldersLayout(FolderNamesLayout):
    name = "leaf_folders"

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        if root.options.layout == cls.name:
            yield cls.of(root)

    def add_images(self, options: ReadOptions) -> str:
        return "leaf folders" + self.add_splits(options)

    def classes_in(self, folder: str, entries: Entries, split: int) -> dict[str, list[str]]:
        """Each folder that holds images is a class."""
        builder, classes = self.root.builder, defaultdict(list)
        for name in entries.folders:
            for image in builder.images_below(os.path.join(folder, name)):
                classes[image.rsplit("/", 2)[-2]].append(image)
        path = os.path.join(builder.base, folder).rstrip("/")
        shared = [
            name
            for name, images in classes.items()
            if os.path.dirname(images[0]) != os.path.dirname(images[-1])
        ]
        if shared:
            builder.warnings.append(
                f"In {path}, folders of the same name are one class: {some_of(shared)}."
            )
        if classes and split == TRAIN:
            self.findings += not_classes(path, classes)
        return classes
