"""Removes private data from the card and run record of calibrated checkpoints and exports.

Such a file holds no path of this machine, no image's name and no pixels. Where evaluation needs to
recognise a folder or an image, a digest takes the place of its name.
"""

import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from classifiers.checkpoint.card import ModelCard, to_mapping
from classifiers.checkpoint.contents import DatasetRecord, RunRecord
from classifiers.checkpoint.format import EARLIER_DATASETS

_DIGEST_PREFIX = "sha256:"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATH_OR_URL = re.compile(r"/|~\w*/|\w+://")


def is_digest(name: str) -> bool:
    return name.startswith(_DIGEST_PREFIX)


def name_digest(name: str) -> str:
    """Returns the digest that replaces a name in a shared file. A digest is left unchanged."""
    if is_digest(name):
        return name
    return _DIGEST_PREFIX + hashlib.sha256(os.fsencode(name)).hexdigest()


def root_digest(root: str) -> str:
    """Like `name_digest`, but every symbolic link to one folder gives the same digest."""
    return name_digest(root if "://" in root or is_digest(root) else os.path.realpath(root))


def shareable_card(card: ModelCard) -> ModelCard:
    """Returns the card without local paths.

    A Hugging Face network from a local folder is named after its model type instead, since its
    `architecture` is enough to build it.
    """
    if not (network := card.network):
        return card
    name, source = network.name, network.name.removeprefix("hf/")
    if network.architecture and (os.path.isdir(source) or not _HUB_NAME.fullmatch(source)):
        name = f"hf/local-{network.architecture['model_type']}"
    network = dataclasses.replace(
        network,
        name=name,
        options=_without_folders(network.options),
        architecture=_without_folders(network.architecture),
    )
    return dataclasses.replace(card, network=network)


def _without_folders(value: Any) -> Any:
    """Shortens each path or URL in a network's settings to its last part.

    That is safe, since a network that is built from a card opens none of them.
    """
    if isinstance(value, Mapping):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_without_folders, value))
    if isinstance(value, str) and _PATH_OR_URL.match(value):
        return value.partition("?")[0].rpartition("/")[2]
    return value


def shareable_dataset(data: DatasetRecord) -> DatasetRecord:
    """Returns the record without private data. A field that is not listed here is dropped."""
    corrections = {name_digest(name): label for name, label in (data.corrections or {}).items()}
    return DatasetRecord(
        size=data.size,
        fingerprint=data.fingerprint,
        root=data.root and root_digest(data.root),
        split=data.split,
        holdout=data.holdout,
        catalog=data.catalog,
        samples=[sample._replace(colours=[]) for sample in data.samples],
        keys=data.keys,
        corrections=corrections or None,
        names=data.names,
        digests=data.digests,
    )


def shareable_datasets(datasets: Sequence[DatasetRecord]) -> list[dict[str, Any]]:
    return [to_mapping(shareable_dataset(data)) for data in datasets]


def shareable_run(run: RunRecord) -> dict[str, Any]:
    """Returns the run's keys for a calibrated checkpoint, enough to score it on its hold-out."""
    record = RunRecord(
        seed=run.seed,
        config="",
        total_batch_size=run.total_batch_size,
        dataset=shareable_dataset(run.dataset),
        inherited=run.inherited,
        blank_start=run.blank_start,
        channels_last=run.channels_last,
        defaults=run.defaults,
    )
    return record.to_dict()


def shareable_history(run: RunRecord | None, earlier: Sequence[DatasetRecord]) -> dict[str, Any]:
    """The keys of a calibrated checkpoint that say what its weights were trained on."""
    return (shareable_run(run) if run else {}) | {EARLIER_DATASETS: shareable_datasets(earlier)}
