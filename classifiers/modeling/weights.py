"""Putting weights from a file into a network: all of them, or all but the head."""

import logging
import re
from collections.abc import Mapping

import torch
from torch import nn

from classifiers.errors import UserError, some_of

logger = logging.getLogger(__name__)
Weights = Mapping[str, torch.Tensor]
_WRAPPERS = re.compile(r"(^|(?<=\.))_orig_mod\.")
# Parts of torchvision's files that we never build: the auxiliary heads of Inception and GoogLeNet.
_AUXILIARY = re.compile(r"(model\.)?(AuxLogits|aux1|aux2)\.")
# DenseNet's published files say `norm.1` for `norm1`.
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")


def head_names(model: nn.Module) -> list[str]:
    """The layers that give the logits: those timm names, or else the last linear or convolution."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "weight", None) is not None and module.weight.dim() > 1
    }
    for owner in model.modules():
        if hasattr(owner, "get_classifier"):
            heads = owner.get_classifier()  # type: ignore[operator]
            heads = heads if isinstance(heads, tuple) else (heads,)
            parts = [[m for m in head.modules() if m in layers.values()] for head in heads]
            last = [part[-1] for part in parts if part]
            if names := [name for name, module in layers.items() if module in last]:
                return names
    return list(layers)[-1:]


def _rename(weights: Weights, wanted: Weights) -> dict[str, torch.Tensor]:
    """Drops the prefixes of DDP and torch.compile, and adds or drops ClassificationNet's."""
    plain = {_OLD_DENSENET.sub(r"\1\2.", _WRAPPERS.sub("", key)): w for key, w in weights.items()}
    unwrapped = {re.sub(r"^(model\.)?(module\.)+", r"\1", key): w for key, w in plain.items()}
    options = [
        plain,
        unwrapped,
        {f"model.{key}": w for key, w in unwrapped.items()},
        {key.removeprefix("model."): w for key, w in unwrapped.items()},
    ]
    best = max(options, key=lambda option: len(option.keys() & wanted.keys()))
    return {key: w for key, w in best.items() if key in wanted or not _AUXILIARY.match(key)}


def head_size(model: nn.Module, weights: Weights) -> int | None:
    """How many classes `weights` are for, if they hold the head of a network like `model`."""
    given = _rename(weights, model.state_dict())
    heads = [given.get(f"{name}.weight") for name in head_names(model)]
    return len(heads[0]) if heads and heads[0] is not None else None


def load_weights(
    model: nn.Module, weights: Weights, origin: str, head: str = "keep", hint: str = ""
) -> None:
    """Loads every weight or raises. detectron2 only warns, and leaves the rest random.

    Args:
        head: `keep` requires the head too, `new` leaves the model's own, and `fit` does so only
            if the file's is missing or of another size.
    """
    wanted = model.state_dict()
    given = _rename(weights, wanted)
    prefixes = tuple(f"{name}." for name in head_names(model))
    in_head = [key for key in wanted if key.startswith(prefixes)]

    def fits(key: str) -> bool:
        return key in given and getattr(given[key], "shape", 0) == getattr(wanted[key], "shape", 0)

    replace = head == "new" or (head == "fit" and not all(map(fits, in_head)))
    for key in wanted:
        if (replace and key in in_head) or (key.endswith("num_batches_tracked") and not fits(key)):
            given[key] = wanted[key]
    faults = {
        "missing": [key for key in wanted if key not in given],
        "unexpected": [key for key in given if key not in wanted],
        "of another shape": [key for key in wanted if key in given and not fits(key)],
    }
    if any(faults.values()):
        details = "; ".join(
            f"{fault}: {some_of(keys, 3)}" for fault, keys in faults.items() if keys
        )
        raise UserError(
            f"The weights in {origin} do not fit the model ({details}). "
            + (hint or "Set model.model.name to the network that they were made for.")
        )
    wanted.update(given)  # it carries the modules' versions, which MNASNet insists on
    model.load_state_dict(wanted)
    if replace and in_head:
        size = len(wanted[in_head[0]])
        logger.info(f"Loaded {origin}, with the head replaced by a new one for {size} classes")
    else:
        logger.info(f"Loaded {origin}")
