"""Providers build and inspect networks. There is one for each library that networks come from."""

from torch import nn

from classifiers.modeling.providers.builtin import BuiltinProvider
from classifiers.modeling.providers.generic import Provider
from classifiers.modeling.providers.huggingface import HuggingFaceProvider
from classifiers.modeling.providers.timm import TimmProvider
from classifiers.modeling.providers.torchvision import TorchvisionProvider

__all__ = ["Provider", "has_provider", "provider_named", "provider_of", "provider_parts"]

_GENERIC = Provider()
# torchvision must come last, because its names have no prefix and so it accepts any name.
_PROVIDERS = (BuiltinProvider(), TimmProvider(), HuggingFaceProvider(), TorchvisionProvider())


def provider_named(name: str) -> Provider:
    """Returns the provider that builds the network with this name."""
    return next(provider for provider in _PROVIDERS if provider.has_name(name))


def provider_of(network: nn.Module) -> Provider:
    """Returns the provider for a network's class, or the generic one for a custom class."""
    return next((provider for provider in _PROVIDERS if provider.has_made(network)), _GENERIC)


def has_provider(network: nn.Module) -> bool:
    """Returns whether the network is built in or comes from a supported library."""
    return provider_of(network) is not _GENERIC


def provider_parts(model: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module, Provider]]:
    """Finds the outermost submodules that have a provider, such as a timm backbone.

    Returns:
        For each one, the prefix of its parameter names, the submodule and its provider.
    """
    if (provider := provider_of(model)) is not _GENERIC:
        return [(prefix, model, provider)]
    children = model.named_children()
    return [part for name, child in children for part in provider_parts(child, f"{prefix}{name}.")]
