"""Examines one file: which images it names, and whether it gives them labels."""

import os
import re
from dataclasses import dataclass, field, replace

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import split_named
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.image_index import ImageIndex
from classifiers.data.layouts.locate import Locator
from classifiers.data.layouts.table_encoding import parse_decoded
from classifiers.data.layouts.table_files import TableFile, is_likely_table, lacks_a_library
from classifiers.data.tables.cells import NUMBER, NoLabels, is_header, is_image_name, title_key
from classifiers.data.tables.column_sample import ColumnSample, MissingColumn
from classifiers.data.tables.formats.json_tables import NamesNoImages
from classifiers.data.tables.formats.registry import TableSource, open_table
from classifiers.data.tables.group_titles import names_a_circumstance
from classifiers.data.tables.other_columns import holds_ids, is_bookkeeping, never_repeats
from classifiers.data.tables.sheet import Sheet, read_sheet
from classifiers.data.tables.table import Table, sample_table
from classifiers.utils.errors import UserError

_LONG_TABLE = 500_000  # lines
_SAMPLE = 2000  # rows
_MANY_CELLS = 1_000_000
_CELL_END = re.compile(r"[,;|\s]+")
_MAX_COLUMNS = 40  # that are compared with the images and their folders
_CAPTION_TITLES = ("caption", "text", "description", "prompt")
_LABELS_NAME = re.compile("label|ground.?truth", re.I)
# Titles of a model's results, and of where an image is from.
_OTHER_FACT = re.compile(
    "pred(s|ict.*|label|class)?|ypred|author|photographer|creator|owner|credits?|attribution"
    "|copyright|source|query|format|extension|mode"
)
_GRADE = re.compile("label|class|categor|target|grade|level|stage|diagnos|sever|type")


@dataclass(eq=False)
class Candidate:
    """What one file says about the images. It has either a `locator` or an `error`.

    Attributes:
        error: why it cannot be used as it is. A file with an error may still be the labels.
        images: those that a sample of its rows names.
        columns: for each column that may be the label, the cell of each of `images`.
        num_images: an estimate of how many all its rows name.
        is_plain: whether one column is clearly the label.
        may_hold_labels: False for a list of files, and for a table of sizes, ids or captions.
        has_only_numbers: whether its labels would be numbers that nothing calls labels.
        has_file_names: whether it looks like a table of images, even if they are not found.
        is_sample: whether `table` has only some rows of a long file.
    """

    file: TableFile
    table: Table | None = None
    locator: Locator | None = None
    error: UserError | None = None
    images: list[str] = field(default_factory=list)
    columns: list[list[str]] = field(default_factory=list)
    num_images: int = 0
    has_header: bool = False
    is_plain: bool = False
    may_hold_labels: bool = False
    has_only_numbers: bool = False
    has_file_names: bool = False
    is_sample: bool = False

    @property
    def doubt(self) -> UserError | None:
        """What would stop it from being read."""
        return self.error or next(iter(self.table.doubts if self.table else ()), None)

    @property
    def is_named_labels(self) -> bool:
        return bool(_LABELS_NAME.search(os.path.basename(self.file.name)))

    @property
    def says_labels(self) -> bool:
        """Whether it presents itself as labels. A list of photo credits has the same shape."""
        is_for_split = self.file.split is not None
        if self.is_plain:
            return self.has_header or is_for_split or self.file.has_usual_name
        has_sets = self.table is not None and self.table.has_sets
        return has_sets and (is_for_split or self.is_named_labels)


