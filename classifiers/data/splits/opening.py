"""Builds the training, validation and test splits from the configs of their loaders.

Options that a config leaves unset are filled in here, in place, so that the resolved config
describes exactly the data that was used.
"""

from collections.abc import Sequence
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord, Target
from classifiers.config import build
from classifiers.config.nodes import calls, fill, verbatim
from classifiers.data import inherit_options
from classifiers.data.datasets import identity
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.labels import Relabelled
from classifiers.data.datasets.partition import DEFAULT_HOLDOUT
from classifiers.data.datasets.training_images import History
from classifiers.data.index.catalog import TEST
from classifiers.data.inherit_options import accepts_option, whole
from classifiers.data.layouts.shards import numbers_its_classes
from classifiers.data.loading.loader import build_data_loader
from classifiers.data.splits.split import Split
from classifiers.device.distributed import wait_for_all
from classifiers.utils.errors import require, some_of


def follow_training(
    test: Any, train: Any, record: DatasetRecord, targets: Sequence[Target] = ()
) -> None:
    """Copies dataset options to the loader config `test`. `open_training` does this by itself.

    The options come from the loader config `train`, which may be None. If `test` reads the dataset
    that `record` describes, it also gets the recorded options that say how to read it. Any
    other table is read by the columns of the model's `targets`.
    """
    if test_data := _dataset_config(test):
        _fetch(test_data)
        inherit_options.inherit_read_options(
            test_data, train_data := _dataset_config(train), record, targets
        )
        if train_data:
            inherit_options.inherit_split_options(test_data, train_data, record)


def keep_earlier_reading(loader: Any, record: DatasetRecord) -> bool:
    """Makes a loader config read the data of an earlier release's run as that run did.

    Returns whether any key was added. None is if the config has other data.
    """
    dataset = _dataset_config(loader)
    if not (dataset and inherit_options.may_be_recorded(dataset, record)):
        return False
    return bool(inherit_options.keep_earlier_reading(dataset, record))


def open_training(train: Any, test: Any, earlier_record: DatasetRecord | None = None) -> Split:
    """Completes the loader config `train` and builds it.

    Args:
        train: the config of the training loader.
        test: the config of the validation loader, or None. Images are held out from training only
            if it reads the same dataset.
        earlier_record: the dataset of a run that release 0.1 or 0.2 began, and that is being
            resumed. The data is then read and divided as that release did it.
    """
    require(train is not None, "The config has no dataloader.train.")
    train_data, test_data = _dataset_config(train), _dataset_config(test)
    _fetch(train_data, test_data)
    if train_data and earlier_record:
        inherit_options.keep_earlier_reading(train_data, earlier_record)
        inherit_options.keep_earlier_split(train_data)
    if train_data and test_data:
        # It is opened first, so that its errors are reported before validation's.
        follow_training(test, train, DatasetRecord(), whole(train_data).targets)
    if train_data and train_data.get("holdout") is None:
        needs_holdout = test_data and identity.is_same(whole(train_data), whole(test_data))
        if not needs_holdout or accepts_option(train_data, "holdout"):
            train_data.holdout = DEFAULT_HOLDOUT if needs_holdout else 0.0
    if comm.get_world_size() > 1:
        wait_for_all()  # one machine may have had Parquet files to convert, and another not
    split = Split(build(train))
    if calls(train, build_data_loader):
        train.total_batch_size, train.num_workers = split.total_batch_size, split.num_workers
    return split


