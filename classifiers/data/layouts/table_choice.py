"""Chooses among the tables that name a dataset's images, or stops if they disagree."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, TRAIN, VAL
from classifiers.data.layouts.table_candidate import Candidate, Examiner
from classifiers.data.tables.column_sample import MissingColumn
from classifiers.data.tables.table import Table
from classifiers.utils.errors import some_of

Tables = list[Candidate]  # that are read together, such as `train.csv` and `val.csv`
_LabelsOf = dict[str, set[str]]
_MAX_COMBINATIONS = 8


def choose_tables(examiner: Examiner, candidates: Tables) -> tuple[Tables, Ambiguous | None]:
    """Returns the best tables: one for the whole dataset, or one for each split.

    The second value is the error to raise before they are used, if other tables contradict them.
    """
    if len(candidates) > 1 and all(map(_is_round, candidates)):
        return candidates, None
    proposals = [
        [each for each in tables if each.file.split != TEST or _has_labels(each, tables[0])]
        for tables in _proposals(candidates)
    ]
    if not proposals:
        return [], None
    chosen, rivals = _best(examiner, proposals)
    if not rivals:
        return chosen, None
    whole = [p for p in proposals if len(p) == 1 and p[0].says_labels and p[0].file.split is None]
    return chosen, _disagreement([chosen, *rivals], whole)


def _is_round(table: Candidate) -> bool:
    """Whether it is one round of `classifiers suggest`. The rounds are parts of one table."""
    return table.table is not None and table.table.is_round and table.file.split is None


def _proposals(candidates: Tables) -> Iterator[Tables]:
    """Yields each set of tables that may be read together, with that of the training images first.

    A family is the tables whose names differ only in the split, such as those of one fold. Two
    families are never mixed, since the validation images of one may train in the other.
    """
    whole = [each for each in candidates if each.file.split is None]
    families: dict[str, Tables] = defaultdict(list)
    for each in candidates:
        if each not in whole and not states_other_facts(each, whole):
            families[each.file.family].append(each)
    trained = [family for family in families.values() if _in_split(family, TRAIN)]
    orphans = [each for family in families.values() if family not in trained for each in family]
    if trained:
        yield from ([each] for each in whole)
    for family in trained or [[each] for each in whole] or [[]]:
        first = _in_split(family, TRAIN) or _in_split(family, None)
        val, test = (_in_split(family, n) or _in_split(orphans, n) for n in (VAL, TEST))
        without_val = [each for each in first if not each.file.includes_val]
        options = [without_val, val, test] if val and (without_val or not first) else [first, test]
        combinations = map(list, product(*filter(None, options)))
        yield from filter(None, islice(combinations, _MAX_COMBINATIONS))


def states_other_facts(table: Candidate, whole: Tables) -> bool:
    """Whether a table only seems to be one of a split, as `list_eval_partition.txt` does.

    It then has a row for every image of a table of the whole dataset, and has none of that table's
    labels or is named for the division.
    """
    if table.file.split in (None, TRAIN) or table.file.folder:
        return False
    is_division = bool(re.search("partition|split", table.file.name, re.I))
    return any(
        table.num_images >= 0.9 * other.num_images
        and set(table.images).intersection(other.images)
        and (is_division or set(table.columns[0]).isdisjoint(other.columns[0]))
        for other in whole
    )


def _in_split(tables: Tables, split: int | None) -> Tables:
    """The tables of a split. Those of other facts count only if none is clearly one of labels."""
    own = [each for each in tables if each.file.split == split]
    return [each for each in own if each.is_plain and split in (VAL, TEST)] or own


def _best(examiner: Examiner, proposals: list[Tables]) -> tuple[Tables, list[Tables]]:
    """The likeliest proposal, and the others that it does not account for."""
    most = max(map(_size, proposals))
    has_plain = any(tables[0].is_plain for tables in proposals)

    def rank(tables: Tables) -> tuple[bool, ...]:
        first, is_large = tables[0], 2 * _size(tables) > most
        is_stated = first.table is not None and examiner.options.names_labels
        has_splits = len(tables) > 1 or bool(first.table and first.table.keys["split_column"])
        has_flags = bool(first.table and first.table.classes and first.is_named_labels)
        is_plain = (first.is_plain and first.file.is_likely) or (has_flags and not has_plain)
        return is_large, is_stated, is_plain, first.table is not None, has_splits

    leader, *others = sorted(proposals, key=lambda t: (rank(t), _size(t)), reverse=True)
    rivals = []
    for other in others:
        is_large, is_stated, is_plain, *_ = rank(other)
        if is_large and other[0].table and other[0].table.classes and _spells_out(other, leader):
            if examiner.options.multi_label is not False and not examiner.options.label_separator:
                leader = other
            continue
        holds_other_facts = not is_plain and (rank(leader)[2] or not is_large)
        if holds_other_facts or is_stated < rank(leader)[1]:
            continue
        if not _repeats(other, leader):
            rivals.append(other)
    return leader, rivals


def _size(tables: Tables) -> int:
    return sum(candidate.num_images for candidate in tables)


def _labels_of(tables: Tables) -> _LabelsOf | None:
    """None unless every table can be read."""
    labels: _LabelsOf = defaultdict(set)
    for locator in (candidate.locator for candidate in tables):
        if locator is None:
            return None
        for row in locator.table.rows:
            if row.labels is not None and (name := locator.match(row)):
                labels[name].update(row.labels)
    return labels


def _repeats(other: Tables, leader: Tables) -> bool:
    """Whether `other` adds nothing to `leader`, as far as can be told."""
    if leader[0].error is not None:  # the key that mends one may mend both
        return other[0].error is not None and len(other[0].columns) == len(leader[0].columns)
    split_of = {name: each.file.split for each in leader for name in each.images}
    moves = (
        split_of.get(n, each.file.split) != each.file.split for each in other for n in each.images
    )
    if len(leader) > 1 and len(other) > 1 and any(moves) and not _overlaps(leader):
        return False
    ours = _labels_of([each for each in leader if each.locator]) or {}
    theirs = _labels_of(other)
    if theirs is None:  # a few rows with further columns, such as boxes, contradict nothing
        return 2 * _size(other) <= _size(leader)
    if any(each.is_sample for each in other + leader):
        return all(ours.get(name, labels) == labels for name, labels in theirs.items())
    is_detail = 2 * len(theirs) <= len(ours) and not other[0].says_labels
    return is_detail or all(ours.get(name) == labels for name, labels in theirs.items())


def _overlaps(tables: Tables) -> bool:
    images = [name for each in tables for name in set(each.images)]
    return len(set(images)) < len(images)


def _spells_out(flags: Tables, cells: Tables) -> bool:
    """Whether 0/1 columns give the same labels as a table with several labels in each cell."""
    wanted, written = _labels_of(flags), _labels_of(cells)
    if not wanted or not written or all(len(labels) < 2 for labels in wanted.values()):
        return False
    return any(
        wanted == {name: _parts(";".join(labels), between) for name, labels in written.items()}
        for between in (r"[,;|]", r"[;\s]")
    )


def _parts(label: str, between: str) -> set[str]:
    return {part.strip() for part in re.split(between, label)} - {""}


def _has_labels(test: Candidate, model: Candidate) -> bool:
    """A table of test images often has every column but the labels."""
    if test is model or isinstance(test.error, MissingColumn):
        return True
    if test.table is None or model.table is None:
        return test.has_header
    return _have_same_columns(test.table, model.table)


def _have_same_columns(one: Table, other: Table) -> bool:
    if (one.classes or other.classes) and not (one.has_targets or other.has_targets):
        return bool(set(one.classes) & {name for row in other.rows for name in row.labels or ()})
    is_same = one.titles == other.titles
    return is_same or (one.is_plain and other.is_plain)


def _disagreement(rivals: list[Tables], others: list[Tables]) -> Ambiguous:
    """`others` contradict nothing, but may be what the user wants."""
    readings = [*rivals, *others]
    everything = list(dict.fromkeys(each for tables in rivals for each in tables))
    if not _overlaps(everything):  # they may be parts of one table
        readings.insert(0, everything)
        cause = "that each label other images"
    else:
        cause = "that give the images different labels or splits"
    shared = set(rivals[0]).intersection(*rivals)
    names = some_of(each.file.name for each in everything if each not in shared)
    return Ambiguous(f"There are several tables {cause}: {names}.", map(_key_of, readings))


def _key_of(tables: Tables) -> dict[str, Any]:
    names = [candidate.file.name for candidate in tables]
    return {"label_file": names if len(names) > 1 else names[0]}
