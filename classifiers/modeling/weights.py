"""Putting weights from a file into a network: all of them, or all but the head."""

import logging
import re
from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

from classifiers.checkpoint.contents import Weights
from classifiers.errors import UserError, require, some_of
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.providers import known_parts, provider_of
from classifiers.modeling.providers.generic import AUXILIARY, weight_layers
from classifiers.sizes import GivenSize

logger = logging.getLogger(__name__)
_COMPILED = re.compile(r"(^|(?<=\.))_orig_mod\.")
# DenseNet's published files say `norm.1` for `norm1`.
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")
# What only serves training: a file may lack the model's, or hold others.
_OPTIONAL = re.compile(rf"{AUXILIARY.pattern}|^custom_loss\.|num_batches_tracked$")
_SPARE = re.compile(rf"{AUXILIARY.pattern}|^(model\.)?\w*(loss|criterion)\w*\.|\.mask_token$")
_POSITIONAL = re.compile(r"pos_embed|rel_pos|relative_position")


def network_of(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, ClassificationNet) else model


def head_names(model: nn.Module) -> list[str]:
    """The layers that give the logits."""
    if isinstance(model, ClassificationNet):
        added = [n for n in weight_layers(model) if not n.startswith(("model.", "custom_loss."))]
        return added[-1:] or [f"model.{name}".rstrip(".") for name in model.head_names]
    return provider_of(model).head(model)


def head_size(model: nn.Module, weights: Weights) -> int | None:
    """How many classes `weights` are for, if they hold the head of a network like `model`."""
    given = _renamed(weights, model.state_dict(), "the file")
    heads = [given.get(f"{name}.weight") for name in head_names(model)]
    return len(heads[0]) if heads and heads[0] is not None else None


def has_statistics(weights: Weights) -> bool:
    """Whether any BatchNorm layer has seen an image."""
    return any(value.any() for key, value in weights.items() if key.endswith("running_mean"))


def load_weights(
    model: nn.Module,
    weights: Weights,
    origin: str,
    head: str = "keep",
    hint: str = "",
    *,
    known_rows: Mapping[int, int] | None = None,
    resample: bool = True,
    trained_at: GivenSize | None = None,
) -> None:
    """Loads every weight or raises. detectron2 only warns, and leaves the rest random.

    Args:
        head: `keep` requires the head too, `new` leaves the model's own, and `fit` does so only
            if the file's is missing or of another size.
        known_rows: the file's row for each row of a new head whose class it has.
        resample: fit position embeddings to the model's image size.
        trained_at: the image size of the weights, if it is known.
    """
    wanted = model.state_dict()
    given = _renamed(weights, wanted, origin)

    def fits(key: str) -> bool:
        return key in given and getattr(given[key], "shape", 0) == getattr(wanted[key], "shape", 0)

    if resample and trained_at:
        given |= _regridded(model, given, trained_at)
    if resample and (
        keys := [k for k in given if _POSITIONAL.search(k) and k in wanted and not fits(k)]
    ):
        given |= _resampled(model, given, keys)
    given = {key: w for key, w in given.items() if key in wanted or not _SPARE.search(key)}
    note = "" if head == "keep" else _replace_head(model, given, head == "new", known_rows or {})
    for key, own in wanted.items():
        is_new_loss = head != "keep" and key.startswith("custom_loss.")
        if is_new_loss or (_OPTIONAL.search(key) and not fits(key)):
            given[key] = own
    faults = {
        "missing": [key for key in wanted if key not in given],
        "unexpected": [key for key in given if key not in wanted],
        "of another shape": [key for key in wanted if key in given and not fits(key)],
    }
    if details := [f"{fault}: {some_of(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise UserError(
            f"The weights in {origin} do not fit the model ({'; '.join(details)}). "
            + (hint or "Set model.model.name to the network that they were made for.")
        )
    wanted.update(given)  # it carries the modules' versions, which MNASNet insists on
    model.load_state_dict(wanted)
    logger.info(f"Loaded {origin}{note}")


