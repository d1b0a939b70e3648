"""Datasets that tables describe: which tables, and which files their rows mean."""

import os
import re
import unicodedata
from collections import defaultdict

from classifiers.data.sources.catalog import TEST, TRAIN, CatalogBuilder, split_named
from classifiers.data.sources.table import NoLabels, Row, Table, is_image_name, read_table
from classifiers.data.sources.walk import IMAGE_SUFFIXES, Entries, is_hidden, list_folder
from classifiers.errors import require, some_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")
_USUAL_NAME = re.compile(r"label|annotation|^(index|list|data|dataset|metadata|images)\.", re.I)
_OUR_RESULTS = ("predictions.csv", "suspects.csv")
_SAMPLE = 40


def split_in_name(name: str) -> int | None:
    """The split that a name such as `train_labels.csv` speaks of."""
    splits = {split_named(word) for word in re.split(r"[^a-zA-Z]+", name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def table_names(entries: Entries) -> list[str]:
    names = [name for name in entries.others if name.lower().endswith(TABLE_SUFFIXES)]
    return [name for name in names if name not in _OUR_RESULTS and "submission" not in name.lower()]


def find_tables(builder: CatalogBuilder, entries: Entries, only_hope: bool) -> list[Table]:
    """The tables in the root that label its images.

    Beside class folders (not `only_hope`), a file is believed only if it has a usual name or a
    header: a list of photo credits has the same shape as a list of labels.
    """
    tables, failures = [], []
    for name in table_names(entries):
        is_usual = split_in_name(name) is not None or bool(_USUAL_NAME.search(name))
        is_spreadsheet = name.lower().endswith((".csv", ".tsv"))
        if not (is_usual or is_spreadsheet or only_hope):
            continue
        builder.watch(file := os.path.join(builder.base, name))
        try:
            table = read_table(file)
            _Locator(builder, table.file, table.rows, split_in_name(name))
        except NoLabels as error:
            failures += [error] * (is_usual or is_spreadsheet)
            require(split_in_name(name) in (None, TEST) or not only_hope, str(error))
            continue
        if only_hope or table.has_header or (is_usual and "metadata" not in name.lower()):
            tables.append(table)
    if only_hope and not tables and failures:
        raise failures[0]
    by_split = [table for table in tables if _split_of(table) is not None]
    chosen = by_split if TRAIN in map(_split_of, by_split) else tables
    require(
        len(set(map(_split_of, chosen))) == len(chosen),
        f"{builder.base} has several tables of labels: "
        f"{some_of(os.path.basename(table.file) for table in chosen)}. Give one as the root.",
    )
    return chosen


def _split_of(table: Table) -> int | None:
    return split_in_name(os.path.basename(table.file))


def add_table(builder: CatalogBuilder, table: Table, by_name: bool = True) -> None:
    """Rows with no split of their own take the one in the file's name, if `by_name`."""
    builder.warnings += table.warnings
    named_split = _split_of(table)
    parts: dict[int | None, list[Row]] = defaultdict(list)
    for row in table.rows:
        parts[row.split].append(row)
    with_suffix = 2 * sum(is_image_name(row.path) for row in table.rows) > len(table.rows)
    skipped, repeated, unlabelled = [], [], 0
    for own_split, rows in parts.items():
        hint = named_split if own_split is None else own_split
        split = own_split or (named_split if by_name and own_split is None else None) or TRAIN
        is_stray = own_split is None and len(parts) > 1  # a total, say
        locator = _Locator(builder, table.file, table.rows if is_stray else rows, hint)
        groups: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            where = f"{table.file}, line {row.line}"
            name = locator.find(row.path) or (None if with_suffix else locator.guess(row.path))
            if name is None or (is_stray and not locator.find(row.path)):
                skipped.append(row.line)
            elif any(map(is_hidden, set(name.split("/")[-2:]) - {"..", ""})):
                continue
            elif not row.label:
                require(
                    split == TEST, f"{where}: {row.path} has no label. Add one, or drop the row."
                )
                unlabelled += 1
            else:
                require(not is_stray, f"{where}: {row.path} has no split, but other rows do.")
                repeated += [row.line] * (name in groups[row.label])
                groups[row.label].add(name)
        for label, names in groups.items():
            builder.add(sorted(names), label, split)
    for lines, why in ((skipped, "name no image"), (repeated, "repeat earlier ones")):
        if lines:
            builder.warnings.append(
                f"{table.file}: lines that {why} are left out: {some_of(lines)}."
            )
    if unlabelled:
        builder.warnings.append(
            f"{table.file}: {unlabelled} test rows have no label and are left out."
        )


class _Locator:
    """Finds where a table's paths start from: its own folder, a subfolder, or another machine."""

    def __init__(
        self, builder: CatalogBuilder, file: str, rows: list[Row], split: int | None
    ) -> None:
        self.builder, self._stems = builder, dict[str, dict[str, str]]()
        sample = [row for row in rows[:: max(1, len(rows) // _SAMPLE)] if row.path]
        folders = list_folder(builder.base).folders
        own = [name for name in folders if split is not None and split_in_name(name) == split]
        prefixes = ["", *own, *(f"{n}/{m}" for n in own for m in ("images", n)), "images", ".."]
        prefixes += folders if len(folders) <= _SAMPLE else []
        depth = max((row.path.count("/") for row in sample), default=0)
        hits = {}
        for self.dropped in range(min(depth, 16) + 1):
            for self.prefix in dict.fromkeys(prefixes):
                hits[self.dropped, self.prefix] = sum(self._exists(row.path) for row in sample)
                if sample and hits[self.dropped, self.prefix] == len(sample):
                    return
        self.dropped, self.prefix = max(hits, key=hits.__getitem__)
        if 2 * max(hits.values()) <= len(sample):
            lost = next((row for row in sample if not self._exists(row.path)), rows[0])
            raise NoLabels(
                f"{file}, line {lost.line}: there is no image {lost.path!r}, nor for most other "
                f"rows. Paths must be absolute, or start from {builder.base}."
            )

    def _exists(self, path: str) -> bool:
        name = self.find(path)
        return name is not None and os.path.isfile(os.path.join(self.builder.base, name))

    def _join(self, path: str) -> str:
        kept = "/".join(path.split("/")[self.dropped :])
        return os.path.normpath(os.path.join(self.prefix, kept))

    def find(self, path: str) -> str | None:
        """The image's name in the catalog. One with a suffix need not exist: it is then reported
        as unreadable."""
        name = self._join(path)
        if not name.isascii():
            forms = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
            found = (
                n for n in (name, *forms) if os.path.lexists(os.path.join(self.builder.base, n))
            )
            name = next(found, name)
        if is_image_name(name):
            return name
        folder, stem = os.path.split(name)
        if folder not in self._stems:
            self.builder.watch(place := os.path.join(self.builder.base, folder))
            images = list_folder(place).images if os.path.isdir(place) else []
            self._stems[folder] = {os.path.splitext(n)[0]: n for n in images} | {
                n: n for n in images
            }
        found_name = self._stems[folder].get(stem)
        return os.path.join(folder, found_name) if found_name else None

    def guess(self, path: str) -> str | None:
        """A name for a missing file, in a table whose paths have no suffixes."""
        return self._join(path) + IMAGE_SUFFIXES[0] if path else None