def open_validation(
    test: Any,
    train: Any,
    classes: Sequence[str] | None,
    record: DatasetRecord,
    history: History | None = None,
    targets: Sequence[Target] = (),
) -> Split:
    """Completes the loader config `test` and builds it, without the model's training images.

    Args:
        test: the config of the validation loader.
        train: the config of the training loader, or None.
        classes: the model's class names, by which the labels are numbered.
        record: the dataset of the model's latest training.
        history: the datasets of all of its training. By default, only `record`.
        targets: the model's, if it predicts numbers or several outputs.
    """
    history = history or History([record])
    if test_data := _dataset_config(test):
        is_automatic = all(test_data.get(key) is None for key in ("split", "holdout", "folds"))
        _choose_split(test_data, _dataset_config(train), record)
        if targets and accepts_option(test_data, "targets"):
            fill(test_data, targets=[target.to_dict() for target in targets])
        elif classes:
            fill(test_data, classes=verbatim(classes))
        if is_automatic and _holdout_has_training_images(test_data, record, history):
            test_data.split = "all"
    split = Split(build(test))
    require(
        not (targets and split.targets)
        or split.classes == [n for t in targets for n in t.logit_names],
        f"The test loader's outputs ({some_of(split.classes or ())}) are not the model's "
        f"({some_of(classes or ())}), so its labels would be wrong. Give its dataset the `targets` "
        "of the training dataset.",
    )
    if (
        classes
        and split.classes
        and not targets
        and split.classes != list(classes[: len(split.classes)])
    ):
        require(
            calls(test, build_data_loader),
            f"The test loader's classes ({some_of(split.classes)}) are not the model's "
            f"({some_of(classes)}), so its labels would be wrong. Use "
            "classifiers.build_data_loader, which maps them.",
        )
        test.dataset = Relabelled(split.dataset, classes)
        split = Split(build(test))
    if calls(test, build_data_loader):
        test.num_workers = split.num_workers
    return split.without_training_images(history)


def open_test_split(loader: DictConfig, validation: Split) -> Split | None:
    """Opens the `test` split of a dataset whose `val` split was used for validation.

    Args:
        loader: the resolved config from which `validation` was built.

    Returns:
        The test split, or None if there is none in addition to `validation`.

    Raises:
        UserError: if the split cannot be scored, for example because it has no labels.
    """
    catalog, dataset = validation.catalog, validation.dataset
    if catalog is None or dataset.split != "val" or dataset.partition.folds:
        return None
    if "test" not in catalog.problems and not (catalog.splits == TEST).any():
        return None
    return validation.with_dataset(build(loader.dataset, split="test"))


def classes_at(loader: Any) -> list[str] | None:
    """Returns all classes in a loader config's root, for when the model's are not known."""
    return whole(dataset).classes if (dataset := _dataset_config(loader)) else None


def has_class_numbers(loader: Any) -> bool:
    """Whether the classes in a loader config's root are indices into a network's outputs."""
    dataset = _dataset_config(loader)
    return dataset is not None and numbers_its_classes(whole(dataset).catalog)


def _dataset_config(loader: Any) -> DictConfig | None:
    """Returns the dataset node of a loader config, if that builds an `ImageDataset`."""
    dataset = loader.get("dataset") if isinstance(loader, DictConfig) else None
    return dataset if calls(dataset, ImageDataset) else None


def _fetch(*datasets: DictConfig | None) -> None:
    for dataset in filter(None, datasets):
        inherit_options.opener_of(dataset).fetch_together([dataset.root])


def _choose_split(test: DictConfig, train: DictConfig | None, record: DatasetRecord) -> None:
    """Fills in the `split` and `holdout` of the dataset config `test`.

    A root without a validation split contributes its hold-out if it is also the training data.
    Otherwise all of its images are scored.
    """
    whole_root, has_holdout = whole(test), True
    if is_recorded := identity.is_recorded(whole_root, record):
        fill(test, holdout=record.holdout)
        inherit_options.inherit_recorded_split(test, record)
    elif train and identity.same_place(train.root, test.root):
        fill(test, holdout=train.get("holdout"))
    else:
        has_holdout = False
    if not is_recorded and identity.is_copy(whole_root, record):
        inherit_options.inherit_recorded_split(test, record, with_folds=False)
    if accepts_option(test, "holdout"):
        fill(test, holdout=DEFAULT_HOLDOUT)
    scores_all = whole_root.catalog.is_unsplit and not (has_holdout and test.get("holdout") != 0)
    fill(test, split="all" if scores_all and not test.get("folds") else "val")


def _holdout_has_training_images(test: DictConfig, record: DatasetRecord, history: History) -> bool:
    """Whether an unsplit root has changed so that its hold-out now contains training images.

    This happens when files are renamed. The images that the model never saw are then spread over
    the whole root.
    """
    catalog = whole(test).catalog
    if test.split != "val" or not catalog.is_unsplit or catalog.fingerprint == record.catalog:
        return False
    mask = history.trained_on(build(test, transform=None))
    return mask is not None and bool(mask.any()) and not history.is_allowed
