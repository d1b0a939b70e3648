"""Parameter groups for fine-tuning."""

from typing import Any

from detectron2.solver import get_default_optimizer_params
from torch import nn

from classifiers.errors import require
from classifiers.modeling.weights import head_names

_STAGES = 4


def parameter_groups(
    model: nn.Module,
    base_lr: float,
    backbone_lr_factor: float = 1.0,
    depth_decay: float = 1.0,
    weight_decay_norm: float | None = None,
    weight_decay_bias: float | None = None,
) -> list[dict[str, Any]]:
    """detectron2's groups, with lower learning rates for all but the head.

    Args:
        backbone_lr_factor: the rate of the backbone's last quarter, over `base_lr`.
        depth_decay: the rate of each earlier quarter, over that of the next.
    """
    require(min(backbone_lr_factor, depth_decay) >= 0, "Rate factors must not be negative.")
    groups = get_default_optimizer_params(
        model, weight_decay_norm=weight_decay_norm, weight_decay_bias=weight_decay_bias
    )
    if backbone_lr_factor == depth_decay == 1:
        return groups
    head = {id(p) for name in head_names(model) for p in model.get_submodule(name).parameters()}
    backbone = [id(p) for p in model.parameters() if id(p) not in head]
    factors = dict.fromkeys(head, 1.0)
    for depth, key in enumerate(reversed(backbone)):
        factors[key] = backbone_lr_factor * depth_decay ** (depth * _STAGES // len(backbone))
    return [
        {**group, "params": parameters, "lr": base_lr * factor}
        for factor in dict.fromkeys(factors.values())
        for group in groups
        if (parameters := [p for p in group["params"] if factors[id(p)] == factor])
    ]
