"""Building the optimizer of a config, and restoring its state."""

import logging
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from classifiers.config import build, target_of
from classifiers.config.nodes import parameters_of
from classifiers.engine.job import Job
from classifiers.errors import UserError, require

logger = logging.getLogger(__name__)


def build_optimizer(job: Job, model: nn.Module, batch: int | None) -> torch.optim.Optimizer:
    node = job.cfg.get("optimizer")
    require(target_of(node), "The config's `optimizer` must be a lazy call, such as L(SGD)(...).")
    if reference := job.options.lr_reference_batch:
        require(batch, "train.lr_reference_batch needs a loader from build_data_loader.")
        base, node.lr = node.lr, node.lr * batch / reference
        logger.info(f"Learning rate {base:g} for a batch of {reference} is {node.lr:g} for {batch}")
    # torch.optim.AdamW would keep `betas` as a ListConfig.
    plain: Any = OmegaConf.to_container(node, resolve=True)
    arguments: dict[str, Any] = {
        key: value for key, value in plain.items() if isinstance(value, list)
    }
    if not job.use_ipex:  # which fuses the update in its own way
        arguments |= job.precision.optimizer_options(target_of(node), node)
    params = node.get("params")
    arguments["params"] = build(params, model=model) if params else model.parameters()
    try:
        return build(node, **arguments)
    except (ValueError, IndexError) as error:  # how torch's optimizers refuse a value
        raise UserError(f"optimizer has a value that it cannot take: {error}") from error


def build_schedule(cfg: DictConfig) -> Any:
    try:
        return build(cfg.get("lr_multiplier"))
    except (ValueError, RuntimeError) as error:  # and fvcore's schedulers
        raise UserError(f"lr_multiplier has a value that it cannot take: {error}") from error


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Takes the state from the checkpoint and the settings from the config, so a change applies."""
    fresh, old = optimizer.state_dict()["param_groups"], saved["param_groups"]
    require(
        [group["params"] for group in fresh] == [group["params"] for group in old],
        "The optimizer's parameter groups differ from the checkpoint's, so the run cannot resume. "
        "Undo the change, or start a new run with train.init_checkpoint.",
    )
    for key in ("amsgrad", "centered"):  # these decide which state there is
        require(
            fresh[0].get(key) == old[0].get(key), f"optimizer.{key} cannot change within a run."
        )
    arguments = parameters_of(type(optimizer))
    settings = {"lr", *arguments, *(optimizer.defaults if "**" in arguments else ())}
    groups = [
        new | {key: value for key, value in kept.items() if key not in settings}
        for new, kept in zip(fresh, old)
    ]
    optimizer.load_state_dict(saved | {"param_groups": groups})
    # Files hold plain layouts, and fused kernels need the state laid out as its parameter is.
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.dim() and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