class Examiner:
    """Examines the files of one dataset, and reads those that are chosen."""

    def __init__(self, builder: ScanBuilder, options: ReadOptions) -> None:
        self.builder, self.options = builder, options
        self.index = ImageIndex(builder, options)
        # By file, for those that lack the stated `group_column`, which another table may have.
        self.missing_groups: dict[str, MissingColumn] = {}
        # Whether a key asks for a table. `group_column` may also be meant for class folders.
        self.is_table_wanted = replace(options, group_column=None).asks_for_table

    def path(self, file: TableFile) -> str:
        return os.path.join(self.builder.base, file.name)

    def examine(self, file: TableFile) -> Candidate:
        """Only a sample of a long table is read, so one that is not used costs little."""
        options, candidate, source = self.options, Candidate(file), None
        self.builder.watch(self.path(file))
        try:
            source = open_table(self.builder.storage, self.path(file), options)
            if self._is_large_and_unrelated(source) and not file.has_usual_name:
                raise NoLabels(f"{source.file} does not start with rows that name images.")
            candidate.is_sample = source.num_lines > _LONG_TABLE
            candidate.table = self._parse(file, source, options, candidate.is_sample)
            candidate.locator = Locator(self.builder, candidate.table, file.folder, self.index)
            _describe_table(candidate, candidate.locator, source.num_lines)
        except UserError as error:
            candidate.locator, candidate.error = None, error
            if source is None or isinstance(error, limits.OverLimit):
                is_unopened = isinstance(error, Ambiguous) or lacks_a_library(error)
                is_unrelated = isinstance(error, NamesNoImages)
                candidate.has_file_names = (file.has_usual_name or is_unopened) and not is_unrelated
            elif not self._is_large_and_unrelated(source):
                self._describe_sheet(candidate, source, options)
        return candidate

    def is_for_one_image(self, file: TableFile) -> bool:
        """Whether it is named after an image, as a file of YOLO's boxes or a caption is."""
        name = os.path.basename(file.name)
        stem = os.path.splitext(name)[0]
        is_table = is_likely_table(name) or split_named(stem) is not None
        return not is_table and bool(self.index.namesakes(stem))

    def has_header(self, file: TableFile) -> bool:
        """Whether the first line names a column of paths and one of labels."""
        self.builder.watch(self.path(file))
        try:
            start = open_table(self.builder.storage, self.path(file), self.options).start
        except UserError as error:
            return isinstance(error, Ambiguous)  # a table that a key would open
        return is_header(_CELL_END.split(start.partition("\n")[0]))

    def _is_large_and_unrelated(self, source: TableSource) -> bool:
        """Whether a text has many cells and starts without any image, as a table of pixels does."""
        if isinstance(source, Sheet) or max(source.separator_counts.values()) < _MANY_CELLS:
            return False
        cells = {cell.strip('"').replace("\\", "/") for cell in _CELL_END.split(source.start)}
        is_named = any(is_image_name(cell) or self.index.namesakes(cell) for cell in cells)
        titles = _CELL_END.split(source.start.partition("\n")[0])
        return not (is_named or is_header(titles))

    def of_table(self, file: TableFile, table: Table) -> Candidate:
        """The candidate for a table that was made from `file`."""
        locator = Locator(self.builder, table, file.folder, self.index)
        _describe_table(candidate := Candidate(file, table, locator), locator, len(table.rows))
        return candidate

    def read(self, candidate: Candidate) -> Locator:
        """The whole table of a candidate. Raises its error, if it has one."""
        if candidate.locator is None:
            raise candidate.error or AssertionError
        if not candidate.is_sample:
            return candidate.locator
        source = open_table(self.builder.storage, self.path(candidate.file), self.options)
        table = self._parse(candidate.file, source, self.options, only_sample=False)
        return Locator(self.builder, table, candidate.file.folder, self.index)

    def _parse(
        self, file: TableFile, source: TableSource, options: ReadOptions, only_sample: bool
    ) -> Table:
        parse = sample_table if only_sample else parse_decoded
        try:
            return parse(source, options)._replace(split=file.split)
        except MissingColumn as error:
            if not isinstance(options.group_column, str):
                raise
            table = parse(source, replace(options, group_column=False))
            self.missing_groups[source.file] = error
            return table._replace(split=file.split)

    def _describe_sheet(
        self, candidate: Candidate, source: TableSource, options: ReadOptions
    ) -> None:
        """Gathers the evidence of a file that could not be read, from its bare cells."""
        sheet = _cells_of(source, options)
        if not sheet.lines:
            candidate.has_file_names = candidate.file.has_usual_name
            return
        sample, folder = ColumnSample(sheet), candidate.file.folder
        columns = range(min(sample.width, _MAX_COLUMNS))

        def score(column: int) -> tuple[int, bool]:
            cells = set(sample.columns[column])
            found = sum(bool(self.index.namesakes(cell, folder)) for cell in cells)
            return found, sample.mostly(column, is_image_name)

        path = max(columns, key=score)
        matches = [self.index.closest(c.replace("\\", "/"), folder) for c in sample.columns[path]]
        candidate.has_header = is_header(sheet.titles)
        candidate.has_file_names = any(sample.mostly(n, is_image_name) for n in columns)
        # A few numbers in a table of other things match images that are called `1.jpg`.
        is_varied = candidate.has_file_names or 2 * score(path)[0] > len(matches)
        if 2 * sum(map(bool, matches)) <= len(matches) or not is_varied:
            return
        candidate.images = [name for names in matches for name in names]
        share = len(set(candidate.images)) / len(matches)
        num_rows = source.num_lines if candidate.is_sample else len(sheet.lines)
        candidate.num_images = round(share * num_rows)
        others = [n for n in columns if n != path and any(sample.columns[n])]
        # Folders that repeat a column of sites or patients are not shown to be classes by it.
        compared = [n for n in others if not _names_the_origin(sample, n)] or others
        candidate.columns = [
            [cell for cell, names in zip(sample.columns[n], matches) for _ in names]
            for n in compared
        ]
        table = candidate.table
        candidate.is_plain = table.is_plain if table else candidate.has_header
        candidate.may_hold_labels = bool(table or candidate.has_header) or any(
            _may_be_labels(sample, n) for n in others
        )
        is_lost = table is not None and not isinstance(candidate.error, Ambiguous)
        if is_lost and isinstance(candidate.error, NoLabels) and options.path_column is None:
            cause = f"{candidate.error} Another column names the images."
            candidate.error = Ambiguous(cause, [{"path_column": sample.name(path)}])


