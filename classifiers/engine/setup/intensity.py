"""Chooses which pixel values are black and white in a run's images of more than 8 bits."""

import logging
from typing import Any

from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import Checkpoint
from classifiers.config import target_of
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.intensity import choose_range, require_known_range, sample_extents
from classifiers.data.preprocessing import node_below
from classifiers.data.splits import Split
from classifiers.device.distributed import on_main
from classifiers.runtime.images.deep import IntensityRange, as_range

logger = logging.getLogger(__name__)
_KEY = "intensity_range"


def settle_intensity_range(
    user_config: DictConfig,
    cfg: DictConfig,
    train: Split,
    test: Split | None,
    resumed: Checkpoint | None,
) -> None:
    """Sets the range in `cfg` and in the open splits. All ranks must call it.

    Unless the user's config states a range, it comes from the `resumed` checkpoint or from the
    data.
    """
    if _is_stated(user_config) or not isinstance(train.dataset, ImageSource):
        return
    inherited = train.dataset.range_in_use
    if resumed and resumed.card:
        value_range = as_range(resumed.card.preprocessing.intensity_range)
    else:
        value_range = on_main(lambda: _from_data(train, test, inherited))
    if value_range == inherited:
        return
    cfg.dataloader[_KEY] = value_range
    for name, split in (("train", train), ("test", test)):
        if split and isinstance(split.dataset, ImageSource):
            _apply(value_range, split, node_below(cfg.dataloader, name, "dataset"))


def check_intensity_range(user_config: DictConfig, test: Split) -> None:
    """Raises if the images need a range and the weights' does not fit. All ranks must call it."""
    if not _is_stated(user_config):
        on_main(lambda: require_known_range(test.dataset, f"dataloader.{_KEY}"))


def _is_stated(user_config: DictConfig) -> bool:
    datasets = [node_below(user_config.dataloader, name, "dataset") for name in ("train", "test")]
    nodes = [
        user_config.dataloader,
        *datasets,
        *(node_below(node, "transform") for node in datasets),
    ]
    return any(node_below(node, _KEY) is not None for node in nodes)


def _from_data(train: Split, test: Split | None, inherited: IntensityRange) -> IntensityRange:
    """Validation images decide only where the training images all have 8 bits."""
    extents = sample_extents(train.dataset) or sample_extents(test and test.dataset)
    value_range = choose_range(list(extents.values()), inherited)
    if extents and isinstance(value_range, tuple):
        origin = (
            "as for the initial weights" if value_range == inherited else "as the data suggests"
        )
        logger.info(
            f"Intensity:  images of more than 8 bits are read from {value_range[0]:g} (black) to "
            f"{value_range[1]:g} (white), {origin}. dataloader.{_KEY} sets another range."
        )
    elif value_range is None and any(extent.is_dicom for extent in extents.values()):
        logger.info(
            "Intensity:  each DICOM file is read through its own window, or from its lowest to "
            f"its highest value if it has none. dataloader.{_KEY} sets one range for all."
        )
    return value_range


def _apply(value_range: IntensityRange, split: Split, config: Any) -> None:
    """Sets the range on the open dataset, on its transform if that has one, and in the config."""
    dataset = split.dataset
    dataset.intensity_range = value_range
    if OmegaConf.is_dict(config) and target_of(config) is ImageDataset:
        config[_KEY] = value_range
    if getattr(dataset.transform, _KEY, None):
        dataset.transform.intensity_range = value_range
        if node_below(config, "transform", _KEY):
            config.transform[_KEY] = value_range
