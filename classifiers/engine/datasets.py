"""Building the loaders of a config, with the keys it left open filled in."""

import contextlib
import os
from typing import Any

import numpy as np
from omegaconf import DictConfig

from classifiers.config import build
from classifiers.config.nodes import calls
from classifiers.data import ImageDataset, build_data_loader
from classifiers.data.labels import Relabelled, classes_of, fingerprint_of
from classifiers.data.loader import Loader
from classifiers.data.sources.catalog import Catalog
from classifiers.data.sources.dataset import open_catalog, resolve_root, select_split
from classifiers.device import Device
from classifiers.errors import UserError, require, some_of


def _our_dataset(cfg: DictConfig, which: str) -> DictConfig | None:
    loader = cfg.dataloader.get(which)
    dataset = loader.get("dataset") if isinstance(loader, DictConfig) else None
    return dataset if calls(dataset, ImageDataset) else None


def _catalog(dataset: DictConfig) -> Catalog:
    return open_catalog(dataset.root, dataset.get("download", False))


def _same_place(one: str, other: str) -> bool:
    return os.path.realpath(resolve_root(one)) == os.path.realpath(resolve_root(other))


def has_evaluation(cfg: DictConfig) -> bool:
    return all(cfg.dataloader.get(key) is not None for key in ("test", "evaluator"))


def build_train_loader(cfg: DictConfig, device: Device) -> Any:
    require(cfg.dataloader.get("train") is not None, "The config has no dataloader.train.")
    train, test = _our_dataset(cfg, "train"), _our_dataset(cfg, "test")
    if train and train.get("holdout") is None:
        own = _catalog(train).fingerprint
        if not (test and has_evaluation(cfg) and _catalog(test).fingerprint == own):
            train.holdout = 0.0  # nothing would be done with it
    return _placed(build(cfg.dataloader.train), device)


def identify(loader: Any) -> dict[str, Any]:
    """What a checkpoint records of a loader's data, to notice a change and to know it again."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, ImageDataset):
        place = dict(root=dataset.root, split=dataset.split, holdout=dataset.holdout)
        prints = dict(catalog=dataset.catalog.fingerprint, fingerprint=dataset.fingerprint())
        return {**place, **prints, "size": len(dataset)}
    if not hasattr(dataset, "__len__"):
        return {}
    return {"size": len(dataset), "fingerprint": fingerprint_of(dataset)}  # type: ignore[arg-type]


def build_test_loader(
    cfg: DictConfig, device: Device, classes: list[str] | None, recorded: dict[str, Any]
) -> Any:
    """Numbers the labels by `classes`. `recorded` is from `identify`."""
    node = cfg.dataloader.test
    if test := _our_dataset(cfg, "test"):
        _choose_split(test, _our_dataset(cfg, "train"), recorded)
        if classes and test.get("classes") is None:
            return _placed(build(node, dataset=build(test, classes=classes)), device)
    loader = build(node)
    own = classes_of(getattr(loader, "dataset", None))
    if classes and own and own != classes[: len(own)]:
        require(
            calls(node, build_data_loader),
            f"The test loader's classes ({some_of(own)}) are not the model's ({some_of(classes)}), "
            "so its labels would be wrong. Use classifiers.build_data_loader, which maps them.",
        )
        loader = build(node, dataset=Relabelled(loader.dataset, classes))
    return _placed(loader, device)


def _choose_split(test: DictConfig, train: DictConfig | None, recorded: dict[str, Any]) -> None:
    """An unsplit root gives its hold-out if it is the training data, and else all of itself."""
    catalog = _catalog(test)
    is_recorded = _is_recorded(catalog, test.root, recorded)
    is_training_root = train is not None and _same_place(train.root, test.root)
    if test.get("holdout") is None:
        if is_recorded:
            test.holdout = recorded["holdout"]
        elif train and is_training_root:
            test.holdout = train.get("holdout")
    if test.get("split") is None:
        has_holdout = (is_recorded or is_training_root) and test.get("holdout") != 0
        test.split = "all" if catalog.is_unsplit and not has_holdout else "val"


def _is_recorded(catalog: Catalog, root: str, recorded: dict[str, Any]) -> bool:
    """The same list of images anywhere, or any list in the same place."""
    if "root" not in recorded:
        return False
    return recorded["catalog"] == catalog.fingerprint or _same_place(recorded["root"], root)


def trained_on(dataset: Any, recorded: dict[str, Any]) -> np.ndarray | None:
    """A mask of the images that are in the recorded training data. None if that is not known."""
    if not isinstance(dataset, ImageDataset) or "root" not in recorded:
        return None
    part = recorded["split"], recorded["holdout"]
    with contextlib.suppress(UserError):  # the training split may be gone
        if _is_recorded(dataset.catalog, dataset.root, recorded):
            return select_split(dataset.catalog, *part)[1][dataset.rows]
        if dataset.fingerprint() == recorded["fingerprint"]:
            return np.ones(len(dataset), bool)
        roots = [
            os.path.dirname(r) if os.path.isfile(r) else r for r in (dataset.root, recorded["root"])
        ]
        if os.path.commonpath(roots) in roots:  # one lies inside the other
            training = ImageDataset(recorded["root"], part[0], holdout=part[1])
            position = {dataset.path(index): index for index in range(len(dataset))}
            mask = np.zeros(len(dataset), bool)
            paths = map(training.path, range(len(training)))
            mask[[position[path] for path in paths if path in position]] = True
            return mask
    return None


def classes_in_test_data(cfg: DictConfig) -> list[str] | None:
    """The classes at the test root, for weights or a training loader that name none."""
    if not (test := _our_dataset(cfg, "test")):
        return None
    return _catalog(test).classes


def _placed(loader: Any, device: Device) -> Any:
    if isinstance(loader, Loader):
        loader.device = device
    return loader


def describe(loader: Any) -> str:
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, ImageDataset):
        return str(dataset)
    if hasattr(dataset, "__len__"):
        return f"{len(dataset):,} samples from {type(dataset).__name__}"  # type: ignore[arg-type]
    return f"batches from {type(loader).__name__}"