def _describe_table(candidate: Candidate, locator: Locator, num_lines: int) -> None:
    table = locator.table
    rows = table.rows[:: max(1, len(table.rows) // _SAMPLE)]
    found = [(name, row.label) for row in rows if (name := locator.match(row))]
    candidate.images = [name for name, _ in found]
    candidate.columns = [[label for _, label in found]]
    distinct = num_lines if candidate.is_sample else len({row.path for row in table.rows})
    candidate.num_images = round(distinct * len(found) / len(rows))
    candidate.has_header, candidate.is_plain = table.has_header, table.is_plain
    candidate.has_file_names = True
    title = title_key(str(table.keys["label_column"] or table.keys.get("number_column")))
    are_captions = title in _CAPTION_TITLES and len({row.label for row in rows}) == len(rows)
    is_other_fact = are_captions or names_a_circumstance(title) or _OTHER_FACT.fullmatch(title)
    is_grade = candidate.is_named_labels or _GRADE.search(title)
    candidate.has_only_numbers = len(table.titles) == len(table.numbers) > 0 and not is_grade
    is_unlike_labels = is_other_fact or candidate.has_only_numbers
    candidate.may_hold_labels = candidate.is_named_labels or not is_unlike_labels


def _cells_of(source: TableSource, options: ReadOptions) -> Sheet:
    step = source.num_lines // _LONG_TABLE * 100 | 1
    try:
        return read_sheet(source, options, step)
    except UserError:
        lines = (_CELL_END.split(line.strip()) for line in source.start.splitlines())
        return Sheet(source.file, " ", [], [(0, cells) for cells in lines if any(cells)])


def _names_the_origin(sample: ColumnSample, column: int) -> bool:
    return names_a_circumstance(sample.keys[column]) or sample.group_level(column) is not None


def _may_be_labels(sample: ColumnSample, column: int) -> bool:
    """False for splits, groups, measurements, captions and other facts about an image."""
    cells = [cell for cell in sample.columns[column] if cell]
    is_numbers = all(map(NUMBER.fullmatch, cells))
    if sample.holds_splits(column) or _names_the_origin(sample, column):
        return False
    is_caption = sample.keys[column] in _CAPTION_TITLES and never_repeats(sample, column)
    if _OTHER_FACT.fullmatch(sample.keys[column]):
        return False
    if is_caption or is_bookkeeping(sample, column) or holds_ids(sample, column):
        return False
    if is_numbers and sample.sheet.title(column):
        return sample.holds_flags(column) or bool(_GRADE.search(sample.keys[column]))
    return len(set(cells)) < len(cells) or not is_numbers
