"""Finds the tables that label a folder's images.

Each possible file is examined (`table_candidate.py`), the best tables are chosen
(`table_choice.py`), and they are weighed against the folders (`table_or_folders.py`).
"""

import dataclasses
import os
from dataclasses import dataclass, field

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import SPLITS, TEST, TRAIN, VAL
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.image_index import as_tuple
from classifiers.data.layouts.split_lists import gives_splits, is_split_list, labelled_by_folders
from classifiers.data.layouts.storage_folders import only_store_images
from classifiers.data.layouts.table_candidate import Candidate, Examiner
from classifiers.data.layouts.table_choice import choose_tables, states_other_facts
from classifiers.data.layouts.table_files import (
    TableFile,
    files_at_top,
    files_in_table_folders,
    stated_files,
)
from classifiers.data.layouts.table_or_folders import ImageFolders, Winner, table_or_folders
from classifiers.data.storage.walk import Entries, list_folder
from classifiers.data.tables.cells import NoLabels, reason_of
from classifiers.data.tables.formats.json_tables import NamesNoImages
from classifiers.utils.errors import UserError, suggestion


@dataclass
class TableSearch:
    """What a search found.

    Attributes:
        tables: those to read. It is empty if no table labels the images, or the folders do so.
        split_lists: files that only list the images of a split.
        failures: why each file that looks like labels for images names none.
        is_needed: whether the first failure is the error to give, as no folders are classes.
        unused: tables that state other facts about the images.
        is_settled: whether any table describes the images, so that no deeper one is looked for.
    """

    tables: list[Candidate] = field(default_factory=list)
    split_lists: list[Candidate] = field(default_factory=list)
    failures: list[UserError] = field(default_factory=list)
    is_needed: bool = False
    unused: list[str] = field(default_factory=list)
    is_settled: bool = True


def search_tables(
    examiner: Examiner, entries: Entries, splits: dict[int, str], has_class_folders: bool
) -> TableSearch:
    """Raises `Ambiguous` if tables contradict each other or the folders.

    `has_class_folders` says that the training split's folder has folders in it.
    """
    builder, options = examiner.builder, examiner.options
    files = files_at_top(builder, entries, splits)
    if options.label_file is not None:
        return _stated(examiner, splits, files + files_in_table_folders(builder, entries))
    is_wanted = examiner.is_table_wanted
    if has_class_folders and options.layout == "auto":
        likely = [file for file in files if file.is_likely]
        if all(file.split in (VAL, TEST) for file in likely):  # `flat_split.py` reads these
            files = [file for file in files if file not in likely]
    looks_like_classes = len(entries.folders) > 1 and not only_store_images(entries.folders)
    is_wary = has_class_folders or (looks_like_classes and not (splits or entries.images))
    if is_wary and not is_wanted:  # so that a README does not cost a listing of every class
        files = [file for file in files if file.is_likely or examiner.has_header(file)]
    candidates = _examine(examiner, files, splits)
    if not any(each.images and each.columns for each in candidates):
        candidates += _examine(examiner, files_in_table_folders(builder, entries), splits)
    search = _choose(examiner, candidates, splits, has_class_folders) if candidates else None
    is_settled = any(each.images and each.columns for each in candidates)
    return dataclasses.replace(search or TableSearch(), is_settled=is_settled)


def _choose(
    examiner: Examiner, candidates: list[Candidate], splits: dict[int, str], has_class_folders: bool
) -> TableSearch:
    options, is_wanted = examiner.options, examiner.is_table_wanted
    folders = ImageFolders(examiner.index.inside, splits)
    has_rival = folders.may_be_classes and not is_wanted

    def may_be_the_labels(each: Candidate) -> bool:
        if has_rival:
            return each.may_hold_labels and (each.file.is_likely or each.has_header)
        return each.may_hold_labels or is_wanted or each.locator is not None

    named = [each for each in candidates if each.images and each.columns]
    named = list(filter(may_be_the_labels, named))
    with_labels = [each for each in named if not each.has_only_numbers]
    has_labels = any(e.may_hold_labels and e.file.split in (None, TRAIN) for e in with_labels)
    if has_labels and not options.names_labels:  # measurements, such as each image's sharpness
        named = with_labels
    others = (each for each in candidates if each not in named)
    failed = [each for each in others if _was_meant_as_labels(each)]
    chosen, disagreement = choose_tables(examiner, named)
    if not chosen and not splits and (lists := _lists_of_class_folders(examiner, candidates)):
        chosen, disagreement = choose_tables(examiner, lists)
        if not is_wanted:
            raise table_or_folders(chosen, folders)
    if not chosen:
        if not is_wanted and (folders.may_be_classes or has_class_folders):
            lost = [each for each in failed if each.has_file_names and not each.images]
            return TableSearch(failures=[each.error for each in lost if each.error])
        return _none_found(failed)
    if folders.may_be_classes and options.layout == "auto":
        winner = folders.weigh(chosen)
        if winner is Winner.NEITHER and not is_wanted:
            raise table_or_folders(chosen, folders)
        if winner is Winner.FOLDERS and not (is_wanted and chosen[0].file.split in (None, TRAIN)):
            return TableSearch()
    if disagreement:
        raise disagreement
    if not _label_each_split(examiner, chosen, failed, splits, bool(folders.sizes)):
        return TableSearch()
    others = (each for each in named if each not in chosen)
    others = (each for each in others if not each.is_plain or states_other_facts(each, chosen))
    unused = [each.file.name for each in others if each.file.split != TEST]
    return TableSearch(chosen, list(filter(gives_splits, candidates)), unused=unused)


