"""What `fit` makes of a folder that holds a run: the same call goes on, and no other does."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import DatasetRecord
from classifiers.config import differences, dump_config
from classifiers.config.load import copy_config
from classifiers.config.nodes import calls
from classifiers.config.save import INPUTS_KEY, LIVE_PREFIX
from classifiers.data import ImageDataset, following
from classifiers.data.sources.parquet_cache import packs_folder
from classifiers.data.splits import follow_training
from classifiers.engine.folder import RunFolder
from classifiers.errors import some_of

FOREIGN = "from the command line"
_MAX_BYTES_READ = 2**30  # beyond that, files are known by their sizes and times


def stamp_inputs(cfg: DictConfig) -> bool:
    """Notes in `cfg` a digest of its images, labels and initial weights, for the run to store.

    Returns whether `cfg` then says all that a result depends on. A live object may have changed.
    """
    own = copy_config(cfg)
    own.train.trackers = []  # live or not, they change no result
    is_lazy = LIVE_PREFIX not in dump_config(own)
    train, test = own.dataloader.get("train"), own.dataloader.get("test")
    nodes: list[Any] = [
        loader.get("dataset") if isinstance(loader, DictConfig) else None
        for loader in (train, test)
        if loader is not None
    ]
    digest, files = hashlib.sha256(), list[str]()
    for node in nodes:
        if calls(node, ImageDataset):
            dataset = following.whole(node)
            digest.update(f"{dataset.fingerprint()} {dataset.classes}".encode(errors="replace"))
            files += map(os.fspath, [*dataset.sources(), *dataset.catalog.image_files()])
            follow_training(test, train, DatasetRecord())
    network = OmegaConf.select(own, "model.model.name", throw_on_resolution_failure=False)
    if str(network).startswith("hf/"):
        files += map(str, sorted(Path(network.removeprefix("hf/")).expanduser().glob("*")))
    files.append(os.path.expanduser(own.train.init_checkpoint or ""))
    copies = os.path.join(packs_folder(), "")  # which say nothing that their sources do not
    files = [file for file in files if not file.startswith(copies)]
    for mark in _marks(list(filter(os.path.isfile, dict.fromkeys(files)))):
        digest.update(mark)
    cfg[INPUTS_KEY] = f"sha256:{digest.hexdigest()[:32]}"
    return all(calls(node, ImageDataset) for node in nodes) and is_lazy


def _marks(files: list[str]) -> Iterator[bytes]:
    statuses = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    is_small = sum(size for size, _ in statuses) <= _MAX_BYTES_READ
    for file, status in zip(files, statuses):
        if is_small and os.access(file, os.R_OK):
            with open(file, "rb") as content:
                yield hashlib.file_digest(content, "sha256").digest()
        else:
            yield str(status).encode()


def changes(folder: RunFolder, cfg: DictConfig) -> str:
    """In words, how `cfg` differs from that of the run in `folder`. Empty for the same call."""
    text = folder.config.read_text("utf-8", "replace") if folder.config.is_file() else ""
    if f"\n{INPUTS_KEY}: " not in text:
        return FOREIGN
    keys = [key for key in differences(text, dump_config(cfg)) if key != "train.output_dir"]
    names = ["images, labels or weights" if key == INPUTS_KEY else key for key in keys]
    return f"with other {some_of(names)}" if names else ""


def numbered_runs(base: Path) -> tuple[list[RunFolder], RunFolder]:
    """Among `base`, `base-2` and so on: those that hold a run, and the first that holds none."""
    later = (RunFolder(f"{base}-{number}") for number in itertools.count(2))
    used = []
    for folder in itertools.chain([RunFolder(str(base))], later):
        if not folder.holds_run():
            break
        used.append(folder)
    return used, folder
