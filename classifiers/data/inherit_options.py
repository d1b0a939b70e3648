"""Copies the options of the training dataset, or of a checkpoint's, to the validation dataset.

The functions take configs of `ImageDataset`, and fill in only what `test` leaves unset. Because no
interpolation is involved, this works for any config. docs/splits.md states the rules for users.
"""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord, Target
from classifiers.checkpoint.sharing import is_digest, name_digest
from classifiers.config.nodes import fill, parameters_of, target_of
from classifiers.data.datasets import identity
from classifiers.data.datasets.corrections import (
    Correction,
    Corrections,
    find_rows,
    read_corrections,
)
from classifiers.data.datasets.earlier_reading import earlier_keys
from classifiers.data.datasets.image_dataset import READING_KEYS, ImageDataset, read_options
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.read_options import format_keys
from classifiers.utils.errors import UserError, require

logger = logging.getLogger(__name__)
Keys = dict[str, Any]
_SPLIT_KEYS = ("group_pattern", "folds", "fold", "keep_copies")
_OPTIONAL_KEYS = ("group_column", "split_column", "decimal_mark")  # a separate table may differ
_TARGET_KEYS = ("label_column", "number_column")
_PLACES_IN_ROOT = ("label_file", "image_folder", "sheet")  # another root has other files


def whole(dataset: DictConfig) -> ImageDataset:
    """Opens all images in the root of a dataset config, without corrections."""
    keys = _stated(dataset, READING_KEYS)
    return ImageDataset(
        dataset.root,
        "all",
        opener=opener_of(dataset),
        download=dataset.get("download", False),
        **keys,
    )


def opener_of(dataset: DictConfig) -> DatasetOpener:
    """Returns the opener that `sharing_opener` has given the dataset config, or else a new one."""
    return dataset.get("opener") or DatasetOpener()


def accepts_option(dataset: DictConfig, key: str) -> bool:
    """Whether the config's dataset class has the argument `key`. A subclass might not."""
    return bool({key, "**"} & parameters_of(target_of(dataset)).keys())


def inherit_read_options(
    test: DictConfig,
    train: DictConfig | None,
    record: DatasetRecord,
    targets: Sequence[Target] = (),
) -> None:
    """Copies to `test` the options that say how a root is read, such as `label_column`.

    The recorded dataset gets the recorded options, and the training root gets all of `train`'s. Any
    other root gets those of `train`'s that apply to it, the columns of the model's `targets`, and
    the entries of the `label_map` that match its labels.
    """
    if record.catalog and record.digests is None:  # from an earlier release
        if train and identity.is_recorded_place(train.root, record):
            keep_earlier_reading(train, record)
        if may_be_recorded(test, record):
            keep_earlier_reading(test, record)
    train_keys, test_keys = _stated(train, READING_KEYS), _stated(test, READING_KEYS)
    recorded = _stated(record.keys, READING_KEYS)
    if _stated(train, ["group_pattern"]) or _stated(test, ["group_pattern"]):
        recorded.pop("group_column", None)
    if recorded and _is_as_recorded(test, recorded | train_keys | test_keys, record):
        _fill(test, recorded | train_keys)
    elif train and identity.same_place(train.root, test.root):
        _fill(test, train_keys)
    else:
        label_map = (recorded | train_keys).get("label_map")
        shared = {k: v for k, v in train_keys.items() if k not in _PLACES_IN_ROOT}
        if targets:
            shared = {k: v for k, v in shared.items() if k not in _TARGET_KEYS}
            is_stated = read_options(**test_keys).names_labels
            shared |= {} if is_stated else _columns_of(targets)
        if shared:
            _fill(test, _those_that_fit(test, shared, test_keys, label_map))
        if label_map and "label_map" not in test_keys:
            _inherit_label_map(test, label_map, record)


def inherit_split_options(test: DictConfig, train: DictConfig, record: DatasetRecord) -> None:
    """Copies `train`'s groups, folds and corrections to `test`, if it is the same dataset.

    A different dataset gets only the corrections that name its images, and those are then removed
    from `train`.
    """
    train_keys, corrections = _stated(train, _SPLIT_KEYS), train.get("corrections")
    if identity.same_place(train.root, test.root):
        _fill(test, train_keys | {"corrections": corrections})
    elif train_keys or corrections:
        test_root, train_root = whole(test), None
        with contextlib.suppress(UserError):  # scoring must work without the training data
            train_root = whole(train)
        is_same = (
            identity.is_same(train_root, test_root)
            if train_root
            else identity.is_recorded(test_root, record)
        )
        if is_same:
            _fill(test, _without_regrouping(train_keys, test_root.catalog))
        if corrections:
            catalogs = train_root.catalog if train_root else None, test_root.catalog
            train.corrections, for_test = _divide_corrections(
                read_corrections(corrections), *catalogs, is_same
            )
            _fill(test, {"corrections": for_test})


