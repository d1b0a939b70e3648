"""Builds optimizer parameter groups, with lower learning rates for the backbone."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from detectron2.solver import get_default_optimizer_params
from torch import nn

from classifiers.modeling.providers import provider_of
from classifiers.modeling.weights import head_names, network_of
from classifiers.utils.errors import require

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
    random_parameters: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """Returns detectron2's parameter groups, with lower learning rates outside the head.

    Args:
        model: the model to train. The engine passes it in.
        base_lr: the learning rate of the head.
        backbone_lr_factor: the rate of the backbone's last part, as a fraction of `base_lr`.
        depth_decay: the rate of each quarter of the backbone, as a fraction of the next quarter's.
        weight_decay_norm, weight_decay_bias: the weight decay of normalisation layers and of
            biases. With None, they get the optimizer's.
        layer_decay: the rate of each block as a fraction of the next block's, with the layers
            grouped as in timm.
        decay_exemptions: apply no weight decay to the parameters that the network exempts, such as
            a ViT's `pos_embed`.
        freeze_below: freeze the layers whose rate would be below this fraction of the rate of the
            backbone's last part. This saves the backward pass through them.
        random_parameters: the names, within the network, of randomly initialised parameters. They
            get the head's rate. The engine fills them in if a recipe uses suggested rates.

    Returns:
        The groups, to be passed to an optimizer as `params`.

    Raises:
        UserError: if a factor is negative.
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
    random_names = set(random_parameters or ())
    backbone = {
        n: p for n, p in network.named_parameters() if p not in head and n not in random_names
    }
    layers = provider_of(network).layer_groups(network) if layer_decay != 1 else {}
    max_depth = max(layers.values(), default=0)
    factors = dict.fromkeys(set(model.parameters()) - set(backbone.values()), 1.0)
    for depth, (name, parameter) in enumerate(reversed(backbone.items())):
        decay = depth_decay ** (depth * _STAGES // len(backbone))
        decay *= layer_decay ** (max_depth - layers.get(name, max_depth))
        factors[parameter] = backbone_lr_factor * decay
        if decay < freeze_below:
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
