"""Accounts for the files of a dataset that look like labels, when its folders are the classes."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from classifiers.data.index.catalog import SPLITS, Catalog, split_in_name
from classifiers.data.index.names import class_name
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.evidence import UnusedLabels
from classifiers.data.layouts.image_index import stem_of
from classifiers.data.layouts.parquet_files import is_parquet
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.table_candidate import Candidate, Examiner
from classifiers.data.layouts.table_files import TableFile, is_likely_table, table_names
from classifiers.data.storage.walk import Entries, list_folder
from classifiers.data.tables.cells import LABEL_TITLES, reason_of, title_key
from classifiers.data.tables.formats.registry import open_table
from classifiers.data.tables.formats.unreadable import describe_unreadable, looks_like_labels
from classifiers.data.tables.sheet import Sheet, read_sheet
from classifiers.utils.errors import UserError, some_of

_MAX_EXAMINED = 8  # tables
_SAMPLE = 2000  # rows of a table
_MAX_SIDECARS, _SIDECAR_BYTES = 50, 1 << 16
_LABEL_TITLES = (*LABEL_TITLES, "diagnosis", "dx")
_MAX_FILES = 1000  # that look like labels
_MAX_BESIDE = 50  # folders without images, on each level around the dataset
_BY_PRODUCT = re.compile(r"feat|embed|encoder|label.?map|hist|log|model|cache|\.ya?ml$", re.I)
_SAVED_ARRAY = re.compile(r"[xy][-_.]", re.I)  # `y_train.npy` labels `X_train.npy`, not the files
_ORIGIN_TITLE = re.compile("(patient|case|study|slide|video)(id|no|number)?")
_LABEL_TABLE = re.compile(r"label|anno|meta|train", re.I)


def other_files(root: DatasetRoot) -> list[str]:
    """The paths of the files that are no images, among the class folders and around them."""
    builder, base = root.builder, root.builder.base
    files = [os.path.join(base, name) for name in builder.other_files]
    way = [base]
    while len(way[-1]) > len(os.path.normpath(root.path)):
        way.append(os.path.dirname(way[-1]))
    for folder in way:
        entries = list_folder(root.storage, folder)
        files += [os.path.join(folder, name) for name in entries.others]
        for name in entries.folders[:_MAX_BESIDE] if folder != base or root.splits else ():
            if (path := os.path.join(folder, name)) not in way:
                builder.watch(path)
                files += [os.path.join(path, n) for n in list_folder(root.storage, path).others]
    return sorted(set(files) - set(builder.label_files))


def unused_labels(root: DatasetRoot, catalog: Catalog, files: list[str]) -> Iterator[UnusedLabels]:
    """Finds those of `files` that may give the images other labels than `catalog` does."""
    for error in root.rejected_tables:
        yield UnusedLabels(reason_of(error))
    unreadable = [f for f in files if looks_like_labels(f) and not _is_by_product(f)]
    if any(re.match(r"[xX][-_.]", os.path.basename(file)) for file in files):
        unreadable = [file for file in unreadable if not _SAVED_ARRAY.match(os.path.basename(file))]
    for sentence in describe_unreadable(_for_many_images(unreadable, catalog)):
        yield UnusedLabels(sentence)
    for file in filter(is_parquet, files):
        if _LABEL_TABLE.search(os.path.basename(file)) and not _is_by_product(file):
            yield UnusedLabels(f"{file} may hold the labels.", choices=({"layout": "parquet"},))
            break
    yield from islice(_tables_of_other_things(root, catalog, files), 1)
    yield from _labels_in_sidecars(root, catalog)
    yield from islice(_tables_of_unused_splits(root, catalog, files), 1)
    if tables := _contradicting(root, catalog, _for_many_images(_far_tables(root, files), catalog)):
        yield UnusedLabels(
            f"Tables in {root.path} give the images other labels than their folders do: "
            f"{some_of(tables, 3)}.",
            choices=({"label_file": tables if len(tables) > 1 else tables[0]},),
        )


def likely_tables(files: list[str]) -> list[str]:
    names = table_names(Entries([], [], [os.path.basename(file) for file in files]))
    likely = set(filter(is_likely_table, names))
    return [file for file in files if os.path.basename(file) in likely]


def _is_by_product(file: str) -> bool:
    return bool(_BY_PRODUCT.search(os.path.basename(file)))


def _far_tables(root: DatasetRoot, files: list[str]) -> list[str]:
    """The tables in places where the layout `table` has not weighed them against the folders."""
    base = root.builder.base
    searched = {base, *(os.path.join(base, folder) for folder in root.splits.values())}
    return [file for file in likely_tables(files) if os.path.dirname(file) not in searched]


def _for_many_images(files: list[str], catalog: Catalog) -> list[str]:
    """Leaves out the files that describe one image each, such as its boxes."""
    series = Counter(map(_series, files))
    files = [file for file in files if series[_series(file)] <= _MAX_EXAMINED][:_MAX_FILES]
    stem = {file: os.path.splitext(os.path.basename(file))[0] for file in files}
    images = catalog.names.tobytes() if files else b""
    taken = {name for name in set(stem.values()) if os.fsencode(f"/{name}.") in images}
    return [file for file in files if stem[file] not in taken]


def _series(file: str) -> tuple[str, str]:
    return os.path.dirname(file), re.sub(r"\d+", "", os.path.basename(file))


def _contradicting(root: DatasetRoot, catalog: Catalog, tables: list[str]) -> list[str]:
    """The tables that tell images of one folder apart, by their paths from the root."""
    if not tables:
        return []
    examiner = _examiner(root)
    prefix = os.path.join(catalog.base, "").removeprefix(os.path.join(root.path, ""))
    class_of = {
        prefix + os.fsdecode(catalog.name(row)): label
        for row, label in enumerate(catalog.labels.tolist())
    }
    names = sorted((os.path.relpath(file, root.path) for file in tables), key=len)
    candidates = [examiner.examine(TableFile(name, None)) for name in names[:_MAX_EXAMINED]]
    found = [each.file.name for each in candidates if _contradicts(each, class_of)]
    kinds = {_series(name)[1] for name in found}
    return sorted(found + [name for name in names[_MAX_EXAMINED:] if _series(name)[1] in kinds])


def _contradicts(table: Candidate, class_of: dict[str, int]) -> bool:
    """Whether a table of labels has no column that follows from the images' folders."""
    is_for_most = table.has_header and 2 * table.num_images > len(class_of)
    if not (table.may_hold_labels and table.columns and (table.says_labels or is_for_most)):
        return False
    for column in table.columns:
        cells = defaultdict(set)
        for image, cell in zip(table.images, column):
            if cell and image in class_of:
                cells[class_of[image]].add(cell)
        if all(len(values) == 1 for values in cells.values()):
            return False
    return True


