"""What the layouts `class_folders`, `leaf_folders` and `pattern` share: labels in the paths."""

import abc
import dataclasses
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from classifiers.data.index.ambiguity import Ambiguous, UnlabelledImages
from classifiers.data.index.catalog import SPLITS, TEST, TRAIN, Catalog
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.evidence import ImagesLeftOut, Keys, NotClasses, Unexplained
from classifiers.data.layouts.flat_split import add_flat_split
from classifiers.data.layouts.folder_evidence import (
    NO_LABELS_EXPECTED,
    name_patterns,
)
from classifiers.data.layouts.label_files import (
    likely_tables,
    other_files,
    unread_formats,
    unused_labels,
)
from classifiers.data.layouts.parquet_files import is_parquet
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.shared_images import Labelled, join_copies
from classifiers.data.layouts.side_tables import with_groups_from_tables
from classifiers.data.layouts.split_folders import has_class_folders
from classifiers.data.storage.walk import Entries, find_images, list_folder
from classifiers.data.tables.cells import reason_of
from classifiers.data.tables.formats.unreadable import looks_like_labels
from classifiers.utils.errors import UserError, require, some_of

_FILE_KEYS = ("encoding", "sheet")
_MAX_ROOTS = 3


@dataclass
class FolderLayout(Layout):
    """A layout whose paths hold the labels. A table beside the images may give their groups."""

    splits: dict[int, str]  # the folder of each
    findings: list[Unexplained] = field(default_factory=list)  # made while the folders are read

    @classmethod
    def of(cls, root: DatasetRoot) -> Self:
        return cls(root, root.splits if root.kaggle_splits is None else root.kaggle_splits)

    @abc.abstractmethod
    def add_images(self, options: ReadOptions) -> str:
        """Adds the images to `root.builder`. Returns a description for the log."""

    def read(self, options: ReadOptions) -> Catalog:
        root, has_no_groups = self.root, options.group_column is False
        require(
            root.builder.multi_label or not options.join_copies,
            "join_copies=true needs multi_label=true." + KEY_HINT,
        )
        for_labels = options if has_no_groups else dataclasses.replace(options, group_column=None)
        catalog = self.build_catalog(self.add_images(for_labels), for_labels)
        if not has_no_groups:
            catalog = with_groups_from_tables(root.builder, catalog, root.path, options)
        unused = {"group_column"} if not len(catalog.groups) else set()
        if not catalog.label_files:
            unused |= {"path_column", "label_column"}
            if options.stated(_FILE_KEYS) and not likely_tables(self._other_files):
                unused |= set(_FILE_KEYS)
        options.refuse_unused(set(self.keys) - unused, root.path, self.name)
        return catalog

    @functools.cached_property
    def _other_files(self) -> list[str]:
        return other_files(self.root)

    def add_labelled(self, labelled: Labelled, split: int) -> None:
        """Adds the images of one split. If images may have several labels, copies are joined."""
        builder = self.root.builder
        if builder.multi_label and self.root.options.join_copies is not False:
            labelled = join_copies(builder, labelled)
        for labels, names in labelled.items():
            builder.add(names, labels, split)

    def mark_unusable(self, split: int, path: str, problem: str) -> None:
        builder = self.root.builder
        builder.problems[SPLITS[split]] = problem
        if split == TEST and len(self.splits) > 1:
            builder.warnings.append(f"{path} has no labelled images, and is not used.")

    def unexplained(self, catalog: Catalog) -> list[Unexplained]:
        if self.root.kaggle_splits is not None:
            return self.findings
        return [*self.findings, *self._beside_splits(catalog)]

    def _beside_splits(self, catalog: Catalog) -> Iterator[ImagesLeftOut]:
        """Images beside the splits' folders are expected only if they have no classes."""
        builder, entries = self.root.builder, self.root.unwrapped.entries
        if not self.splits:
            return
        sizes, unlabelled = dict.fromkeys(entries.images, 1), []
        for name in (name for name in entries.folders if name not in self.splits.values()):
            if not (images := find_images(builder.storage, builder.base, name, builder.watch)):
                continue
            folders = {image.rsplit("/", 2)[-2] for image in images}
            has_classes = len(folders) > 1 and not folders.isdisjoint(catalog.classes)
            is_small = len(folders) == 1 and len(images) <= len(catalog)
            is_unlabelled = not has_classes and (is_small or NO_LABELS_EXPECTED.search(name))
            if is_unlabelled or (has_classes and _is_second_copy(images, catalog)):
                unlabelled.append(name)
            else:
                sizes[name] = len(images)
        if unlabelled:
            catalog.warnings.append(
                f"Folders that are not named as a split are left out: {some_of(unlabelled)}."
            )
        if sizes:
            names = tuple(sorted(sizes, key=sizes.__getitem__, reverse=True))
            yield ImagesLeftOut(sum(sizes.values()), names, "lie outside the splits' folders")