def inherit_recorded_split(
    test: DictConfig, record: DatasetRecord, with_folds: bool = True
) -> None:
    """Copies the recorded groups, folds and corrections to `test`, the recorded dataset."""
    names = _SPLIT_KEYS if with_folds else ["group_pattern"]
    catalog, keys = whole(test).catalog, _stated(record.keys, names)
    if record.digests is None:  # an earlier release let identical files fall on both sides
        keys["keep_copies"] = True
        if "group_column" in catalog.chosen:  # and it used no groups unless they were stated
            keys["group_column"] = False
    if record.corrections and test.get("corrections") is None:
        labels = _by_image_name(record.corrections, catalog)
        present = find_rows(catalog, labels)  # some may have been deleted since
        missing = len(record.corrections) - len(present)
        require(
            not missing or catalog.fingerprint != record.catalog,
            f"The model was trained with corrections, but {missing:,} of them cannot be matched "
            f"with the images of {test.root}, which have other names here. Give the file of "
            "corrections again with corrections=FILE. (With --eval-only, put "
            "`dataloader.test.dataset.` before the key.)",
        )
        keys["corrections"] = Corrections(Correction(path, labels[path]) for path in present)
    _fill(test, _without_regrouping(keys, catalog) if _is_elsewhere(test, record) else keys)


def keep_earlier_reading(dataset: DictConfig, record: DatasetRecord) -> Keys:
    """Sets and returns the options that read a root as release 0.1 or 0.2 did for `record`."""
    stated = _stated(dataset, READING_KEYS)
    if keys := earlier_keys(dataset.root, stated, record, opener_of(dataset)):
        _fill(dataset, keys)
        logger.info(f"{dataset.root} is read as the run read it: {format_keys(keys)}")
    return keys


def may_be_recorded(dataset: DictConfig, record: DatasetRecord) -> bool:
    """Whether a root is worth searching for the recorded reading, which takes several scans."""
    if not (_is_elsewhere(dataset, record) and record.samples):  # release 0.1 took no samples
        return True
    try:
        catalog = _open(dataset, _stated(dataset, READING_KEYS))
    except UserError:
        return True
    return bool(np.isin([sample.name_hash for sample in record.samples], catalog.draws).any())


def keep_earlier_split(dataset: DictConfig) -> None:
    """Sets the options that divide a root in the way that releases 0.1 and 0.2 did."""
    try:
        has_default_groups = "group_column" in whole(dataset).catalog.chosen
    except UserError:  # those releases could take a group column for the labels
        has_default_groups = True
    if has_default_groups and accepts_option(dataset, "group_column"):
        fill(dataset, group_column=False)
    if accepts_option(dataset, "keep_copies"):
        dataset.keep_copies = True


def _columns_of(targets: Sequence[Target]) -> Keys:
    """Returns the options that read a table's columns as `targets`."""
    numbers = [target.name for target in targets if target.is_number]
    labels = [target.name for target in targets if not target.is_number]
    keys: Keys = {"number_column": numbers or False}
    return keys | ({"label_column": labels} if labels else {})


def _by_image_name(corrections: dict[str, str], catalog: Catalog) -> dict[str, str]:
    """Restores the image names of corrections. A calibrated checkpoint has only their digests."""
    if not any(map(is_digest, corrections)):
        return corrections
    names = map(os.fsdecode, map(catalog.name, range(len(catalog))))
    return {name: corrections[key] for name in names if (key := name_digest(name)) in corrections}


def _is_elsewhere(test: DictConfig, record: DatasetRecord) -> bool:
    return not identity.is_recorded_place(test.root, record)


def _without_regrouping(keys: Keys, catalog: Catalog) -> Keys:
    """Drops `group_pattern` if the catalog already has groups, as a pack does."""
    return {k: v for k, v in keys.items() if k != "group_pattern" or not len(catalog.groups)}


def _stated(keys: Mapping[str, Any] | DictConfig | None, names: Iterable[str]) -> Keys:
    """Returns the options among `names` that are set to something other than their default."""
    values = {name: keys.get(name) for name in names} if keys else {}
    if isinstance(label_map := values.get("label_map"), Mapping):
        values["label_map"] = dict(LabelMap(label_map))
    defaults = [("layout", "auto"), ("keep_copies", False)]
    return {k: v for k, v in values.items() if v is not None and (k, v) not in defaults}


