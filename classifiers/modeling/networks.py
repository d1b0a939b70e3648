"""Networks by name, from any provider."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from classifiers.checkpoint.card import to_mapping
from classifiers.errors import UserError, require
from classifiers.modeling.providers import provider_named
from classifiers.modeling.weights import load_weights
from classifiers.sizes import GivenSize, as_size

# Checkpoints record the options, and must not be able to make us read files or fetch anything.
_FORBIDDEN_OPTIONS = ("pretrained", "weights", "checkpoint_path", "cache_dir")


def build_network(
    name: str,
    pretrained: bool | str = False,
    num_classes: int | None = None,
    image_size: GivenSize | None = None,
    zero_init_residual: bool = False,
    options: Mapping[str, Any] | None = None,
    architecture: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Builds a network, with only its head replaced if pretrained for another number of classes.

    Args:
        name: `resnet50` (torchvision), `timm/resnet18.a1_in1k`, `hf/facebook/dinov2-small`,
            `hf/FOLDER`, `toynet` or `smallresnet`.
        pretrained: True, False, or the name of torchvision weights.
        num_classes: by default, that of the weights, or 1,000.
        image_size: for the networks that are built for one size, such as ViT.
        zero_init_residual: for torchvision's ResNets, which otherwise lack it. Others ignore it.
        options: further arguments of the network's constructor.
        architecture: a checkpoint's copy of a Hugging Face model's settings, in place of its own.
    """
    arguments, provider = _plain(options), provider_named(name)
    image_size = as_size(image_size) if image_size else None
    for key in arguments:
        require(not key.startswith(_FORBIDDEN_OPTIONS), f"{key} is not allowed among the options.")
    if architecture:
        arguments["architecture"] = _plain(architecture)
    if num_classes is not None:
        require(num_classes > 0, f"num_classes must be positive, not {num_classes}.")
        arguments["num_classes"] = num_classes
    try:
        network = provider.build(name, pretrained, image_size, zero_init_residual, arguments)
    except UserError:
        raise
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        given = [f"the options {dict(options)}"] if options else []
        given += [f"dataloader.image_size={image_size}"] if image_size else []
        if not given:
            raise
        raise UserError(f"{name} does not take {' with '.join(given)}: {error}") from error
    if published := provider.download(name, pretrained):
        title, weights = published
        load_weights(network, weights, title, "fit", "Check model.model.options.")
    return network


def _plain(values: Any) -> dict[str, Any]:
    """Constructors expect lists, which a config gives as `ListConfig`."""
    values = OmegaConf.to_container(values, resolve=True) if OmegaConf.is_dict(values) else values
    return dict(values or {})


def pretrained_preprocessing(name: str, pretrained: bool | str) -> dict[str, Any]:
    """How the images for these weights are prepared. No weights are downloaded."""
    return to_mapping(provider_named(name).preprocessing(name, pretrained))


def pretrained_classes(name: str, pretrained: bool | str) -> list[str] | None:
    """The WordNet ids of the classes, for weights that were trained on ImageNet."""
    from timm.data import ImageNetInfo

    subset = provider_named(name).imagenet_subset(name) if pretrained else None
    return list(ImageNetInfo(subset).label_names()) if subset else None
