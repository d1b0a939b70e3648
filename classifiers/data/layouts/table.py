"""The layout `table`: a CSV file, a list or a sheet that gives each image's labels."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from classifiers.data.index.catalog import TEST, TRAIN, Catalog, split_in_name
from classifiers.data.index.read_options import KEY_HINT, TABLE_KEYS, ReadOptions
from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.evidence import ImagesLeftOut, Unexplained
from classifiers.data.layouts.image_index import DERIVED_FOLDER, stem_of
from classifiers.data.layouts.locate import Locator
from classifiers.data.layouts.parquet_files import is_parquet
from classifiers.data.layouts.part_tables import tables_of_parts
from classifiers.data.layouts.published import is_food101
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.side_tables import SideGroups, groups_beside_labels
from classifiers.data.layouts.split_folders import has_class_folders
from classifiers.data.layouts.split_lists import apply_split_lists
from classifiers.data.layouts.table_candidate import Examiner
from classifiers.data.layouts.table_files import TableFile, table_names
from classifiers.data.layouts.table_rows import add_tables
from classifiers.data.layouts.table_search import TableSearch, search_tables
from classifiers.data.storage.walk import list_folder
from classifiers.data.tables.cells import NoLabels
from classifiers.utils.errors import require, some_of

# Folders whose images nobody expects a table of labels to name.
_NOT_TO_LABEL = re.compile(rf"unlabell?ed|sample|example|{DERIVED_FOLDER.pattern}", re.I)


@dataclass
class TableLayout(Layout):
    name = "table"
    keys = TABLE_KEYS
    has_label_table = True

    examiner: Examiner
    search: TableSearch
    _left_out: list[Unexplained] = field(default_factory=list)

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        is_stated, (folder, entries) = root.options.layout == cls.name, root.unwrapped
        if not is_stated and (root.kaggle_splits is not None or is_food101(root.storage, folder)):
            return
        examiner, splits = Examiner(root.builder, root.options), root.splits
        labelled = [split for split in splits if has_class_folders(root.builder, splits[split])]
        has_classes = bool(labelled) and (TRAIN not in splits or TRAIN in labelled)
        search = search_tables(examiner, entries, splits, has_classes)
        if not (search.tables or search.is_settled):
            search.tables = tables_of_parts(examiner, entries, splits)
        if search.tables:
            yield cls(root, examiner, search)
        elif search.failures and (is_stated or (search.is_needed and not _wraps_a_table(root))):
            raise search.failures[0]
        elif is_stated:
            raise NoLabels(f"{folder} has no table of labels, which layout=table reads.", True)
        else:
            root.rejected_tables += search.failures

    @classmethod
    def detect_file(cls, root: DatasetRoot) -> Iterator[Self]:
        if is_parquet(root.path) or root.path.endswith(".tar"):
            return
        require(
            root.options.label_file is None,
            f"{root.path} is a table itself, so it has no use for label_file." + KEY_HINT,
        )
        examiner = Examiner(root.builder, root.options)
        table = examiner.examine(TableFile(os.path.basename(root.path), None))
        yield cls(root, examiner, TableSearch([table]))

    def read(self, options: ReadOptions) -> Catalog:
        builder, search, description = self.root.builder, self.search, "a table"
        locators = list(map(self.examiner.read, search.tables))
        lists = []
        if len(locators) == 1 and options.split_column is None:
            lists = apply_split_lists(self.examiner, locators[0], search.split_lists)
        add_tables(builder, locators, options, side_groups := self._side_groups(locators, options))
        if not self.root.is_file:
            builder.label_files = [locator.table.file for locator in locators]
            description = "the table " + " and ".join(each.file.name for each in search.tables)
            description += f", with the splits in {' and '.join(lists)}" if lists else ""
            if search.unused and not side_groups.tables:
                builder.warnings.append(
                    f"Tables of other facts are not used: {some_of(search.unused)}."
                )
            self._count_unlisted(locators)
        return self.build_catalog(description, options, [each.table.keys for each in locators])

    def _side_groups(self, locators: list[Locator], options: ReadOptions) -> SideGroups:
        """The groups in other tables. A stated column is looked for there if the labels lack it."""
        errors = [self.examiner.missing_groups.get(each.table.file) for each in locators]
        groups, root = SideGroups(), self.root
        if not root.is_file and (options.group_column is None or all(errors)):
            groups = groups_beside_labels(root.builder, root.path, locators, options)
        if not groups.tables and (error := next(filter(None, errors), None)):
            raise error
        return groups

    def unexplained(self, catalog: Catalog | None = None) -> list[Unexplained]:
        return self._left_out

    def _count_unlisted(self, locators: list[Locator]) -> None:
        """Images among the labelled ones are merely unlabelled. A whole folder that no row touches
        suggests that a table is missing."""
        named = set().union(*(locator.located for locator in locators))
        unlisted = [name for name in self.examiner.index.inside if name not in named]
        if not unlisted:
            return
        used = {name.rpartition("/")[0] for name in named}
        if among := [name for name in unlisted if name.rpartition("/")[0] in used]:
            self.root.builder.warnings.append(
                f"Images that no row names ({len(among):,}) are left out: {some_of(among, 3)}."
            )
        stems, problems = set(map(stem_of, named)), self.root.builder.problems
        folders = Counter(
            folder
            for name in unlisted
            if (folder := name.rpartition("/")[0]) not in used and stem_of(name) not in stems
        )
        lost = [folder for folder in folders if _needs_labels(folder, bool(problems))]
        if lost and self.root.options.label_file is None:
            count = sum(folders[folder] for folder in lost)
            examples = tuple(folder or "." for folder in lost)
            self._left_out = [ImagesLeftOut(count, examples, "lie in folders that no row names")]


def _needs_labels(folder: str, has_unusable_split: bool) -> bool:
    splits = set(map(split_in_name, folder.split("/"))) - {None, TRAIN}
    is_excused = TEST in splits or (splits and has_unusable_split)
    return not (is_excused or _NOT_TO_LABEL.search(folder))


def _wraps_a_table(root: DatasetRoot) -> bool:
    """Whether the dataset may start in a lone folder of the root, with a table of its own."""
    folder, entries = root.unwrapped
    if len(entries.folders) != 1 or entries.images or root.splits:
        return False
    inside = list_folder(root.storage, os.path.join(folder, entries.folders[0]))
    return bool(table_names(inside) or (inside.folders and not inside.images))
