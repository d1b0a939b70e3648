"""A dataset's keys as `check` and `pack` take them: `label_column=1`."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import LazyCall
from omegaconf import OmegaConf

from classifiers.config.overrides import Overrides, apply_overrides, keys_of
from classifiers.data.sources import ImageDataset
from classifiers.data.sources.options import TRAINING_PREFIX
from classifiers.errors import require

_NOT_OF_THE_DATA = ("_target_", "root", "split", "transform", "classes", "cache_mb")


def parse_keys(overrides: Overrides) -> dict[str, Any]:
    """Arguments of `ImageDataset`. They may also be spelt as in training."""
    bare: Any = [
        item.removeprefix(TRAINING_PREFIX).removeprefix("dataloader.") for item in overrides
    ]
    if isinstance(overrides, Mapping):
        bare = dict(zip(bare, overrides.values()))
    for key in keys_of(bare):
        require(
            key.partition(".")[0] not in _NOT_OF_THE_DATA,
            f"{key} has no meaning here: this command takes all of the dataset that it is given.",
        )
    keys: Any = OmegaConf.to_container(
        apply_overrides(LazyCall(ImageDataset)(), bare), resolve=True
    )
    return {key: value for key, value in keys.items() if key != "_target_"}
