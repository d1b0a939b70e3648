"""Computes a digest of all that a run reads, so that `fit` can recognise a repeated call."""

import hashlib
import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import DatasetRecord
from classifiers.config import dump_config
from classifiers.config.load import copy_config
from classifiers.config.nodes import calls, target_of, walk
from classifiers.config.python_files import local_source_file
from classifiers.config.save import INPUTS_KEY, LIVE_PREFIX
from classifiers.data import ImageDataset, build_data_loader, inherit_options
from classifiers.data.datasets.opening import DatasetOpener, sharing_opener
from classifiers.data.datasets.unlabelled import ImageFiles
from classifiers.data.splits import follow_training
from classifiers.modeling import ClassificationNet


def add_inputs_digest(cfg: DictConfig, opener: DatasetOpener | None = None) -> bool:
    """Stores in `cfg` a digest of its images, labels, initial weights and local modules.

    Returns:
        Whether `cfg` now describes everything that the result depends on. It does not if it holds
        a live object or a custom dataset, either of which may have changed unnoticed.
    """
    copied = copy_config(cfg)
    copied.train.trackers = []  # they change no result, even if they are live objects
    is_lazy = LIVE_PREFIX not in dump_config(copied)
    train, test = copied.dataloader.get("train"), copied.dataloader.get("test")
    dataset_configs: list[Any] = [
        loader.get("dataset") if isinstance(loader, DictConfig) else None
        for loader in (train, test)
        if loader is not None
    ]
    digest = hashlib.sha256()
    with sharing_opener(copied.dataloader, opener):
        for dataset_config in dataset_configs:
            if calls(dataset_config, ImageDataset):
                dataset = inherit_options.whole(dataset_config)
                digest.update(dataset.fingerprint().encode())  # covers names, classes and labels
                for array in (
                    dataset.content_digests,
                    dataset.catalog.splits,
                    dataset.catalog.groups,
                ):
                    digest.update(array.tobytes())
                follow_training(test, train, DatasetRecord())
    if calls(train, build_data_loader) and train.get("unlabelled"):
        digest.update(ImageFiles(train.unlabelled).content_digests.tobytes())
    for file in _weights_and_code(copied):
        if os.path.isfile(file) and os.access(file, os.R_OK):
            with open(file, "rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    cfg[INPUTS_KEY] = f"sha256:{digest.hexdigest()[:32]}"
    return is_lazy and all(calls(node, ImageDataset) for node in dataset_configs)


def _weights_and_code(cfg: DictConfig) -> list[Path]:
    files = [Path(cfg.train.init_checkpoint or "").expanduser()]
    if calls(cfg.model, ClassificationNet):
        files.append(Path(cfg.model.get("teacher") or "").expanduser())
    network = str(OmegaConf.select(cfg, "model.model.name", throw_on_resolution_failure=False))
    if network.startswith("hf/"):
        files += sorted(Path(network.removeprefix("hf/")).expanduser().glob("*"))
    sources = (local_source_file(target_of(node)) for _, node in walk(cfg))
    return files + sorted(set(filter(None, sources)))
