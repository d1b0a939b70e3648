"""Parameter groups for fine-tuning."""

from typing import Any

from detectron2.solver import get_default_optimizer_params
from torch import nn

from classifiers.errors import require
from classifiers.modeling.weights import head_names


def parameter_groups(
    model: nn.Module,
    base_lr: float,
    backbone_lr_factor: float = 1.0,
    weight_decay_norm: float | None = None,
    weight_decay_bias: float | None = None,
) -> list[dict[str, Any]]:
    """detectron2's groups, with the learning rate of all but the head scaled by a factor."""
    require(backbone_lr_factor >= 0, "backbone_lr_factor must not be negative.")
    groups = get_default_optimizer_params(
        model, weight_decay_norm=weight_decay_norm, weight_decay_bias=weight_decay_bias
    )
    if backbone_lr_factor == 1:
        return groups
    head = {id(p) for name in head_names(model) for p in model.get_submodule(name).parameters()}
    return [
        {**group, "params": parameters, "lr": base_lr * factor}
        for in_head, factor in ((True, 1.0), (False, backbone_lr_factor))
        for group in groups
        if (parameters := [p for p in group["params"] if (id(p) in head) == in_head])
    ]
