"""A dataset's keys are said once: validation follows the training dataset, and the checkpoint.

The functions take configs of `ImageDataset`, and fill in what `test` leaves open. So this holds for
a config of any origin, with no interpolations in it.
"""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord
from classifiers.config.nodes import fill, parameters_of, target_of
from classifiers.data import identity
from classifiers.data.sources.catalog import Catalog
from classifiers.data.sources.corrections import (
    Correction,
    Corrections,
    find_rows,
    read_corrections,
)
from classifiers.data.sources.dataset import READING_KEYS, ImageDataset, read_options
from classifiers.data.sources.opening import open_catalog
from classifiers.data.sources.options import format_keys
from classifiers.errors import UserError

logger = logging.getLogger(__name__)
Keys = dict[str, Any]
_DIVIDING_KEYS = ("group_pattern", "folds", "fold")
_DIVIDING_COLUMNS = ("group_column", "split_column")  # which a table of its own need not have


def whole(dataset: DictConfig) -> ImageDataset:
    """All of its root, uncorrected."""
    keys = _stated(dataset, READING_KEYS)
    return ImageDataset(dataset.root, "all", download=dataset.get("download", False), **keys)


def takes(dataset: DictConfig, key: str) -> bool:
    """A subclass may not."""
    return bool({key, "**"} & parameters_of(target_of(dataset)).keys())


def follow_reading(test: DictConfig, train: DictConfig | None, record: DatasetRecord) -> None:
    """The keys that say how the root is read."""
    said, own = _stated(train, READING_KEYS), _stated(test, READING_KEYS)
    recorded = _stated(record.keys, READING_KEYS)
    if _stated(train, ["group_pattern"]) or _stated(test, ["group_pattern"]):
        recorded.pop("group_column", None)
    if recorded and _is_as_recorded(test, recorded | said | own, record):
        _fill(test, recorded | said)
    elif train and identity.same_place(train.root, test.root):
        _fill(test, said)
    elif said:
        _fill(test, _those_that_fit(test, said, own))


def follow_division(test: DictConfig, train: DictConfig, record: DatasetRecord) -> None:
    """The groups, folds and corrections that `train` states. Of those, another dataset takes
    only the corrections that name its images, which `train` then goes without."""
    said, source = _stated(train, _DIVIDING_KEYS), train.get("corrections")
    if identity.same_place(train.root, test.root):
        _fill(test, said | {"corrections": source})
    elif said or source:
        theirs, ours = whole(test), None
        with contextlib.suppress(UserError):  # scoring needs no training data
            ours = whole(train)
        is_same = identity.is_same(ours, theirs) if ours else identity.is_recorded(theirs, record)
        if is_same:
            _fill(test, _without_regrouping(said, theirs.catalog))
        if source:
            catalogs = ours.catalog if ours else None, theirs.catalog
            train.corrections, for_test = _share(read_corrections(source), *catalogs, is_same)
            _fill(test, {"corrections": for_test})


def follow_record(test: DictConfig, record: DatasetRecord) -> None:
    """The groups, folds and corrections of the recorded dataset, which `test` is."""
    catalog, keys = whole(test).catalog, _stated(record.keys, _DIVIDING_KEYS)
    if record.corrections and test.get("corrections") is None:
        found = find_rows(catalog, record.corrections)  # some may have been deleted since
        keys["corrections"] = Corrections(Correction(p, record.corrections[p]) for p in found)
    _fill(test, _without_regrouping(keys, catalog) if _is_elsewhere(test, record) else keys)


def _is_elsewhere(test: DictConfig, record: DatasetRecord) -> bool:
    return not identity.same_place(test.root, str(record.root))


def _without_regrouping(keys: Keys, catalog: Catalog) -> Keys:
    """A pack brings its groups along."""
    return {k: v for k, v in keys.items() if k != "group_pattern" or not len(catalog.groups)}


def _stated(keys: Mapping[str, Any] | DictConfig | None, names: Iterable[str]) -> Keys:
    values = {name: keys.get(name) for name in names} if keys else {}
    return {k: v for k, v in values.items() if v is not None and (k, v) != ("layout", "auto")}


def _fill(test: DictConfig, keys: Keys) -> None:
    if "layout" in keys and test.get("layout") == "auto":
        test.layout = None
    for key, value in keys.items():
        groups_twice = key == "group_pattern" and test.get("group_column") is not None
        if value is not None and takes(test, key) and not groups_twice:
            fill(test, **{key: value.replace("${", r"\${") if isinstance(value, str) else value})


def _open(test: DictConfig, keys: Keys) -> Catalog:
    """On trial, so without its warnings."""
    return open_catalog(test.root, test.get("download", False), read_options(**keys))


def _is_as_recorded(test: DictConfig, keys: Keys, record: DatasetRecord) -> bool:
    with contextlib.suppress(UserError):
        return _open(test, keys).fingerprint == record.catalog or not _is_elsewhere(test, record)
    return False


def _those_that_fit(test: DictConfig, said: Keys, own: Keys) -> Keys:
    """Another root may have another form, such as class folders beside a table."""
    fewer = {key: value for key, value in said.items() if key not in _DIVIDING_COLUMNS}
    for keys in [said] if fewer == said else [said, fewer]:
        try:
            _open(test, keys | own)
        except UserError as error:
            misfit = error
        else:
            return keys
    try:
        is_pack = len(_open(test, own).checksums) > 0
    except UserError:
        raise misfit from None
    if not is_pack:
        cause = str(misfit).partition(". ")[0].rstrip(".")
        logger.warning(f"Validation is read without {format_keys(said)}, since {cause}.")
    return {}


def _share(
    corrections: Corrections, train: Catalog | None, test: Catalog, is_same: bool
) -> tuple[Corrections, Corrections]:
    """The rows for each of two roots. A row for neither stays with `train`, which refuses it."""
    rows, paths = corrections.rows, [row.path for row in corrections.rows]
    in_train, in_test = find_rows(train, paths) if train else {}, find_rows(test, paths)
    if is_same:  # whichever copy a path is in, its name holds for both
        names = {p: test.name(own[0]) for p, own in in_test.items()}
        names |= {p: train.name(own[0]) for p, own in in_train.items()} if train else {}
        for_train = for_test = [
            row._replace(path=os.fsdecode(names.get(row.path, row.path))) for row in rows
        ]
    else:

        def is_for_test(path: str) -> bool:
            if path in in_test and train and path in in_train:  # or is it only a namesake?
                return test.path(in_test[path][0]) == train.path(in_train[path][0])
            return path in in_test and (train is not None or os.path.isabs(path))

        for_train = [row for row in rows if row.path in in_train or row.path not in in_test]
        for_test = [row for row in rows if is_for_test(row.path)]
    return Corrections(for_train, corrections.file), Corrections(for_test, corrections.file)
