"""Loads weights into a model, replacing the head and resizing position embeddings if needed."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from typing import Literal

import torch
from torch import nn

from classifiers.checkpoint.contents import Weights
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.providers import provider_of, provider_parts
from classifiers.modeling.providers.generic import AUXILIARY, weight_layers
from classifiers.utils.errors import UserError, require, some_of
from classifiers.utils.sizes import GivenSize

logger = logging.getLogger(__name__)
_COMPILED = re.compile(r"(^|(?<=\.))_orig_mod\.")
# DenseNet's published files say `norm.1` for `norm1`.
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")
# These weights serve only training. A file may lack the optional ones, and may have extra ones that
# the model does not use.
_OPTIONAL = re.compile(rf"{AUXILIARY.pattern}|^custom_loss\.|num_batches_tracked$")
_IGNORED_IF_EXTRA = re.compile(
    rf"{AUXILIARY.pattern}|^(model\.)?\w*(loss|criterion)\w*\.|\.mask_token$"
)
_POSITIONAL = re.compile(r"pos_embed|rel_pos|relative_position")


def network_of(model: nn.Module) -> nn.Module:
    """Returns the network inside a `ClassificationNet`. Any other model is returned as it is."""
    return model.model if isinstance(model, ClassificationNet) else model


def head_names(model: nn.Module) -> list[str]:
    """Returns the names of the layers that produce the logits."""
    if isinstance(model, ClassificationNet):
        added = [n for n in weight_layers(model) if not n.startswith(("model.", "custom_loss."))]
        return added[-1:] or [f"model.{name}".rstrip(".") for name in model.head_names]
    return provider_of(model).head(model)


def output_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the last layer of each head by name. Only that layer has a row for each logit."""
    last = (f"{n}.{['', *weight_layers(model.get_submodule(n))][-1]}" for n in head_names(model))
    return {name.rstrip("."): model.get_submodule(name.strip(".")) for name in last}


def head_size(model: nn.Module, weights: Weights) -> int | None:
    """Returns the number of outputs of the head in `weights`, or None if they hold no such head."""
    loaded = _with_model_names(weights, model.state_dict(), "the file")
    heads = [loaded.get(f"{name}.weight") for name in head_names(model)]
    return len(heads[0]) if heads and heads[0] is not None else None


def missing_parameters(network: nn.Module, weights: Weights) -> list[str]:
    """Returns the parameters of auxiliary heads that `weights` lack. Only those may be missing."""
    loaded = _with_model_names(weights, network.state_dict(), "the file")
    return [n for n, _ in network.named_parameters() if AUXILIARY.search(n) and n not in loaded]


def has_statistics(weights: Weights) -> bool:
    """Returns whether any BatchNorm layer in `weights` has collected running statistics."""
    return any(value.any() for key, value in weights.items() if key.endswith("running_mean"))


def load_weights(
    model: nn.Module,
    weights: Weights,
    origin: str,
    head: Literal["keep", "new", "fit"] = "keep",
    hint: str = "",
    *,
    kept_rows: Mapping[int, int] | None = None,
    resample: bool = True,
    trained_at: GivenSize | None = None,
) -> None:
    """Loads all of the model's weights, or raises an error.

    detectron2's checkpointer would only warn about missing weights, and leave them random.

    Args:
        origin: where the weights come from, for messages.
        head: with `keep`, the file's head must fit. With `new`, the model gets a new head. With
            `fit`, it gets a new head only if the file's is missing or has another size.
        hint: advice to add to the error if the weights do not fit.
        kept_rows: maps rows of a new head to the rows of the file's head for the same classes.
        resample: resize position embeddings to the model's image size.
        trained_at: the image size that the weights were trained at, if it is known.

    Raises:
        UserError: if a weight is missing, is unexpected or has the wrong shape.
    """
    model_state = model.state_dict()
    loaded = _with_model_names(weights, model_state, origin)

    def fits(key: str) -> bool:
        return key in loaded and getattr(loaded[key], "shape", 0) == getattr(
            model_state[key], "shape", 0
        )

    if resample and trained_at:
        loaded |= _regridded(model, loaded, trained_at)
    if resample and (
        keys := [k for k in loaded if _POSITIONAL.search(k) and k in model_state and not fits(k)]
    ):
        loaded |= _resampled(model, loaded, keys)
    loaded = {
        key: w
        for key, w in loaded.items()
        if key in model_state or not _IGNORED_IF_EXTRA.search(key)
    }
    note = "" if head == "keep" else _replace_head(model, loaded, head == "new", kept_rows or {})
    for key, initial_value in model_state.items():
        is_new_loss = head != "keep" and key.startswith("custom_loss.")
        if is_new_loss or (_OPTIONAL.search(key) and not fits(key)):
            loaded[key] = initial_value
    faults = {
        "missing": [key for key in model_state if key not in loaded],
        "unexpected": [key for key in loaded if key not in model_state],
        "of another shape": [key for key in model_state if key in loaded and not fits(key)],
    }
    if details := [f"{fault}: {some_of(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise UserError(
            f"The weights in {origin} do not fit the model ({'; '.join(details)}). "
            + (hint or "Set model.model.name to the network that they were made for.")
        )
    model_state.update(loaded)  # this dict carries the modules' versions, which MNASNet requires
    model.load_state_dict(model_state)
    logger.info(f"Loaded {origin}{note}")


