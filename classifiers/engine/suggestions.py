"""The settings that follow from the initial weights.

A recipe takes one as `${oc.select:suggested.NAME,FALLBACK}`, so a value of the user's replaces it.
"""

import logging
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from classifiers.checkpoint import Checkpoint, ModelCard, RunRecord
from classifiers.config import build, dump_config
from classifiers.config.nodes import fill, walk
from classifiers.config.save import SUGGESTED
from classifiers.errors import UserError
from classifiers.modeling.config import adopt_network, named_config
from classifiers.modeling.providers import provider_of
from classifiers.modeling.providers.generic import LAYER_NORMS
from classifiers.modeling.weights import has_statistics, head_size, network_of

logger = logging.getLogger(__name__)


def suggest_network(cfg: DictConfig, weights: Checkpoint | None) -> None:
    """Our checkpoint names its own."""
    named = named_config(cfg.model)
    if named and weights and weights.card and _is_suggested(named, "name"):
        adopt_network(cfg.model, weights.card, keep_name=False)


def suit_to_network(
    cfg: DictConfig, card: ModelCard, weights: Checkpoint | None, run: RunRecord | None
) -> None:
    """Adds `suggested`, and decides a `train.fit_head` or `train.score_start` of null."""
    if SUGGESTED not in dump_config(cfg) and None not in (
        cfg.train.fit_head,
        cfg.train.score_start,
    ):
        return
    cfg.suggested = values = (
        (run.suggested or {}) if run else _suggestions(cfg.model, card, weights)
    )
    fill(cfg.train, fit_head=values.get("fit_head", False))
    fill(cfg.train, score_start=cfg.train.fit_head or values.get("has_head", False))
    taken = [
        f"{path}.{key}={_as_override(node[key])}"
        for path, node in [*walk(cfg.optimizer, "optimizer"), ("train", cfg.train)]
        for key in (node if OmegaConf.is_dict(node) else ())
        if _is_suggested(node, key) and node[key] is not None
    ]
    if taken and cfg.train.epochs != 0:
        logger.info(f"Rates:      {' '.join(taken)}")


def _as_override(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, ListConfig) else str(value)


def _is_suggested(node: DictConfig, key: str) -> bool:
    value = dict(node.items_ex(False)).get(key)
    return isinstance(value, str | ListConfig) and SUGGESTED in str(value)


def _suggestions(config: Any, card: ModelCard, weights: Checkpoint | None) -> dict[str, Any]:
    """None for a network that starts from random weights."""
    if named := named_config(config):
        if not (weights or named.get("pretrained")):
            return {}
        try:
            with torch.device("meta"):  # only its layers matter
                network = build(named, pretrained=False)
        except UserError:  # RegNet, for one, works its widths out with tensors
            network = build(named, pretrained=False)
    else:
        network = network_of(build(config))
        if not (weights or _is_trained(network)):
            return {}
    family = provider_of(network).fine_tuning(network)
    has_head = _has_head(network, card, weights)
    # A head for the frozen features is no use once BatchNorm goes by each batch.
    is_steady = any(getattr(config, key, False) for key in ("freeze_batch_norm", "freeze_backbone"))
    is_steady |= not any(getattr(m, "track_running_stats", False) for m in network.modules())
    fit_head = family.fit_head and is_steady and not has_head
    return vars(family) | {"fit_head": fit_head, "has_head": has_head}


def _is_trained(network: nn.Module) -> bool:
    """A custom network may load its own weights. Its normalisation layers show that."""
    scales = (m.weight for m in network.modules() if isinstance(m, LAYER_NORMS))
    is_scaled = any(scale is not None and scale.unique().numel() > 1 for scale in scales)
    return is_scaled or has_statistics(network.state_dict())


def _has_head(network: nn.Module, card: ModelCard, weights: Checkpoint | None) -> bool:
    """Whether the initial weights know any of the classes."""
    classes = card.class_names or ()
    if weights and weights.card and weights.card.class_names:
        return not set(classes).isdisjoint(weights.card.class_names)
    return bool(weights and head_size(network, weights.model) == len(classes))