def _renamed(weights: Weights, wanted: Weights, origin: str) -> dict[str, torch.Tensor]:
    """Under the model's names, from whichever prefix holds the network, as `module.` does in DDP's
    files and an attribute's name in Lightning's. What lies outside that prefix is left out."""
    named = {_OLD_DENSENET.sub(r"\1\2.", _COMPILED.sub("", key)): w for key, w in weights.items()}
    matches = Counter(
        (key[:end], ours)
        for key in named
        for end in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        for ours in ("", "model.")  # a bare network's file goes into a ClassificationNet
        if ours + key[end:] in wanted
    )
    if not matches:
        return named
    best = [pair for pair, count in matches.items() if count == max(matches.values())]
    theirs, ours = min(best, key=lambda pair: ("ema" in pair[0], len(pair[0]), len(pair[1])))
    rivals = [other for other, _ in best if not other.startswith(theirs) and "ema" not in other]
    require(
        not rivals or max(matches.values()) < len(wanted) / 2,
        f"{origin} holds the network more than once, under {some_of([theirs, *rivals])} "
        "Save the weights of one of them alone.",
    )
    if outside := [key for key in named if not key.startswith(theirs)]:
        logger.debug(f"{origin} has weights outside {theirs!r}: {some_of(outside)}")
    return {ours + key[len(theirs) :]: w for key, w in named.items() if key.startswith(theirs)}


def _regridded(model: nn.Module, given: Weights, trained_at: GivenSize) -> dict[str, torch.Tensor]:
    changed: dict[str, torch.Tensor] = {}
    for prefix, part, provider in known_parts(model):
        weights = {k.removeprefix(prefix): w for k, w in given.items() if k.startswith(prefix)}
        changed |= {prefix + k: w for k, w in provider.regrid(part, weights, trained_at).items()}
    return changed


def _resampled(model: nn.Module, given: Weights, keys: list[str]) -> dict[str, torch.Tensor]:
    resampled: dict[str, torch.Tensor] = {}
    for prefix, part, provider in known_parts(model):
        if own := [key for key in keys if key.startswith(prefix)]:
            weights = {k.removeprefix(prefix): w for k, w in given.items() if k.startswith(prefix)}
            try:
                converted = provider.resample(part, weights)
                resampled |= {key: converted[key.removeprefix(prefix)] for key in own}
            except (KeyError, ValueError, RuntimeError, AssertionError):
                continue  # another network's weights, which the caller reports
    return resampled


def _replace_head(
    model: nn.Module, given: dict[str, torch.Tensor], always: bool, known_rows: Mapping[int, int]
) -> str:
    """Gives `given` a head for the model's classes if it needs one, and says so."""
    # Of a head with several layers, only the last has a row for each class.
    last = (f"{n}.{['', *weight_layers(model.get_submodule(n))][-1]}" for n in head_names(model))
    prefixes = tuple(f"{name.rstrip('.')}." for name in last)
    fresh = {key: w for key, w in model.state_dict().items() if key.startswith(prefixes)}
    main = {key: w for key, w in fresh.items() if not AUXILIARY.search(key)}
    fits = all(key in given and given[key].shape == w.shape for key, w in main.items())
    if not main or (fits and not always):
        return ""
    for key, weight in fresh.items():
        old, given[key] = given.get(key), weight
        if (
            known_rows
            and old is not None
            and old.dim()
            and old.shape[1:] == weight.shape[1:]
            and len(old) > max(known_rows.values())
        ):
            # A new class starts as the mean of the old ones, so at first it wins no image.
            given[key] = old.mean(0).expand_as(weight).clone()
            given[key][list(known_rows)] = old[list(known_rows.values())]
    classes = max(len(weight) for weight in main.values() if weight.dim())
    kept = f" that keeps the {len(known_rows)} it knew" if known_rows else ""
    return f", with the head replaced by a new one for {classes} classes{kept}"
