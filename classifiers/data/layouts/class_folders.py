"""The layout `class_folders`: a folder for each class, with or without split folders above."""

import os
from collections.abc import Iterator
from typing import Self

from classifiers.data.index.catalog import TRAIN
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.folder_evidence import (
    alike_folders,
    inner_folders,
    masks_in_classes,
    not_classes,
    unlabelled_folders,
)
from classifiers.data.layouts.folders import FolderNamesLayout
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.shared_images import shared_images
from classifiers.data.storage.walk import Entries
from classifiers.utils.errors import some_of


class ClassFoldersLayout(FolderNamesLayout):
    name = "class_folders"

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        yield cls.of(root)  # any folder can be read so, which is why this layout is tried last

    def add_images(self, options: ReadOptions) -> str:
        return "class folders" + self.add_splits(options)

    def classes_in(self, folder: str, entries: Entries, split: int) -> dict[str, list[str]]:
        """Each subfolder is a class, with all that is nested in it."""
        builder, options = self.root.builder, self.root.options
        path = os.path.join(builder.base, folder).rstrip("/")
        below = {name: builder.images_below(os.path.join(folder, name)) for name in entries.folders}
        classes = {name: images for name, images in below.items() if images}
        if empty := [name for name in below if name not in classes]:
            builder.warnings.append(
                f"Empty class folders in {path} are left out: {some_of(empty)}."
            )
        trained, label_map = builder.classes(TRAIN), options.label_map or LabelMap()
        self.findings += unlabelled_folders(classes, split, trained, label_map)
        if classes and not trained:
            depth = path.count("/") - self.root.path.rstrip("/").count("/")
            self.findings += masks_in_classes(depth, classes)
            self.findings += not_classes(path, classes)
            self.findings += alike_folders(classes, label_map)
            self.findings += inner_folders(builder.base, folder, classes)
            if options.layout == "auto" and options.multi_label is None:
                self.findings += shared_images(builder, {(n,): v for n, v in classes.items()})
        return classes
