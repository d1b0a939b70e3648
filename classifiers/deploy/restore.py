"""From a checkpoint back to a model, its class names and its preprocessing."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from classifiers.checkpoint import read_checkpoint
from classifiers.config import build, load_config
from classifiers.config.nodes import calls
from classifiers.data import EvalTransform
from classifiers.errors import require
from classifiers.modeling import ClassificationNet, build_network
from classifiers.modeling.weights import load_weights


@dataclass
class Restored:
    model: nn.Module
    classes: list[str]
    transform: Any  # an `EvalTransform`, unless the run had a transform of its own
    weights: str  # `live` or `ema`
    has_ema: bool

    def name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else str(label)

    def __str__(self) -> str:
        if self.weights == "ema":
            return "the EMA weights"
        return "the live weights" + " (--ema takes its EMA weights)" * self.has_ema


def restore(
    checkpoint: str | os.PathLike[str],
    config_file: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    ema: bool = False,
) -> Restored:
    """The checkpoint's own copy of its config is never run: only a network's name is looked up."""
    saved = read_checkpoint(checkpoint)
    require(
        "format_version" in saved,
        f"{checkpoint} holds only weights, with no class names or preprocessing. "
        "Give a checkpoint that `classifiers train` wrote.",
    )
    require(saved["ema"] or not ema, f"{checkpoint} has no EMA weights: train.ema.enabled was off.")
    network, preprocessing = saved["network"], saved["preprocessing"] or {}
    require(
        config_file or (network and preprocessing),
        f"{checkpoint} is of a custom {'transform' if network else 'network'}, which only its "
        "config can build. Add --config-file (config_file= in Python).",
    )
    require(
        not overrides or (config_file and not (network and preprocessing)),
        "Overrides only help --config-file to build a custom network or transform.",
    )
    require(
        not preprocessing or not any(text.startswith("dataloader.") for text in overrides),
        "The preprocessing comes from the checkpoint, and cannot be overridden.",
    )
    classes = saved["class_names"] or []
    normalisation = {key: preprocessing[key] for key in ("mean", "std") if key in preprocessing}
    transform = None
    if preprocessing:
        keys = ("image_size", "interpolation", "crop_ratio", "squash")
        transform = EvalTransform(*(preprocessing[key] for key in keys))
    if config_file:
        cfg = load_config(config_file, overrides)
        transform = transform or build(OmegaConf.select(cfg, "dataloader.test.dataset.transform"))
        require(transform, f"{config_file} has no dataloader.test.dataset.transform.")

    if network:
        arguments = {key: network[key] for key in ("name", "num_classes", "image_size", "options")}
        model: nn.Module = ClassificationNet(build_network(**arguments), **normalisation)
    else:
        if OmegaConf.select(cfg, "model.model.num_classes", default=0) is None:
            cfg.model.model.num_classes = len(classes) or None
        ours = (
            {"class_weights": None, **normalisation} if calls(cfg.model, ClassificationNet) else {}
        )
        model = build(cfg.model, **ours)
    hint = "Give the config, and the overrides, that it was trained with."
    load_weights(model, saved["ema" if ema else "model"], str(checkpoint), hint=hint)
    return Restored(model.eval(), classes, transform, "ema" if ema else "live", bool(saved["ema"]))
