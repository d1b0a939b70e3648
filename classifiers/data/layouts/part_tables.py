"""Finds the tables of a dataset in parts, where each folder of images has a table of its own."""

from classifiers.data.index.catalog import TEST
from classifiers.data.layouts.table_candidate import Candidate, Examiner
from classifiers.data.layouts.table_choice import choose_tables
from classifiers.data.layouts.table_files import files_in_parts
from classifiers.data.layouts.table_or_folders import ImageFolders, table_or_folders
from classifiers.data.storage.walk import Entries


def tables_of_parts(
    examiner: Examiner, entries: Entries, splits: dict[int, str]
) -> list[Candidate]:
    """The tables to read together. There are none if they only repeat the names of class folders.

    Raises `Ambiguous` if the folders may be classes as well.
    """
    is_wanted, tables, disagreements = examiner.is_table_wanted, [], []
    for files in files_in_parts(examiner.builder, entries, splits):
        named = [each for each in map(examiner.examine, files) if each.images and each.columns]
        usable = [each for each in named if each.says_labels or is_wanted]
        chosen, disagreement = choose_tables(examiner, usable)
        tables += chosen
        disagreements += [disagreement] if disagreement else []
    if all(table.file.split == TEST for table in tables):
        return []
    folders = ImageFolders(examiner.index.inside, splits)
    if examiner.options.layout == "auto":
        if folders.are_repeated_by(tables) or not folders.are_training(tables):
            return []
        if folders.may_be_classes and not is_wanted:
            raise table_or_folders(tables, folders)
    for disagreement in disagreements:
        disagreement.choices = []  # they would leave out the other parts
        raise disagreement
    return tables