def _lists_of_class_folders(examiner: Examiner, candidates: list[Candidate]) -> list[Candidate]:
    """Tables for the lists that divide class folders into a training split and others."""
    files = [each.file for each in candidates if is_split_list(each)]
    if not {TRAIN} < {file.split for file in files}:
        return []
    folders = ImageFolders(examiner.index.inside, {})
    files = files if folders.may_be_classes else []
    return [labelled_by_folders(examiner, file, folders) for file in files]


def _examine(examiner: Examiner, files: list[TableFile], splits: dict[int, str]) -> list[Candidate]:
    candidates = [examiner.examine(file) for file in files if not examiner.is_for_one_image(file)]
    for candidate in candidates:
        if isinstance(error := candidate.error, limits.OverLimit) and candidate.file.is_likely:
            advice = "If it does not hold the labels, move it out of the dataset."
            if ImageFolders(examiner.index.inside, splits).may_be_classes:
                raise Ambiguous(f"{error} {advice}", [{"layout": "class_folders"}]) from error
            raise limits.OverLimit(f"{error} {advice}") from error
    return candidates


def _stated(examiner: Examiner, splits: dict[int, str], present: list[TableFile]) -> TableSearch:
    builder, files = examiner.builder, stated_files(as_tuple(examiner.options.label_file), splits)
    for file in files:
        if not builder.storage.is_file(examiner.path(file)):
            raise NoLabels(
                f"label_file names {file.name}, which is no file in {builder.base}."
                + suggestion(file.name, (other.name for other in present))
            )
    stated = {file.name for file in files}
    lists = [f for f in present if f.split is not None or "split" in f.name.lower()]
    lists = [f for f in lists if f.name not in stated and len(files) == 1]
    split_lists = filter(gives_splits, map(examiner.examine, lists))
    tables = list(map(examiner.examine, files))
    if all(map(is_split_list, tables)):
        tables = _lists_of_class_folders(examiner, tables) or tables
    return TableSearch(tables, list(split_lists))


def _was_meant_as_labels(candidate: Candidate) -> bool:
    file, error = candidate.file, candidate.error
    is_export = file.name.lower().endswith(".json") and not isinstance(error, NamesNoImages)
    return file.is_likely or candidate.has_header or is_export


def _none_found(failed: list[Candidate]) -> TableSearch:
    """The errors of the files that were most likely meant as the labels come first."""
    failed.sort(key=lambda each: (not each.has_file_names, is_split_list(each)))
    return TableSearch(failures=[each.error for each in failed if each.error], is_needed=True)


def _label_each_split(
    examiner: Examiner,
    chosen: list[Candidate],
    failed: list[Candidate],
    splits: dict[int, str],
    has_subfolders: bool,
) -> bool:
    """Checks that no split is lost. Returns False if the folders must label one of them."""
    builder, first = examiner.builder, chosen[0]
    missing = {TRAIN, VAL, TEST} - {each.file.split for each in chosen}
    errors = {each.file.split: each.error for each in reversed(failed) if each.error}
    if not first.file.folder:
        for each in failed:
            is_needed = each.file.split in missing - {TEST} and not each.file.folder
            if is_needed and each.error and not (first.file.split is None and is_split_list(each)):
                raise each.error
        return True
    lacking = {split: folder for split, folder in splits.items() if split in missing}
    if not has_subfolders and first.error is None:
        labels = [set(each.columns[0]) for each in chosen]
        has_numbers = any("".join(part).isdecimal() and not part & labels[0] for part in labels[1:])
        if has_numbers or lacking.keys() - {TEST} or _has_folders(examiner, lacking.get(TEST)):
            return False  # numbers stand for the first's names, as in a flat split's list
    for split, folder in lacking.items():
        path = os.path.join(builder.base, folder)
        if split != TEST and split in errors:
            raise errors[split]
        why = f" {reason_of(errors[split])}" if split in errors else ""
        builder.warnings.append(f"{path} has no labelled images, and is not used.")
        builder.problems[SPLITS[split]] = f"{path} has no table of labels.{why}"
    return True


def _has_folders(examiner: Examiner, folder: str | None) -> bool:
    path = os.path.join(examiner.builder.base, folder or "")
    return folder is not None and len(list_folder(examiner.builder.storage, path).folders) > 1


def find_tables(builder: ScanBuilder, entries: Entries, options: ReadOptions) -> TableSearch:
    """As `search_tables`, for a folder around the dataset."""
    try:
        search = search_tables(Examiner(builder, options), entries, {}, False)
    except NoLabels:
        return TableSearch()
    return TableSearch(search.tables) if search.is_needed else search
