"""Where networks come from. Each provider knows how to build and take apart its own."""

from torch import nn

from classifiers.modeling.providers.generic import Provider
from classifiers.modeling.providers.huggingface import HuggingFaceProvider
from classifiers.modeling.providers.own import OwnProvider
from classifiers.modeling.providers.timm import TimmProvider
from classifiers.modeling.providers.torchvision import TorchvisionProvider

__all__ = ["Provider", "is_known", "known_parts", "provider_named", "provider_of"]

_GENERIC = Provider()
# The last takes any name.
_PROVIDERS = (OwnProvider(), TimmProvider(), HuggingFaceProvider(), TorchvisionProvider())


def provider_named(name: str) -> Provider:
    return next(provider for provider in _PROVIDERS if provider.has_name(name))


def provider_of(network: nn.Module) -> Provider:
    """Goes by the network's class, so it also knows one that was not built by name."""
    return next((provider for provider in _PROVIDERS if provider.has_made(network)), _GENERIC)


def is_known(network: nn.Module) -> bool:
    return provider_of(network) is not _GENERIC


def known_parts(model: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module, Provider]]:
    """The outermost modules that a provider knows, each with the prefix of its weights' names."""
    if (provider := provider_of(model)) is not _GENERIC:
        return [(prefix, model, provider)]
    children = model.named_children()
    return [part for name, child in children for part in known_parts(child, f"{prefix}{name}.")]
