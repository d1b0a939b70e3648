"""Suggests settings, such as learning rates, that suit the network and its initial weights.

A recipe uses a suggestion by writing `${oc.select:suggested.NAME,FALLBACK}`. A value that the
user sets replaces it.
"""

import logging
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from classifiers.checkpoint import Checkpoint, ModelCard, RunRecord
from classifiers.config import build, dump_config, target_of
from classifiers.config.nodes import calls, fill, literal, walk
from classifiers.config.save import SUGGESTED
from classifiers.device.distributed import on_main
from classifiers.modeling import ClassificationNet
from classifiers.modeling.config import adopt_network, named_config
from classifiers.modeling.inherited_head import knows_every_output
from classifiers.modeling.providers import provider_of
from classifiers.modeling.providers.generic import (
    LAYER_NORMS,
    RANDOM_CONVOLUTIONAL,
    RANDOM_TRANSFORMER,
    TRANSFORMER,
    FineTuning,
    weight_layers,
)
from classifiers.modeling.random_weights import random_parameters
from classifiers.modeling.size_limit import size_limit
from classifiers.modeling.weights import has_statistics, head_size, missing_parameters, network_of
from classifiers.solver import parameter_groups
from classifiers.utils.errors import UserError, some_of
from classifiers.utils.validation import validated

logger = logging.getLogger(__name__)
_NAME_LISTS = ("random_parameters", "new_batch_norm")


def suggest_network(cfg: DictConfig, weights: Checkpoint | None) -> None:
    """Takes the network from the initial checkpoint, if the config leaves its name open."""
    named = named_config(cfg.model)
    if named and weights and weights.card and _is_suggested(named, "name"):
        adopt_network(cfg.model, weights.card, keep_name=False)


def suit_to_network(
    cfg: DictConfig, card: ModelCard, weights: Checkpoint | None, run: RunRecord | None
) -> None:
    """Adds `cfg.suggested`, and fills in `train.fit_head` and `train.score_start` if null."""
    if SUGGESTED not in dump_config(cfg) and None not in (
        cfg.train.fit_head,
        cfg.train.score_start,
    ):
        return
    cfg.suggested = values = _recorded(run) if run else _suggestions(cfg.model, card, weights)
    fill(cfg.train, fit_head=values.get("fit_head", False))
    fill(cfg.train, score_start=cfg.train.fit_head or values.get("has_head", False))
    _free_random_layers(cfg, values)
    suggested_overrides = [
        f"{path}.{key}={_as_override(node[key])}"
        for path, node in [*walk(cfg.optimizer, "optimizer"), ("train", cfg.train)]
        for key in (node if OmegaConf.is_dict(node) else ())
        if _is_suggested(node, key) and node[key] is not None
    ]
    if suggested_overrides and cfg.train.epochs != 0:
        logger.info(f"Rates:      {' '.join(suggested_overrides)}")


def _free_random_layers(cfg: DictConfig, values: dict[str, Any]) -> None:
    """Lets the randomly initialised layers of a pretrained network train at the full rate."""
    groups = cfg.optimizer.get("params")
    if (names := values.get("random_parameters")) and calls(groups, parameter_groups):
        fill(groups, random_parameters=list(names))
        if cfg.train.epochs != 0 and groups.random_parameters:
            listed = some_of(list(groups.random_parameters), 3)
            logger.info(f"New layers: these start at random, and get the head's rate: {listed}")
    if (names := values.get("new_batch_norm")) and target_of(cfg.model) is ClassificationNet:
        fill(cfg.model, new_batch_norm=list(names))


def _recorded(run: RunRecord) -> dict[str, Any]:
    """The suggestions that were saved when the run began. Unknown keys are dropped."""
    if not run.suggested:
        return {}
    name = "The checkpoint is damaged: suggested"
    values = vars(validated(FineTuning, run.suggested, name))
    values["has_head"] = validated(bool, run.suggested.get("has_head", False), f"{name}.has_head")
    for key in _NAME_LISTS:
        values[key] = validated(list[str], run.suggested.get(key, []), f"{name}.{key}")
    return literal({key: value for key, value in values.items() if key in run.suggested})


