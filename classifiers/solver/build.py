"""Building the optimizer and the schedule of a config, and restoring the state."""

from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from classifiers.config import build, target_of
from classifiers.config.nodes import parameters_of
from classifiers.device import Precision
from classifiers.errors import UserError, require


def build_optimizer(
    config: Any, model: nn.Module, fuse_for: Precision | None = None
) -> torch.optim.Optimizer:
    """`fuse_for`: fuse the update if that is faster on its device."""
    # torch.optim.AdamW would keep `betas` as a ListConfig.
    values: Any = OmegaConf.to_container(config, resolve=True)
    arguments: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, list)}
    if fuse_for:
        arguments |= fuse_for.optimizer_options(target_of(config), config)
    params = config.get("params")
    arguments["params"] = build(params, model=model) if params else model.parameters()
    try:
        optimizer = build(config, **arguments)
    except (ValueError, IndexError) as error:  # how torch's optimizers refuse a value
        raise UserError(f"optimizer has a value that it cannot take: {error}") from error
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults.get("fused"):
        optimizer.register_step_pre_hook(_start_momentum)
    return optimizer


def _start_momentum(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Gives zero momentum to each parameter with its first gradient, for the same update.

    Fused SGD makes a group's buffers all at once, empty, for its first step to fill. So it raises
    if a parameter joins later, and keeps garbage if the gradient scaler skips that step.
    """
    for group in optimizer.param_groups:
        if group["momentum"] and not group["dampening"]:
            for parameter in (p for p in group["params"] if p.grad is not None):
                if optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def build_schedule(config: Any) -> Any:
    try:
        return build(config)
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
