"""Builds the optimizer and the schedule from a config, and restores the optimizer's state."""

from typing import Annotated, Any

import torch
from omegaconf import OmegaConf
from torch import nn

from classifiers.checkpoint.ood_features import DENSE
from classifiers.config import build, target_of
from classifiers.config.nodes import parameters_of
from classifiers.device import Precision
from classifiers.utils.errors import UserError, require
from classifiers.utils.validation import Finite, Rule, validated

_Steps = Annotated[Finite, Rule("0 or more", lambda steps: steps >= 0)]


def build_optimizer(
    config: Any, model: nn.Module, fuse_for: Precision | None = None
) -> torch.optim.Optimizer:
    """Builds the optimizer for `model` from the config's `optimizer` node.

    With `fuse_for`, it uses a fused update if that is faster on that precision's device.
    """
    # torch.optim.AdamW would keep `betas` as a ListConfig.
    values: Any = OmegaConf.to_container(config, resolve=True)
    arguments: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, list)}
    if fuse_for:
        arguments |= fuse_for.optimizer_options(target_of(config), config)
    params = config.get("params")
    arguments["params"] = build(params, model=model) if params else model.parameters()
    try:
        optimizer = build(config, **arguments)
    except (ValueError, IndexError) as error:  # torch's optimizers raise these for bad values
        raise UserError(f"optimizer has a value that it cannot take: {error}") from error
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults.get("fused"):
        optimizer.register_step_pre_hook(_start_momentum)
    return optimizer


def _start_momentum(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Creates a zero momentum buffer when a parameter first gets a gradient.

    This does not change the update. Fused SGD creates all of a group's buffers at once,
    uninitialised, and fills them in its first step. It therefore fails if a parameter joins later,
    and keeps garbage if the gradient scaler skips that step.
    """
    for group in optimizer.param_groups:
        if group["momentum"] and not group["dampening"]:
            for parameter in (p for p in group["params"] if p.grad is not None):
                if optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def build_schedule(config: Any) -> Any:
    try:
        return build(config)
    except (ValueError, RuntimeError) as error:  # fvcore raises these for bad values
        raise UserError(f"lr_multiplier has a value that it cannot take: {error}") from error


def _check_state(optimizer: torch.optim.Optimizer, state: dict[Any, Any]) -> None:
    """Validates a checkpoint's optimizer state, because fused kernels do not check its shapes."""
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return
    parameters = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    for number, (parameter, group) in enumerate(parameters):
        name = f"The checkpoint is damaged: trainer.optimizer.state.{number}"
        values = validated(dict[str, object], state.get(number, {}), name)
        if not values:  # it has had no gradient yet
            continue
        if isinstance(optimizer, torch.optim.SGD):
            moments = [] if values.get("momentum_buffer") is None else ["momentum_buffer"]
        else:
            moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
            step: Any = values.get("step")
            is_scalar = torch.is_tensor(step) and step.numel() == 1 and not step.is_meta
            validated(_Steps, step.item() if is_scalar else step, f"{name}.step")
        for key in moments:
            tensor = validated(Annotated[torch.Tensor, DENSE], values.get(key), f"{name}.{key}")
            require(tensor.shape == parameter.shape, f"{name}.{key} has the wrong shape.")


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    """Loads the checkpoint's optimizer state, but keeps the config's settings, such as `lr`."""
    current_groups, saved_groups = optimizer.state_dict()["param_groups"], saved["param_groups"]
    require(
        [group["params"] for group in current_groups]
        == [group["params"] for group in saved_groups],
        "The optimizer's parameter groups differ from the checkpoint's, so the run cannot resume. "
        "Undo the change, or start a new run with train.init_checkpoint.",
    )
    for key in ("amsgrad", "centered"):  # these settings decide which tensors the state holds
        require(
            current_groups[0].get(key) == saved_groups[0].get(key),
            f"optimizer.{key} cannot change within a run.",
        )
    arguments = parameters_of(type(optimizer))
    settings = {"lr", *arguments, *(optimizer.defaults if "**" in arguments else ())}
    groups = [
        current_group | {key: value for key, value in saved_group.items() if key not in settings}
        for current_group, saved_group in zip(current_groups, saved_groups)
    ]
    _check_state(optimizer, saved["state"])
    optimizer.load_state_dict(saved | {"param_groups": groups})
    # Checkpoints hold contiguous tensors, but fused kernels need each state tensor in the same
    # memory format as its parameter.
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.dim() and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