def _as_override(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, ListConfig) else str(value)


def _is_suggested(node: DictConfig, key: str) -> bool:
    value = dict(node.items_ex(False)).get(key)
    return isinstance(value, str | ListConfig) and SUGGESTED in str(value)


def _suggestions(config: Any, card: ModelCard, weights: Checkpoint | None) -> dict[str, Any]:
    if named := named_config(config):
        with size_limit(weights, named.name, len(card.class_names or ())):
            try:
                with torch.device("meta"):  # only its layers matter
                    network = build(named, pretrained=False)
            except UserError:  # RegNet, for one, works its widths out with tensors
                network = build(named, pretrained=False)
    else:
        network = network_of(build(config))
    if weights:
        is_trained, random_names = True, missing_parameters(network, weights.model)
    elif named:
        is_trained, random_names = bool(named.get("pretrained")), []
    else:
        random_names = on_main(lambda: random_parameters(lambda: network_of(build(config))))
        is_trained = _is_trained(network, random_names)
    family = provider_of(network).fine_tuning(network)
    if not is_trained:
        return dict(vars(RANDOM_TRANSFORMER if family is TRANSFORMER else RANDOM_CONVOLUTIONAL))
    new_norms = _new_batch_norm(network, random_names, has_values=not (weights or named))
    has_head = _has_head(network, card, weights)
    # A head fitted on frozen features is useless if BatchNorm then uses each batch's statistics.
    has_fixed_statistics = any(
        getattr(config, key, False) for key in ("freeze_batch_norm", "freeze_backbone")
    )
    has_fixed_statistics |= not any(
        getattr(m, "track_running_stats", False) for m in network.modules()
    )
    has_fixed_statistics &= not new_norms or bool(getattr(config, "freeze_backbone", False))
    fit_head = family.fit_head and has_fixed_statistics and not has_head
    lists = {key: names for key, names in zip(_NAME_LISTS, (random_names, new_norms)) if names}
    return vars(family) | {"fit_head": fit_head, "has_head": has_head} | literal(lists)


def _is_trained(network: nn.Module, random_names: list[str]) -> bool:
    """Whether a custom network has loaded trained weights.

    A fixed filter or a hand-made position embedding must not count. So the loaded layers must
    hold a hundredth of the parameters, unless the normalisation layers show that they were
    trained.
    """
    sizes = {n: p.numel() for n, p in network.named_parameters() if not nn.parameter.is_lazy(p)}
    loaded = {f"{name}.weight" for name in weight_layers(network)} - set(random_names)
    scales = (m.weight for m in network.modules() if isinstance(m, LAYER_NORMS))
    return (
        sum(sizes.get(name, 0) for name in loaded) > 0.01 * sum(sizes.values())
        or any(scale is not None and scale.unique().numel() > 1 for scale in scales)
        or has_statistics(network.state_dict())
    )


def _new_batch_norm(network: nn.Module, random_names: list[str], has_values: bool) -> list[str]:
    """Names the BatchNorm layers that have no running statistics.

    Args:
        has_values: whether `network` holds the initial weights.
    """
    norms = {n: m for n, m in network.named_modules() if getattr(m, "track_running_stats", False)}
    if has_values:
        return [name for name, layer in norms.items() if not has_statistics(layer.state_dict())]
    return [name for name in norms if f"{name}.weight" in random_names]


def _has_head(network: nn.Module, card: ModelCard, weights: Checkpoint | None) -> bool:
    """Whether the initial weights have a trained logit for some class of each output."""
    if weights and weights.card and weights.card.class_names:
        return knows_every_output(weights.card, card)
    return bool(weights and head_size(network, weights.model) == len(card.class_names or ()))
