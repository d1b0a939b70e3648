"""Parses the dataset options that commands such as `check` and `pack` take as `key=value`."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import LazyCall
from omegaconf import OmegaConf

from classifiers.config.overrides import Overrides, apply_overrides, keys_of
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.training_images import SCORE_KEY
from classifiers.data.index.read_options import TRAINING_PREFIX
from classifiers.utils.errors import require

_NOT_OF_THE_DATA = (
    "_target_",
    "root",
    "split",
    "transform",
    "classes",
    "targets",
    "cache_mb",
    "max_images",
    "opener",
)


def parse_keys(overrides: Overrides, **extra: Any) -> dict[str, Any]:
    """Converts overrides such as `label_column=1` to arguments of `ImageDataset`.

    Args:
        overrides: the options. They may also have the prefix that they need in training.
        extra: further keys that the command accepts, with their defaults.

    Raises:
        UserError: for an unknown key, or one that has no meaning for a whole dataset.
    """
    unprefixed: Any = [
        item.removeprefix(TRAINING_PREFIX).removeprefix("dataloader.") for item in overrides
    ]
    if isinstance(overrides, Mapping):
        unprefixed = dict(zip(unprefixed, overrides.values()))
    for key in keys_of(unprefixed):
        require(
            key.partition(".")[0] not in _NOT_OF_THE_DATA,
            f"{key} has no meaning here: this command takes all of the dataset that it is given.",
        )
    keys: Any = OmegaConf.to_container(
        apply_overrides(LazyCall(ImageDataset)(**extra), unprefixed), resolve=True
    )
    return {key: value for key, value in keys.items() if key != "_target_"}


def parse_scoring_keys(overrides: Overrides) -> dict[str, Any]:
    """Like `parse_keys`, but also accepts `score_training_images`, for commands that score."""
    keys = parse_keys(overrides, **{SCORE_KEY: False})
    return {key: value for key, value in keys.items() if key != SCORE_KEY or value}
