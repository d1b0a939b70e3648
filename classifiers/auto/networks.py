"""The pretrained networks that `auto` tries."""

from typing import NamedTuple


class Network(NamedTuple):
    """A network to try.

    Attributes:
        cost: about how long it takes for an image on a CPU, as a multiple of MobileNetV3's time.
            It only saves downloading a network that there is clearly no time for.
        step: its image size should be a multiple of this.
        smaller: a smaller network of its family, whose loss tells what to expect.
    """

    name: str
    cost: float | None = None
    step: int = 32
    smaller: str | None = None


# The cheapest comes first. The weights of each are published under the Apache 2.0 licence.
DEFAULT_NETWORKS = (
    Network("timm/mobilenetv3_large_100.ra_in1k", 1),
    Network("timm/efficientnet_b0.ra_in1k", 2),
    Network("timm/convnext_tiny.fb_in22k_ft_in1k", 6),
    Network("hf/facebook/dinov2-small", 8, step=14),
    Network("hf/google/siglip-base-patch16-224", 20, step=16),
    Network("hf/facebook/dinov2-base", 26, step=14, smaller="hf/facebook/dinov2-small"),
)


def network_named(name: str) -> Network:
    return next((network for network in DEFAULT_NETWORKS if network.name == name), Network(name))
