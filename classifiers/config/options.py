"""The keys under `train`, with their types and defaults. docs/configs.md describes them."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig

from classifiers.utils.errors import require, suggestion


@dataclass
class AmpOptions:
    enabled: bool | None = None
    dtype: str = "auto"


@dataclass
class CheckpointerOptions:
    period: int | None = None
    max_to_keep: int | None = 3


@dataclass
class DdpOptions:
    broadcast_buffers: bool = False
    find_unused_parameters: bool = False
    fp16_compression: bool = False


@dataclass
class EmaOptions:
    enabled: bool = False
    decay: float = 0.9998
    period: int = 1


@dataclass
class TrainOptions:
    """The keys under `train`. docs/configs.md describes each of them."""

    # Where a run starts and where it writes.
    output_dir: str = "./output"
    init_checkpoint: str | None = ""
    fit_head: bool | None = False
    head_crops: bool | None = None
    seed: int | None = None
    allow_changed_data: bool = False

    # Length and optimization.
    epochs: float | None = None
    max_iter: int | None = None
    accumulate: int = 1
    clip_grad_norm: float | None = None
    lr_reference_batch: int | None = None
    sync_bn: bool = False
    ema: EmaOptions = field(default_factory=EmaOptions)
    blend_with_start: float | None = None
    skipped_steps: list | None = None

    # Evaluation.
    eval_period: int | None = None
    score_start: bool | None = False
    score_training_images: bool = False
    best_metric: str = "accuracy"
    lower_is_better: bool | None = None
    patience: int | None = None

    # Logging, checkpoints and hooks.
    log_period: int = 20
    trackers: list | str | None = field(default_factory=list)
    checkpointer: CheckpointerOptions = field(default_factory=CheckpointerOptions)
    store_known_images: bool = True
    hooks: list = field(default_factory=list)

    # Device, speed and memory.
    device: str = "auto"
    amp: AmpOptions = field(default_factory=AmpOptions)
    channels_last: bool | None = None
    tf32: bool = True
    cudnn_benchmark: bool = True
    compile: bool = False
    fold_batch_norm: bool | None = None
    gradient_checkpointing: bool = False
    ipex: bool | None = False
    ddp: DdpOptions = field(default_factory=DdpOptions)


def default_train() -> DictConfig:
    """Returns a new `train` node with every key at its default."""
    return DictConfig(dataclasses.asdict(TrainOptions()), flags={"allow_objects": True})


def refuse_misspelt_keys(
    node: DictConfig, defaults: DictConfig, config_text: str, prefix: str = "train"
) -> None:
    """Raises for an unknown key that resembles a real one and that no interpolation refers to.

    Other unknown keys are allowed, since a config may define keys for its own use.
    """
    for key in map(str, node):
        if key not in defaults:
            hint = suggestion(key, map(str, defaults), cutoff=0.8)
            require(
                not hint or re.search(rf"[.{{]{re.escape(key)}[.,}}]", config_text),
                f"{prefix}.{key} in the config would have no effect.{hint} Rename or remove it.",
            )
        elif isinstance(defaults[key], DictConfig) and isinstance(node[key], DictConfig):
            refuse_misspelt_keys(node[key], defaults[key], config_text, f"{prefix}.{key}")


def add_defaults(node: DictConfig, defaults: DictConfig) -> None:
    """Adds the missing keys, so that a config written for detectron2's own script also runs."""
    for key in map(str, defaults):
        if key not in node:
            node[key] = defaults[key]
        elif isinstance(defaults[key], DictConfig) and isinstance(node[key], DictConfig):
            add_defaults(node[key], defaults[key])


def read_options(train: DictConfig) -> TrainOptions:
    """Converts `cfg.train` to `TrainOptions`. Raises `UserError` for a value out of range."""
    options: TrainOptions = _read(TrainOptions, train)
    positive = {
        "epochs": None if options.epochs == 0 and options.fit_head else options.epochs,
        "max_iter": options.max_iter,
        "log_period": options.log_period,
        "checkpointer.max_to_keep": options.checkpointer.max_to_keep,
        "patience": options.patience,
        "accumulate": options.accumulate,
        "clip_grad_norm": options.clip_grad_norm,
        "lr_reference_batch": options.lr_reference_batch,
        "ema.period": options.ema.period,
    }
    for key, value in positive.items():
        require(value is None or value > 0, f"train.{key} must be positive, not {value}.")
    periods = {
        "eval_period": options.eval_period,
        "checkpointer.period": options.checkpointer.period,
    }
    for key, value in periods.items():
        require((value or 0) >= 0, f"train.{key} must be positive, 0 (only at the end) or null.")
    require(0 <= options.ema.decay < 1, "train.ema.decay must be from 0 to below 1.")
    require(
        all(type(step) is int for step in options.skipped_steps or ()),
        "train.skipped_steps must be a list of whole numbers.",
    )
    require(
        options.blend_with_start is None
        or (0 <= options.blend_with_start <= 1 and options.ipex is False),
        "train.blend_with_start must be from 0 to 1, and needs train.ipex=false.",
    )
    require(options.output_dir, "train.output_dir is empty. Name a folder.")
    require((options.seed or 0) < 2**63, "train.seed must be below 2**63.")
    if options.seed is not None and options.seed < 0:  # detectron2's way to leave it unset
        options.seed = None
    return options


def _read(schema: Any, node: Mapping) -> Any:
    values = {item.name: (item.type, node[item.name]) for item in dataclasses.fields(schema)}
    return schema(
        **{
            name: _read(kind, value) if dataclasses.is_dataclass(kind) else value
            for name, (kind, value) in values.items()
        }
    )