def _tables_of_other_things(
    root: DatasetRoot, catalog: Catalog, files: list[str]
) -> Iterator[UnusedLabels]:
    """Finds tables with a column of labels that name no image, such as one of patients."""
    for file in _for_many_images(likely_tables(files), catalog)[:_MAX_EXAMINED]:
        root.builder.watch(file)
        try:
            source = open_table(root.storage, file, ReadOptions())
            sheet = read_sheet(source, ReadOptions(), source.num_lines // _SAMPLE + 1)
        except UserError:
            continue
        for position, title in enumerate(sheet.titles):
            if title_key(title) not in _LABEL_TITLES or _lists_classes(file):
                continue
            cells = [row[position] for _, row in sheet.lines if position < len(row)]
            labels = set(map(class_name, cells)) - {""}
            if not 1 < len(labels) <= len(cells) / 2 or labels <= set(catalog.classes):
                break
            name = os.path.relpath(file, root.path)
            if (
                not root.rejected_tables
                and not _examiner(root).examine(TableFile(name, None)).images
            ):
                yield UnusedLabels(
                    f"{file} has labels in the column {title!r}, but none of its columns names the "
                    "images. If they are the labels, add a column `path` with each image's file."
                )
            break
        if column := _column_of_folders(sheet, catalog):
            yield UnusedLabels(
                f"The folders are named after the column {column!r} of {file}, so they may not be "
                "classes. To take the labels from that table, give it a row for each image, with "
                "the image's file in a column `path`.",
                choices=({"layout": "table"},),
            )


def _column_of_folders(sheet: Sheet, catalog: Catalog) -> str | None:
    """The title of a column such as `patient`, if it names most of the class folders."""
    first_row = sheet.lines[0][1] if sheet.lines else []  # a header that names no images or labels
    for position, title in enumerate(sheet.titles or first_row):
        if _ORIGIN_TITLE.fullmatch(title_key(title)):
            cells = {class_name(row[position]) for _, row in sheet.lines if position < len(row)}
            if 2 * len(cells.intersection(catalog.classes)) > min(len(cells), len(catalog.classes)):
                return title
    return None


def _tables_of_unused_splits(
    root: DatasetRoot, catalog: Catalog, files: list[str]
) -> Iterator[UnusedLabels]:
    """Finds tables that label the images of a split for which the reading has no labels."""
    if not catalog.problems:
        return
    tables = [
        os.path.relpath(f, root.path) for f in _for_many_images(likely_tables(files), catalog)
    ]
    unusable = {SPLITS.index(split) for split in catalog.problems}
    for name in [name for name in tables if split_in_name(name) in unusable][:_MAX_EXAMINED]:
        candidate = _examiner(root).examine(TableFile(name, None))
        title = candidate.table.keys.get("label_column") if candidate.table else None
        if candidate.images and title_key(str(title)) in _LABEL_TITLES:
            yield UnusedLabels(
                f"{name} labels the images of a split that has no class folders.",
                choices=({"label_file": tables},),
            )


def _lists_classes(file: str) -> bool:
    return bool(re.search(r"classes|categories|taxon|hierarch", os.path.basename(file), re.I))


def _labels_in_sidecars(root: DatasetRoot, catalog: Catalog) -> Iterator[UnusedLabels]:
    """Finds JSON files, one for each image, that give the images of one folder several labels."""
    sidecars = {name for name in root.builder.other_files if name.endswith(".json")}
    if not sidecars:
        return
    labels = defaultdict(set)
    for row in range(0, len(catalog), len(catalog) // _MAX_SIDECARS + 1):
        if (name := os.path.splitext(os.fsdecode(catalog.name(row)))[0] + ".json") not in sidecars:
            continue
        path = os.path.join(catalog.base, name)
        try:
            record = json.loads(root.storage.read_start(path, _SIDECAR_BYTES))
        except (OSError, ValueError, RecursionError):
            continue
        for key, value in record.items() if isinstance(record, dict) else ():
            if title_key(key) in _LABEL_TITLES:
                labels[catalog.labels[row], key].add(str(value))
                if len(labels[catalog.labels[row], key]) > 1:
                    yield UnusedLabels(
                        f"Files such as {path} have a {key!r} that differs within a folder, and "
                        "are not read. If they hold the labels, collect those in a table."
                    )
                    return


def _examiner(root: DatasetRoot) -> Examiner:
    """An examiner of tables anywhere below the root, and not only below the class folders."""
    builder = ScanBuilder(root.storage, root.path)
    builder.watched = root.builder.watched
    return Examiner(builder, ReadOptions(encoding=root.options.encoding))


def unread_formats(files: list[str], images: list[str]) -> list[str]:
    """Sentences on the files that may hold the labels of a folder in which none were found."""
    sentences = describe_unreadable(sorted(files, key=lambda file: not looks_like_labels(file)))
    stems = set(map(stem_of, images))
    texts = (file for file in files if file.lower().endswith((".txt", ".json", ".cls")))
    beside = [file for file in texts if os.path.splitext(os.path.basename(file))[0] in stems]
    if 2 * len(beside) > len(stems):
        sentences.append(
            f"Files such as {beside[0]} describe one image each, and are not read. If they hold "
            "the labels, collect those in a table."
        )
    return sentences[:3]
