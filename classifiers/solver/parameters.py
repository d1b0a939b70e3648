"""Parameter groups for fine-tuning."""

from fnmatch import fnmatchcase
from typing import Any

from detectron2.solver import get_default_optimizer_params
from torch import nn

from classifiers.errors import require
from classifiers.modeling.providers import provider_of
from classifiers.modeling.weights import head_names, network_of

_STAGES = 4


def parameter_groups(
    model: nn.Module,
    base_lr: float,
    backbone_lr_factor: float = 1.0,
    depth_decay: float = 1.0,
    weight_decay_norm: float | None = None,
    weight_decay_bias: float | None = None,
    layer_decay: float = 1.0,
    decay_exemptions: bool = True,
    freeze_below: float = 0.0,
) -> list[dict[str, Any]]:
    """detectron2's groups, with lower learning rates for all but the head.

    Args:
        backbone_lr_factor: the rate of the backbone's last part, over `base_lr`.
        depth_decay: the rate of each earlier quarter of the backbone, over that of the next.
        layer_decay: the same for each block, from the head down, as timm groups the layers.
        decay_exemptions: no weight decay on what the network exempts, such as a ViT's `pos_embed`.
        freeze_below: freezes the layers whose rate would be below this share of that of the
            backbone's last part, which saves the backward pass through them.
    """
    require(
        min(backbone_lr_factor, depth_decay, layer_decay) >= 0, "Rate factors must not be negative."
    )
    groups = get_default_optimizer_params(
        model, weight_decay_norm=weight_decay_norm, weight_decay_bias=weight_decay_bias
    )
    if decay_exemptions:
        groups = _without_decay(groups, _exempt(model))
    if backbone_lr_factor == depth_decay == layer_decay == 1:
        return groups

    head = {p for name in head_names(model) for p in model.get_submodule(name).parameters()}
    network = network_of(model)
    backbone = {name: p for name, p in network.named_parameters() if p not in head}
    layers = provider_of(network).layer_groups(network) if layer_decay != 1 else {}
    top = max(layers.values(), default=0)
    factors = dict.fromkeys(set(model.parameters()) - set(backbone.values()), 1.0)
    for depth, (name, parameter) in enumerate(reversed(backbone.items())):
        share = depth_decay ** (depth * _STAGES // len(backbone))
        share *= layer_decay ** (top - layers.get(name, top))
        factors[parameter] = backbone_lr_factor * share
        if share < freeze_below:
            parameter.requires_grad_(False)
    return [
        {**group, "params": parameters, "lr": base_lr * factor}
        for factor in dict.fromkeys(factors.values())
        for group in groups
        if (parameters := [p for p in group["params"] if factors[p] == factor and p.requires_grad])
    ]


def _exempt(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in model.modules()
        for pattern in provider_of(module).no_decay(module)
        for name, parameter in module.named_parameters()
        if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
    }


def _without_decay(groups: list[dict[str, Any]], exempt: set[nn.Parameter]) -> list[dict[str, Any]]:
    parts = [
        {**group, "params": [p for p in group["params"] if p not in exempt]} for group in groups
    ]
    parts += [
        {**group, "params": [p for p in group["params"] if p in exempt], "weight_decay": 0.0}
        for group in groups
    ]
    return [part for part in parts if part["params"]]
