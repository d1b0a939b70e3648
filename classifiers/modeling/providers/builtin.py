"""The provider of the built-in networks, `toynet` and `smallresnet`."""

from typing import Any

from torch import nn

from classifiers.modeling.providers.generic import Provider, declared_head
from classifiers.modeling.small import SmallResNet, ToyNet
from classifiers.utils.errors import require
from classifiers.utils.sizes import GivenSize

NETWORKS = {"toynet": ToyNet, "smallresnet": SmallResNet}


class BuiltinProvider(Provider):
    def has_name(self, name: str) -> bool:
        return name in NETWORKS

    def has_made(self, network: nn.Module) -> bool:
        return type(network) in NETWORKS.values()

    def build(
        self,
        name: str,
        pretrained: bool | str,
        image_size: GivenSize | None,
        zero_init_residual: bool,
        arguments: dict[str, Any],
    ) -> nn.Module:
        require(not pretrained, f"{name} has no weights. Set model.model.pretrained=false.")
        return NETWORKS[name](**arguments)

    def head(self, network: nn.Module, image_size: GivenSize | None = None) -> list[str]:
        return declared_head(network)
