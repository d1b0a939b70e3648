"""Restores a model, its class names and its preprocessing from a checkpoint."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig
from torch import nn

from classifiers.checkpoint import DatasetRecord, ModelCard, OODFeatures, RunRecord, open_checkpoint
from classifiers.checkpoint.card import GEOMETRY, PIXELS
from classifiers.config import build, load_config
from classifiers.config.nodes import calls, literal
from classifiers.config.overrides import Overrides, keys_of
from classifiers.data import preprocessing
from classifiers.modeling import ClassificationNet, build_model
from classifiers.modeling.config import apply_card, fit_network, named_config
from classifiers.runtime.images.deep import GivenRange, IntensityRange, as_range
from classifiers.utils.errors import UserError, require


@dataclass
class Restored:
    """A model that is ready for inference, with what its checkpoint says about it."""

    model: nn.Module
    classes: list[str]
    transform: Any  # an `EvalTransform`, unless the run had a transform of its own
    weights: str  # `live` or `ema`
    has_ema: bool
    card: ModelCard
    run: RunRecord | None = None
    intensity_range: IntensityRange = None
    ood_features: OODFeatures | None = None
    earlier_datasets: Sequence[DatasetRecord] = ()

    @property
    def training_data(self) -> list[DatasetRecord]:
        return [*([self.run.dataset] if self.run else []), *self.earlier_datasets]

    def __str__(self) -> str:
        if self.weights == "ema":
            return "the EMA weights"
        return "the live weights" + (" (--ema takes its EMA weights)" if self.has_ema else "")


def restore(
    checkpoint: str | os.PathLike[str],
    config_file: str | os.PathLike[str] | DictConfig | None = None,
    overrides: Overrides = (),
    ema: bool = False,
    intensity_range: GivenRange = None,
) -> Restored:
    """Loads a checkpoint for inference. The arguments are those of `Predictor`.

    The config stored in the checkpoint is never executed. The network is built from its name, or
    from `config_file` if it is a custom one.
    """
    saved = open_checkpoint(checkpoint)
    if not (card := saved.card):
        raise UserError(
            f"{checkpoint} holds only weights, with no class names or preprocessing. "
            "Give a checkpoint that `classifiers train` wrote."
        )
    ema = ema and not card.is_ema
    reason = "train.ema.enabled was off" if saved.progress else "it was made from the live ones"
    require(saved.ema or not ema, f"{checkpoint} has no EMA weights: {reason}.")
    is_custom = card.custom_transform or not card.network
    require(
        config_file or not is_custom,
        f"{checkpoint} is of a custom {'transform' if card.network else 'network'}, which only its "
        "config can build. Add --config-file (config_file= in Python).",
    )
    require(
        is_custom or not overrides,
        "Overrides only help --config-file to build a custom network or transform.",
    )
    require(
        card.custom_transform
        or not any(key.startswith("dataloader.") for key in keys_of(overrides)),
        "The preprocessing comes from the checkpoint, and cannot be overridden.",
    )
    if intensity_range is not None:
        user_range: Any = as_range(intensity_range)
        with_range = dataclasses.replace(card.preprocessing, intensity_range=user_range)
        card = dataclasses.replace(card, preprocessing=with_range)
    cfg: Any = load_config(config_file, overrides) if config_file and is_custom else None
    resolved_range = card.preprocessing.intensity_range
    if card.custom_transform:
        transform = _custom_transform(cfg.dataloader, card, overrides)
        require(transform, f"{config_file} has no dataloader.test.dataset.transform.")
        if "dataloader.intensity_range" in keys_of(overrides):
            resolved_range = cfg.dataloader.intensity_range
    else:
        transform = preprocessing.eval_transform(card.preprocessing)
    config = None if card.network else _for_prediction(cfg.model, card)
    model = build_model(card, saved, config, ema=ema, resample=False).eval()
    card = dataclasses.replace(card, is_ema=ema or card.is_ema)
    classes, weights_kind = list(card.class_names or ()), "ema" if card.is_ema else "live"
    ood_features = saved.ema_ood_features if ema else saved.ood_features
    return Restored(
        model,
        classes,
        transform,
        weights_kind,
        bool(saved.ema),
        card,
        saved.run,
        as_range(resolved_range),
        ood_features,
        saved.earlier_datasets,
    )


def _custom_transform(dataloader: DictConfig, card: ModelCard, overrides: Overrides) -> Any:
    """Builds the config's evaluation transform with the preprocessing values that the run used.

    Those include values that came from its pretrained weights or its command line.
    """
    for key in (*GEOMETRY, *PIXELS):
        is_overridden = f"dataloader.{key}" in keys_of(overrides)
        if key in dataloader and getattr(card.preprocessing, key) is not None and not is_overridden:
            dataloader[key] = literal(getattr(card.preprocessing, key))
    # The predictor applies the intensity range itself.
    preprocessing.require_pixel_keys_apply(dataloader, ["test"], card.preprocessing, ["pad"])
    preprocessing.fill_geometry(dataloader, card.preprocessing)
    return build(preprocessing.eval_transform_config(dataloader))


def _for_prediction(config: Any, card: ModelCard) -> Any:
    """Adapts the `model` node so that building it needs no training data and no download."""
    apply_card(config, card)
    fit_network(config, card.preprocessing.image_size)
    if calls(config, ClassificationNet) and "class_weights" in config:
        config.class_weights = None  # `balanced` needs the training data
    if network := named_config(config):
        network.pretrained = False
    return config