def _fill(test: DictConfig, keys: Keys) -> None:
    """Sets each of `keys` that `test` accepts and leaves unset."""
    if "layout" in keys and test.get("layout") == "auto":
        test.layout = None
    for key, value in keys.items():
        column = test.get("group_column")
        groups_twice = key == "group_pattern" and column is not None and column is not False
        if value is not None and accepts_option(test, key) and not groups_twice:
            fill(test, **{key: value})


def _open(test: DictConfig, keys: Keys) -> Catalog:
    """Returns the catalog of `test`'s root when read with `keys`, without logging its warnings."""
    return opener_of(test).open_catalog(
        test.root, test.get("download", False), read_options(**keys)
    )


def _is_as_recorded(test: DictConfig, keys: Keys, record: DatasetRecord) -> bool:
    """Whether `test`'s root, read with `keys`, is the recorded dataset or a copy of it."""
    with contextlib.suppress(UserError):
        if _open(test, keys).fingerprint == record.catalog or not _is_elsewhere(test, record):
            return True
        return identity.is_copy(
            ImageDataset(test.root, "all", opener=opener_of(test), **keys), record
        )
    return False


def _inherit_label_map(test: DictConfig, label_map: Keys, record: DatasetRecord) -> None:
    """Gives another root the entries that match its labels. It need not have all of them."""
    catalog = _open(test, _stated(test, READING_KEYS) | {"label_map": label_map})
    if not (entries := catalog.label_map):
        return
    new_names = LabelMap({name: name for name in LabelMap(label_map).values() if name})
    is_renamed = any(label != name for label, name in entries.items())
    may_be_new = all(new_names.key_of(label) is not None for label in entries)
    require(
        not (is_renamed and may_be_new) or catalog.fingerprint == record.catalog,
        f"Training has {format_keys({'label_map': label_map})}, and the labels of {test.root} "
        "could be the old names or the new ones. State label_map for it too, or label_map={} to "
        "take them as they are. (In training, put `dataloader.test.dataset.` before the key.)",
    )
    _fill(test, {"label_map": entries})
    logger.info(f"{test.root} is read with training's {format_keys({'label_map': entries})}.")


def _those_that_fit(
    test: DictConfig, train_keys: Keys, test_keys: Keys, label_map: Keys | None
) -> Keys:
    """Another root may have another form, such as class folders beside a table.

    It is tried with `label_map`, without which it might be refused, but that is not returned.
    """
    if not (train_keys := {k: value for k, value in train_keys.items() if k != "label_map"}):
        return {}
    test_keys = {"label_map": label_map} | test_keys
    fewer = {key: value for key, value in train_keys.items() if key not in _OPTIONAL_KEYS}
    for keys in [train_keys] if fewer == train_keys else [train_keys, fewer]:
        try:
            _open(test, keys | test_keys)
        except UserError as error:
            misfit = error
        else:
            return keys
    try:
        is_pack = len(_open(test, test_keys).checksums) > 0
    except UserError:
        raise misfit from None
    if not is_pack:
        cause = str(misfit).partition(". ")[0].rstrip(".")
        require(
            "label_column" not in train_keys
            or "label_column" in test_keys
            or "label_column" not in _open(test, test_keys).chosen,
            f"Validation's table cannot be read with {format_keys(train_keys)}, since {cause}. "
            "Name its labels with dataloader.test.dataset.label_column.",
        )
        logger.info(f"Validation is read without {format_keys(train_keys)}, since {cause}.")
    return {}


def _divide_corrections(
    corrections: Corrections, train: Catalog | None, test: Catalog, is_same: bool
) -> tuple[Corrections, Corrections]:
    """Divides corrections between two roots, and returns those for `train` and those for `test`.

    A row that names an image of neither root stays with `train`, which then reports it.
    """
    rows, paths = corrections.rows, [row.path for row in corrections.rows]
    in_train, in_test = find_rows(train, paths) if train else {}, find_rows(test, paths)
    if is_same:  # use each image's name, which is valid in both copies
        names = {p: test.name(matches[0]) for p, matches in in_test.items()}
        names |= {p: train.name(matches[0]) for p, matches in in_train.items()} if train else {}
        for_train = for_test = [
            row._replace(path=os.fsdecode(names.get(row.path, row.path))) for row in rows
        ]
    else:

        def is_for_test(path: str) -> bool:
            if path in in_test and train and path in in_train:  # it may only share the name
                return test.path(in_test[path][0]) == train.path(in_train[path][0])
            return path in in_test and (train is not None or os.path.isabs(path))

        for_train = [row for row in rows if row.path in in_train or row.path not in in_test]
        for_test = [row for row in rows if is_for_test(row.path)]
    return Corrections(for_train, corrections.file), Corrections(for_test, corrections.file)