def _with_model_names(
    weights: Weights, model_state: Weights, origin: str
) -> dict[str, torch.Tensor]:
    """Renames the weights to match the model's state dict.

    It finds the prefix under which the file holds the network, such as `module.` for DDP or an
    attribute's name for Lightning. Weights outside that prefix are dropped.
    """
    named = {_OLD_DENSENET.sub(r"\1\2.", _COMPILED.sub("", key)): w for key, w in weights.items()}
    matches = Counter(
        (key[:end], model_prefix)
        for key in named
        for end in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        for model_prefix in ("", "model.")  # a bare network's file goes into a ClassificationNet
        if model_prefix + key[end:] in model_state
    )
    if not matches:
        return named
    best = [pair for pair, count in matches.items() if count == max(matches.values())]
    file_prefix, model_prefix = min(
        best, key=lambda pair: ("ema" in pair[0], len(pair[0]), len(pair[1]))
    )
    other_copies = [
        other for other, _ in best if not other.startswith(file_prefix) and "ema" not in other
    ]
    require(
        not other_copies or max(matches.values()) < len(model_state) / 2,
        f"{origin} holds the network more than once, under {some_of([file_prefix, *other_copies])} "
        "Save the weights of one of them alone.",
    )
    if outside := [key for key in named if not key.startswith(file_prefix)]:
        logger.debug(f"{origin} has weights outside {file_prefix!r}: {some_of(outside)}")
    return {
        model_prefix + key[len(file_prefix) :]: w
        for key, w in named.items()
        if key.startswith(file_prefix)
    }


def _regridded(model: nn.Module, loaded: Weights, trained_at: GivenSize) -> dict[str, torch.Tensor]:
    changed: dict[str, torch.Tensor] = {}
    for prefix, part, provider in provider_parts(model):
        weights = {k.removeprefix(prefix): w for k, w in loaded.items() if k.startswith(prefix)}
        changed |= {prefix + k: w for k, w in provider.regrid(part, weights, trained_at).items()}
    return changed


def _resampled(model: nn.Module, loaded: Weights, keys: list[str]) -> dict[str, torch.Tensor]:
    resampled: dict[str, torch.Tensor] = {}
    for prefix, part, provider in provider_parts(model):
        if part_keys := [key for key in keys if key.startswith(prefix)]:
            weights = {k.removeprefix(prefix): w for k, w in loaded.items() if k.startswith(prefix)}
            try:
                converted = provider.resample(part, weights)
                resampled |= {key: converted[key.removeprefix(prefix)] for key in part_keys}
            except (KeyError, ValueError, RuntimeError, AssertionError):
                continue  # another network's weights, which the caller reports
    return resampled


def _replace_head(
    model: nn.Module, loaded: dict[str, torch.Tensor], always: bool, kept_rows: Mapping[int, int]
) -> str:
    """Puts a head for the model's classes into `loaded`, if it needs one.

    Returns the words to add to the log message, which are empty if the head was kept.
    """
    prefixes = tuple(f"{name}." for name in output_layers(model))
    new_head = {key: w for key, w in model.state_dict().items() if key.startswith(prefixes)}
    main_head = {key: w for key, w in new_head.items() if not AUXILIARY.search(key)}
    fits = all(key in loaded and loaded[key].shape == w.shape for key, w in main_head.items())
    if not main_head or (fits and not always):
        return ""
    for key, weight in new_head.items():
        old, loaded[key] = loaded.get(key), weight
        if (
            kept_rows
            and old is not None
            and old.dim()
            and old.shape[1:] == weight.shape[1:]
            and len(old) > max(kept_rows.values())
        ):
            # A new class starts as the mean of the old ones, so at first it wins no image.
            loaded[key] = old.mean(0).expand_as(weight).clone()
            loaded[key][list(kept_rows)] = old[list(kept_rows.values())]
    size = max(len(weight) for weight in main_head.values() if weight.dim())
    kept = f" that keeps the {len(kept_rows)} it knew" if kept_rows else ""
    return f", with the head replaced by a new one of size {size}{kept}"