class FolderNamesLayout(FolderLayout):
    """A layout in which the names of folders are the classes."""

    keys = ("path_column", "label_column", "group_column", *_FILE_KEYS)  # for tables beside them

    @abc.abstractmethod
    def classes_in(self, folder: str, entries: Entries, split: int) -> dict[str, list[str]]:
        """The images of each class in `folder`, which holds one split. It may add `findings`."""

    def unexplained(self, catalog: Catalog) -> list[Unexplained]:
        root, found = self.root, super().unexplained(catalog)
        if root.options.layout != "auto" or root.kaggle_splits is not None:
            return found
        unused = list(unused_labels(root, catalog, self._other_files))
        for index, finding in enumerate(found):
            if isinstance(finding, NotClasses) and not unused:
                notes = unread_formats(self._other_files, _training_names(catalog))
                found[index] = dataclasses.replace(finding, notes=tuple(notes))
        return [*unused, *found]

    def rivals(self, catalog: Catalog) -> list[Keys]:
        return self._other_sources(_training_names(catalog))

    def _other_sources(self, images: list[str]) -> list[Keys]:
        """The keys that would take the labels from a table or from the images' names."""
        sources: list[tuple[object, Keys]] = [
            (likely_tables(self._other_files), {"layout": "table"}),
            (any(map(is_parquet, self._other_files)), {"layout": "parquet"}),
        ]
        patterns = [{"label_pattern": pattern} for pattern in name_patterns(images)]
        return [*(keys for is_there, keys in sources if is_there), *patterns]

    def add_splits(self, options: ReadOptions) -> str:
        """Adds each split. Returns text for the log on those that a list labels."""
        root, builder = self.root, self.root.builder
        if not self.splits:
            self._add_classes("", root.unwrapped.entries, TRAIN)
        sources = {split: self._add_split(split, options) for split in sorted(self.splits)}
        if not len(builder):
            raise self._no_labels()
        return "".join(f", {SPLITS[s]} labelled by {file}" for s, file in sources.items() if file)

    def _add_classes(self, folder: str, entries: Entries, split: int) -> None:
        classes = self.classes_in(folder, entries, split)
        self.add_labelled({(name,): images for name, images in classes.items()}, split)
        if entries.images and classes:
            path = os.path.join(self.root.builder.base, folder).rstrip("/")
            reason = f"lie in {path} itself and so have no class"
            self.findings.append(ImagesLeftOut(len(entries.images), tuple(entries.images), reason))

    def _add_split(self, split: int, options: ReadOptions) -> str | None:
        """Returns the list that labels the split, if it has no class folders."""
        builder, folder = self.root.builder, self.splits[split]
        builder.watch(path := os.path.join(builder.base, folder))
        entries, before = list_folder(builder.storage, path), len(builder)
        if has_class_folders(builder, folder):
            self._add_classes(folder, entries, split)
        elif entries.folders:  # `val/images/`
            folder = f"{folder}/{entries.folders[0]}"
            builder.watch(path := os.path.join(builder.base, folder))
            if (entries := list_folder(builder.storage, path)).folders:
                self._add_classes(folder, entries, split)
        if len(builder) > before:
            return None
        if not entries.images:
            self.mark_unusable(split, path, f"There are no images in {path}.")
        elif source := add_flat_split(builder, folder, entries.images, split, options):
            return source
        else:
            imagenet = "ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv"
            advice = f" For ImageNet, put {imagenet} beside it." if split != TRAIN else ""
            self.mark_unusable(split, path, _is_flat(path) + advice)
        return None

    def _no_labels(self) -> UserError:
        """The error for a root in which no image has a class. It names what may be the labels."""
        root, builder = self.root, self.root.builder
        images = find_images(root.storage, builder.base, self.splits.get(TRAIN, ""))
        problem = _is_flat(builder.base) if images else f"There are no images in {root.path}."
        problem = next(iter(builder.problems.values()), problem)
        files = self._other_files
        notes = [*map(reason_of, root.rejected_tables), *unread_formats(files, images)]
        message = " ".join([problem, *notes])
        if not images:
            return UserError(message)
        has_label_files = root.rejected_tables or any(map(looks_like_labels, files))
        choices = self._other_sources(images) if root.options.layout == "auto" else []
        if self.splits and TRAIN not in self.splits:  # such as `DATA/cat/` beside a flat `TEST/`
            others = [n for n in root.unwrapped.entries.folders if n not in self.splits.values()]
            choices += [{"root": os.path.join(builder.base, name)} for name in others[:_MAX_ROOTS]]
        return (Ambiguous if has_label_files else UnlabelledImages)(message, choices)


def _is_second_copy(images: list[str], catalog: Catalog) -> bool:
    """Whether a folder repeats the dataset's own paths, as an archive's inner copy does."""
    names = {os.fsdecode(catalog.name(row)) for row in range(len(catalog))}
    return all(image.partition("/")[2] in names for image in images)


def _training_names(catalog: Catalog) -> list[str]:
    rows = np.flatnonzero(catalog.splits == catalog.splits.min())
    return [os.fsdecode(catalog.name(row)) for row in rows.tolist()]


def _is_flat(folder: str) -> str:
    return (
        f"{folder} is a flat folder of images with no labels. Put the images in one folder for "
        "each class, or add a table beside them, such as labels.csv with the columns path,label. "
        "If the labels are in the files' names, the key label_pattern can find them."
    )
