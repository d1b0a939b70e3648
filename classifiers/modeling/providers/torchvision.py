"""torchvision's networks: `resnet50`. torchvision is imported on use, which takes seconds."""

import functools
import inspect
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.contents import Weights
from classifiers.errors import require, suggestion
from classifiers.modeling.providers.generic import Provider, declared_head, download_failed
from classifiers.modeling.providers.own import NETWORKS
from classifiers.sizes import GivenSize

# Their weights take inputs from -1 to 1, which torchvision converts to inside them.
_INCEPTIONS = ("googlenet", "inception_v3")
# These leave their input as it is, so they can run again from it.
_BLOCKS = (
    *("BasicBlock", "Bottleneck", "ResBottleneckBlock", "CNBlock", "MBConv", "FusedMBConv"),
    *("InvertedResidual", "EncoderBlock", "SwinTransformerBlock", "SwinTransformerBlockV2"),
)


class TorchvisionProvider(Provider):
    def has_name(self, name: str) -> bool:
        return True

    def has_made(self, network: nn.Module) -> bool:
        return type(network).__module__.startswith("torchvision.models.")

    def build(
        self,
        name: str,
        pretrained: bool | str,
        image_size: GivenSize | None,
        zero_init_residual: bool,
        arguments: dict[str, Any],
    ) -> nn.Module:
        from torchvision.models import get_model_builder

        _published(name, pretrained)
        builder = get_model_builder(name)
        family = inspect.unwrap(builder).__module__.rpartition(".")[2]
        if family == "resnet":
            arguments["zero_init_residual"] = zero_init_residual
        elif family == "vision_transformer" and image_size:
            require(
                isinstance(image_size, int),
                f"{name} takes only squares. Set dataloader.image_size to one side, perhaps with "
                "dataloader.pad=true, or use a ViT of timm's, such as timm/vit_base_patch16_224.",
            )
            arguments["image_size"] = image_size
        elif name in _INCEPTIONS:
            arguments = {"aux_logits": False, **arguments, "init_weights": True}
        return builder(**arguments)

    def download(self, name: str, pretrained: bool | str) -> tuple[str, Weights] | None:
        if not (weights := _published(name, pretrained)):
            return None
        try:
            state = weights.get_state_dict(progress=True, check_hash=True, weights_only=True)
        except (OSError, RuntimeError, EOFError) as error:
            raise download_failed(f"{weights} ({weights.url})", error) from error
        return f"the pretrained weights {weights}", state

    def preprocessing(self, name: str, pretrained: bool | str) -> Preprocessing:
        if not (weights := _published(name, pretrained)):
            return Preprocessing()
        preset = weights.transforms()
        mean, std = ([0.5] * 3, [0.5] * 3) if name in _INCEPTIONS else (preset.mean, preset.std)
        return Preprocessing(
            image_size=preset.crop_size[0],
            crop_ratio=preset.crop_size[0] / preset.resize_size[0],
            interpolation=preset.interpolation.value,
            squash=False,
            mean=list(mean),
            std=list(std),
        )

    def imagenet_subset(self, name: str) -> str | None:
        return "imagenet-1k"

    def head(self, network: nn.Module, image_size: GivenSize | None = None) -> list[str]:
        return declared_head(network)

    def no_decay(self, network: nn.Module) -> set[str]:
        return {"class_token", "*.pos_embedding", "*.relative_position_bias_table"}

    def checkpoint_gradients(self, network: nn.Module) -> bool:
        blocks = [block for block in network.modules() if type(block).__name__ in _BLOCKS]
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        return bool(blocks)

    def resample(self, network: nn.Module, weights: Weights) -> Weights:
        from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings

        if not isinstance(network, VisionTransformer):
            return weights
        return interpolate_embeddings(network.image_size, network.patch_size, dict(weights))


def _published(name: str, pretrained: bool | str) -> Any:
    """The member of torchvision's enumeration of weights, or None."""
    import torchvision

    known = torchvision.models.list_models(torchvision.models)
    require(
        "/" not in name,
        f"Unknown network {name!r}. For a model on the Hugging Face hub or in a folder, write "
        f"hf/{name}. The names of timm's networks start with timm/.",
    )
    require(
        name in known,
        f"Unknown network {name!r}.{suggestion(name, [*known, *NETWORKS])} "
        "The names of timm's networks start with timm/.",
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
