"""Builds a network from its name, using the matching provider."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from classifiers.checkpoint.card import Network
from classifiers.modeling.providers import provider_named
from classifiers.modeling.weights import load_weights
from classifiers.utils.errors import UserError, require
from classifiers.utils.sizes import GivenSize, as_size

# Options that start like this make timm or torchvision read a file or download one. Checkpoints
# record a network's options, so these are refused wherever they come from.
_LOADING_OPTIONS = ("pretrained", "weights", "checkpoint_path", "cache_dir")
_SWIN_WINDOW_OPTIONS = ("pretrained_window_size", "pretrained_window_sizes")  # only numbers


def build_network(
    name: str,
    pretrained: bool | str = False,
    num_classes: int | None = None,
    image_size: GivenSize | None = None,
    zero_init_residual: bool = False,
    options: Mapping[str, Any] | None = None,
    architecture: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Builds a network by name.

    If the pretrained weights are for another number of classes, only the head is replaced.

    Args:
        name: `resnet50` (torchvision), `timm/resnet18.a1_in1k`, `hf/facebook/dinov2-small`,
            `hf/FOLDER`, `toynet` or `smallresnet`.
        pretrained: True, False, or the name of a set of torchvision weights.
        num_classes: the number of outputs. By default, it is that of the weights, or 1,000.
        image_size: the input size, for networks that are built for a single size, such as ViT.
        zero_init_residual: start each residual branch of a torchvision ResNet at zero. Other
            networks ignore it.
        options: further arguments for the network's constructor.
        architecture: the settings of a Hugging Face model as a checkpoint stored them. They are
            used instead of the model's config.json.

    Returns:
        A module that maps normalised images to logits.

    Raises:
        UserError: if the name or an option is invalid, or the weights cannot be downloaded.
    """
    arguments, provider = _plain(options), provider_named(name)
    image_size = as_size(image_size) if image_size else None
    for key in arguments:
        require(
            not _loads_files(key),
            f"{key} is not allowed among the options. Choose published weights with "
            "model.model.pretrained, or give a file as train.init_checkpoint=FILE.",
        )
    if architecture:
        arguments["architecture"] = _plain(architecture)
    if num_classes is not None:
        require(num_classes > 0, f"num_classes must be positive, not {num_classes}.")
        arguments["num_classes"] = num_classes
    try:
        network = provider.build(name, pretrained, image_size, zero_init_residual, arguments)
    except UserError:
        raise
    except Exception as error:  # a constructor can fail in any way on a value it does not expect
        given = [f"the options {dict(options)}"] if options else []
        given += [f"dataloader.image_size={image_size}"] if image_size else []
        if not given:
            raise
        raise UserError(f"{name} does not take {' with '.join(given)}: {error}") from error
    if published := provider.download(name, pretrained):
        title, weights = published
        load_weights(network, weights, title, "fit", "Check model.model.options.")
    return network


def check_stored_network(network: Network) -> Network:
    """Checks that a network described in a file can be built without opening or fetching files.

    Returns:
        The network without the options that only suited the machine on which it was trained.

    Raises:
        UserError: if it has settings that no training run would have stored.
    """
    provider, options = provider_named(network.name), network.options or {}
    for key, value in options.items():
        require(
            not _loads_files(key) and not (value and key in provider.unsafe_options),
            f"The checkpoint's network has the option {key!r}, which is not allowed in a model "
            "file, since it can load files or code.",
        )
    require(
        bool(network.architecture) == provider.needs_architecture and "architecture" not in options,
        f"The checkpoint's settings for {network.name} are missing or damaged.",
    )
    if "device" not in options:
        return network
    portable_options = {key: value for key, value in options.items() if key != "device"}
    return dataclasses.replace(network, options=portable_options or None)


def _loads_files(option: object) -> bool:
    return str(option).startswith(_LOADING_OPTIONS) and option not in _SWIN_WINDOW_OPTIONS


def _plain(values: Any) -> dict[str, Any]:
    """Converts a config node to a dict, because constructors expect lists and not `ListConfig`."""
    values = OmegaConf.to_container(values, resolve=True) if OmegaConf.is_dict(values) else values
    return dict(values or {})


def pretrained_classes(name: str, pretrained: bool | str) -> list[str] | None:
    """Returns the WordNet ids of the classes if the weights are for ImageNet, or else None."""
    from timm.data import ImageNetInfo

    subset = provider_named(name).imagenet_subset(name) if pretrained else None
    return list(ImageNetInfo(subset).label_names()) if subset else None
