"""Takes splits from lists of file names, such as `test.txt`, beside a table or class folders."""

from collections.abc import Iterator

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TRAIN, VAL, split_in_name, split_named
from classifiers.data.layouts.locate import Locator
from classifiers.data.layouts.table_candidate import Candidate, Examiner
from classifiers.data.layouts.table_files import TableFile
from classifiers.data.layouts.table_or_folders import ImageFolders
from classifiers.data.tables.cells import is_image_name
from classifiers.data.tables.formats.registry import open_table
from classifiers.data.tables.sheet import read_sheet
from classifiers.data.tables.table import Row, Table
from classifiers.utils.errors import some_of


def is_split_list(candidate: Candidate) -> bool:
    file = candidate.file
    return bool(candidate.images) and not (candidate.columns or file.split is None or file.folder)


def gives_splits(candidate: Candidate) -> bool:
    """Whether it is the list of one split, or a table with a column of splits and no labels."""
    columns = () if candidate.may_hold_labels else candidate.columns
    splits = (set(map(split_named, set(cells))) for cells in columns)
    return is_split_list(candidate) or any(len(each) > 1 and None not in each for each in splits)


def _listed_images(examiner: Examiner, candidate: Candidate) -> Iterator[tuple[str, int | None]]:
    """Yields each image of a file that `gives_splits`, with its split."""
    file, index = candidate.file, examiner.index
    source = open_table(examiner.builder.storage, examiner.path(file), examiner.options)
    for _, cells in read_sheet(source, examiner.options).lines:
        splits = [split for split in map(split_named, cells) if split is not None]
        split = splits[0] if candidate.columns and splits else file.split
        paths = [cell for cell in cells if is_image_name(cell)] or cells
        found = (index.closest(path.replace("\\", "/")) for path in paths)
        yield from ((name, split) for name in next(filter(None, found), []))


def _paths(examiner: Examiner, file: TableFile) -> Iterator[tuple[int, str]]:
    source = open_table(examiner.builder.storage, examiner.path(file), examiner.options)
    for line, cells in read_sheet(source, examiner.options).lines:
        yield line, cells[0].replace("\\", "/")


def labelled_by_folders(examiner: Examiner, file: TableFile, folders: ImageFolders) -> Candidate:
    """Makes a table of a list, in which each image has the class of its folder."""
    rows = []
    for line, path in _paths(examiner, file):
        names = examiner.index.closest(path)
        label = folders.class_of(names[0]) if len(names) == 1 else None
        rows.append(Row(line, path, (label,) if label else None, None, None, ""))
    keys = dict.fromkeys(("label_column", "split_column"))
    table = Table(examiner.path(file), rows, file.split, False, True, False, (), keys, [])
    return examiner.of_table(file, table)


def apply_split_lists(examiner: Examiner, locator: Locator, lists: list[Candidate]) -> list[str]:
    """Gives each row of `locator` the split of the list that names its image.

    Returns the files that were used. Raises `Ambiguous` if they overlap, or lack most of the rows.
    """
    table, builder = locator.table, examiner.builder
    exact = [each for each in lists if split_in_name(each.file.name, dev=True) is not None]
    lists = exact if any(each.file.split == TRAIN for each in exact) else lists  # or `trainval`
    if table.split is not None or any(row.split is not None for row in table.rows):
        return []
    names = [each.file.name for each in lists]
    split_of = _splits_of_images(examiner, lists)
    rows = [row._replace(split=split_of.get(locator.match(row) or "")) for row in table.rows]
    listed = [row for row in rows if row.split is not None]
    if all(row.split != TRAIN for row in listed):  # then the rows that no list names are trained on
        if len(listed) in (0, len(rows)):
            return []
        listed = [row._replace(split=row.split or TRAIN) for row in rows]
    if 2 * len(listed) <= len(rows):
        raise Ambiguous(
            f"Only {len(listed):,} of the {len(rows):,} rows of {table.file} are in "
            f"{some_of(names)}, so the splits are incomplete.",
            [{"split_column": False}],
        )
    if len(listed) < len(rows):
        builder.warnings.append(
            f"{table.file}: rows that are in none of {some_of(names)} "
            f"({len(rows) - len(listed):,}) are left out."
        )
    locator.table = table._replace(rows=listed)
    return names


def _splits_of_images(examiner: Examiner, lists: list[Candidate]) -> dict[str, int | None]:
    file_of: dict[str, TableFile] = {}
    for each in sorted(lists, key=lambda each: each.file.includes_val):
        for name, split in _listed_images(examiner, each):
            first = file_of.setdefault(name, each.file._replace(split=split))
            if first.split != split and not (each.file.includes_val and first.split == VAL):
                files = " and ".join(dict.fromkeys([first.name, each.file.name]))
                raise Ambiguous(
                    f"{name} is in two splits, according to {files}. For those splits to be used, "
                    "each image must be in only one.",
                    [{"split_column": False}],
                )
    return {name: file.split for name, file in file_of.items()}
