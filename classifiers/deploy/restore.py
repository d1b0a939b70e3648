"""From a checkpoint back to a model, its class names and its preprocessing."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from classifiers.checkpoint import KnownImages, ModelCard, RunRecord, open_checkpoint
from classifiers.checkpoint.card import GEOMETRY, PIXELS
from classifiers.config import build, load_config
from classifiers.config.nodes import calls
from classifiers.config.overrides import Overrides, keys_of
from classifiers.data import preprocessing
from classifiers.data.images.deep import IntensityRange, as_range
from classifiers.errors import UserError, require
from classifiers.modeling import ClassificationNet, build_model
from classifiers.modeling.config import apply_card, fit_network, named_config
from classifiers.modeling.tasks import Thresholds, task_named


@dataclass
class Restored:
    model: nn.Module
    classes: list[str]
    transform: Any  # an `EvalTransform`, unless the run had a transform of its own
    weights: str  # `live` or `ema`
    has_ema: bool
    card: ModelCard
    run: RunRecord | None = None
    intensity_range: IntensityRange = None
    known: KnownImages | None = None

    def logits(self, batch: Any) -> torch.Tensor:
        return self.calibrated(self.model(batch))

    def calibrated(self, outputs: torch.Tensor) -> torch.Tensor:
        """A network may have more outputs than there are classes. Those stand for nothing."""
        logits, fitted = outputs[:, : len(self.classes) or None], self.card.calibration
        return logits / fitted.temperature if fitted else logits

    @property
    def thresholds(self) -> Thresholds:
        return self.card.calibration.thresholds if self.card.calibration else None

    def decisions(self, probabilities: torch.Tensor) -> torch.Tensor:
        """A mask of the classes that are predicted."""
        return task_named(self.card.task).decisions(probabilities, self.thresholds)

    def name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else str(label)

    def __str__(self) -> str:
        if self.weights == "ema":
            return "the EMA weights"
        return "the live weights" + (" (--ema takes its EMA weights)" if self.has_ema else "")


def restore(
    checkpoint: str | os.PathLike[str],
    config_file: str | os.PathLike[str] | DictConfig | None = None,
    overrides: Overrides = (),
    ema: bool = False,
) -> Restored:
    """The checkpoint's own copy of its config is never run: only a network's name is looked up."""
    saved = open_checkpoint(checkpoint)
    if not (card := saved.card):
        raise UserError(
            f"{checkpoint} holds only weights, with no class names or preprocessing. "
            "Give a checkpoint that `classifiers train` wrote."
        )
    ema = ema and not card.is_ema
    why = "train.ema.enabled was off" if saved.progress else "it was made from the live ones"
    require(saved.ema or not ema, f"{checkpoint} has no EMA weights: {why}.")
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
    cfg: Any = load_config(config_file, overrides) if config_file and is_custom else None
    stated = card.preprocessing.intensity_range
    if card.custom_transform:
        transform = _custom_transform(cfg.dataloader, card, overrides)
        require(transform, f"{config_file} has no dataloader.test.dataset.transform.")
        if "dataloader.intensity_range" in keys_of(overrides):
            stated = cfg.dataloader.intensity_range
    else:
        transform = preprocessing.eval_transform(card.preprocessing)
    config = None if card.network else _for_prediction(cfg.model, card)
    model = build_model(card, saved, config, ema=ema, resample=False).eval()
    card = dataclasses.replace(card, is_ema=ema or card.is_ema)
    classes, which = list(card.class_names or ()), "ema" if card.is_ema else "live"
    known = saved.ema_known if ema else saved.known
    return Restored(
        model, classes, transform, which, bool(saved.ema), card, saved.run, as_range(stated), known
    )


def _custom_transform(dataloader: DictConfig, card: ModelCard, overrides: Overrides) -> Any:
    """With the values that the run had, even those from its weights or its command line."""
    for key in (*GEOMETRY, *PIXELS):
        is_overridden = f"dataloader.{key}" in keys_of(overrides)
        if key in dataloader and getattr(card.preprocessing, key) is not None and not is_overridden:
            dataloader[key] = getattr(card.preprocessing, key)
    preprocessing.fill_geometry(dataloader, card.preprocessing)
    return build(preprocessing.eval_transform_config(dataloader))


def _for_prediction(config: Any, card: ModelCard) -> Any:
    apply_card(config, card)
    fit_network(config, card.preprocessing.image_size)
    if calls(config, ClassificationNet) and "class_weights" in config:
        config.class_weights = None  # `balanced` needs the training data
    if network := named_config(config):
        network.pretrained = False
    return config
