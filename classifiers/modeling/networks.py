"""Networks by name: torchvision's, timm's and our own."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torchvision
from torch import nn

from classifiers.errors import UserError, require, suggestion
from classifiers.modeling.small import SmallResNet, ToyNet
from classifiers.modeling.weights import load_weights

logger = logging.getLogger(__name__)
TIMM = "timm/"
_OWN = {"toynet": ToyNet, "smallresnet": SmallResNet}
# Checkpoints record the options, and must not be able to make us read files or fetch anything.
_FORBIDDEN_OPTIONS = ("pretrained", "weights", "checkpoint_path", "cache_dir")
# torchvision's weights for these take inputs from -1 to 1, which it converts to inside them.
_INCEPTIONS = ("googlenet", "inception_v3")


def build_network(
    name: str,
    pretrained: bool | str = False,
    num_classes: int | None = None,
    image_size: int | None = None,
    zero_init_residual: bool = False,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Builds a network, with only its head replaced if pretrained for another number of classes.

    Args:
        name: `resnet50` (torchvision), `timm/resnet18.a1_in1k`, `toynet` or `smallresnet`.
        pretrained: True, False, or the name of torchvision weights.
        num_classes: by default, that of the weights, or 1,000.
        image_size: for the networks that are built for one size, such as ViT.
        zero_init_residual: for torchvision's ResNets, which otherwise lack it. Others ignore it.
        options: further arguments of the network's constructor.
    """
    arguments = dict(options or {})
    for key in arguments:
        require(not key.startswith(_FORBIDDEN_OPTIONS), f"{key} is not allowed among the options.")
    if num_classes is not None:
        require(num_classes > 0, f"num_classes must be positive, not {num_classes}.")
        arguments["num_classes"] = num_classes
    try:
        if name in _OWN:
            require(not pretrained, f"{name} has no weights. Set model.model.pretrained=false.")
            return _OWN[name](**arguments)
        if name.startswith(TIMM):
            return _build_timm(name, pretrained, image_size, arguments)
        return _build_torchvision(name, pretrained, image_size, zero_init_residual, arguments)
    except (TypeError, ValueError, AssertionError) as error:
        if not options or isinstance(error, UserError):
            raise
        raise UserError(f"{name} does not take the options {dict(options)}: {error}") from error


def _build_timm(
    name: str, pretrained: bool | str, image_size: int | None, arguments: dict[str, Any]
) -> nn.Module:
    import timm

    if isinstance(pretrained, str):
        logger.warning(f"{name} names its own weights, so {pretrained} counts as true.")
    card = _timm_card(name)
    if image_size and card and card.fixed_input_size and image_size != card.input_size[-1]:
        arguments["img_size"] = image_size
    require(
        not pretrained or (card and card.has_weights),
        f"{name} has no published weights. Set model.model.pretrained=false.",
    )
    try:
        network = timm.create_model(name.removeprefix(TIMM), bool(pretrained), **arguments)
    except Exception as error:  # the hub's client raises errors of several libraries
        if not pretrained or isinstance(error, TypeError | AssertionError):
            raise
        raise _download_failed(name, error) from error
    if pretrained:
        size = arguments.get("num_classes", card.num_classes)
        change = f", with the head replaced by a new one for {size} classes"
        logger.info(f"Loaded the pretrained weights {name}{change * (size != card.num_classes)}")
    return network


def _timm_card(name: str) -> Any:
    """timm's description of a network's weights. Only names in its registry are accepted."""
    import timm

    short = name.removeprefix(TIMM)
    try:
        if ":" not in short and timm.is_model(short):
            return timm.models.get_pretrained_cfg(short)
    except RuntimeError:  # an unknown tag
        pass
    known = [TIMM + other for other in timm.list_models() + timm.list_pretrained()]
    raise UserError(f"timm has no network {short!r}.{suggestion(name, known)}")


def _build_torchvision(
    name: str,
    pretrained: bool | str,
    image_size: int | None,
    zero_init_residual: bool,
    arguments: dict[str, Any],
) -> nn.Module:
    weights = _torchvision_weights(name, pretrained)
    builder = torchvision.models.get_model_builder(name)
    family = inspect.unwrap(builder).__module__.rpartition(".")[2]
    if family == "resnet":
        arguments["zero_init_residual"] = zero_init_residual
    elif family == "vision_transformer" and image_size:
        arguments["image_size"] = image_size
    elif name in _INCEPTIONS:
        arguments |= {"aux_logits": False, "init_weights": True}
    network = builder(**arguments)
    if weights:
        try:
            state = weights.get_state_dict(progress=True, check_hash=True, weights_only=True)
        except (OSError, RuntimeError, EOFError) as error:
            raise _download_failed(f"{weights} ({weights.url})", error) from error
        hint = "They may be made for another dataloader.image_size."
        load_weights(network, state, f"the pretrained weights {weights}", "fit", hint)
    return network


def _torchvision_weights(name: str, pretrained: bool | str) -> Any:
    known = torchvision.models.list_models(torchvision.models)
    require(
        name in known,
        f"Unknown network {name!r}.{suggestion(name, [*known, *_OWN])} "
        f"The names of timm's networks start with {TIMM}.",
    )
    if not pretrained:
        return None
    choices = torchvision.models.get_model_weights(name).__members__
    tag = "DEFAULT" if pretrained is True else pretrained.rpartition(".")[2].upper()
    require(
        tag in choices,
        f"{name} has no weights {pretrained!r}, only {', '.join(choices)}. "
        "For a file, set train.init_checkpoint=FILE.",
    )
    return choices[tag]


def _download_failed(weights: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return UserError(
        f"Could not download the pretrained weights {weights}: {reason}\nFetch them on another "
        "machine and set train.init_checkpoint=FILE, or set model.model.pretrained=false."
    )


def pretrained_preprocessing(name: str, pretrained: bool | str) -> dict[str, Any]:
    """How the images for these weights are prepared. Nothing is downloaded."""
    if name.startswith(TIMM):
        if not (card := _timm_card(name)) or not pretrained:
            return {"image_size": card.input_size[-1]} if card and card.fixed_input_size else {}
        size, ratio, method = card.input_size[-1], min(card.crop_pct, 1.0), card.interpolation
        mean, std, squash = card.mean, card.std, card.crop_mode == "squash"
    elif name not in _OWN and (weights := _torchvision_weights(name, pretrained)):
        preset = weights.transforms()
        size, method, squash = preset.crop_size[0], preset.interpolation.value, False
        ratio = min(size / preset.resize_size[0], 1.0)
        mean, std = ([0.5] * 3, [0.5] * 3) if name in _INCEPTIONS else (preset.mean, preset.std)
    else:
        return {}
    geometry = dict(image_size=size, crop_ratio=ratio, interpolation=method, squash=squash)
    return geometry | dict(mean=list(mean), std=list(std))


def pretrained_classes(name: str, pretrained: bool | str) -> list[str] | None:
    """The WordNet ids of the classes, for weights that were trained on ImageNet."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not pretrained or name in _OWN:
        return None
    is_timm = name.startswith(TIMM)
    subset = infer_imagenet_subset(_timm_card(name).to_dict()) if is_timm else "imagenet-1k"
    return list(ImageNetInfo(subset).label_names()) if subset else None
