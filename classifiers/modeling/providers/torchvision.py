"""The provider of torchvision networks, named like `resnet50`.

torchvision is imported only when needed, because importing it takes seconds.
"""

import functools
import inspect
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.contents import Weights
from classifiers.modeling.blur_pool import add_blur_pool
from classifiers.modeling.providers.builtin import NETWORKS
from classifiers.modeling.providers.generic import Provider, declared_head, download_failed
from classifiers.utils.errors import require, suggestion
from classifiers.utils.sizes import GivenSize

# These networks' weights expect inputs from -1 to 1. torchvision converts to that range inside the
# network.
_INCEPTIONS = ("googlenet", "inception_v3")
# These blocks do not modify their input, so gradient checkpointing can run them again.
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

        _published_weights(name, pretrained)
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
        if not arguments.pop("blur_pool", False):
            return builder(**arguments)
        require(
            not pretrained,
            f"torchvision's weights for {name} were trained without BlurPool. Set "
            "model.model.options.blur_pool=false, or model.model.pretrained=false.",
        )
        return add_blur_pool(builder(**arguments))

    def download(self, name: str, pretrained: bool | str) -> tuple[str, Weights] | None:
        if not (weights := _published_weights(name, pretrained)):
            return None
        try:
            state = weights.get_state_dict(progress=True, check_hash=True, weights_only=True)
        except (OSError, RuntimeError, EOFError) as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise download_failed(f"{weights} ({weights.url})", reason) from error
        return f"the pretrained weights {weights}", state

    def preprocessing(self, name: str, pretrained: bool | str) -> Preprocessing:
        if not (weights := _published_weights(name, pretrained)):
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


def _published_weights(name: str, pretrained: bool | str) -> Any:
    """Validates the name, and returns torchvision's weights enum, or None if not pretrained."""
    import torchvision

    available = torchvision.models.list_models(torchvision.models)
    require(
        "/" not in name,
        f"Unknown network {name!r}. For a model on the Hugging Face hub or in a folder, write "
        f"hf/{name}. The names of timm's networks start with timm/.",
    )
    require(
        name in available,
        f"Unknown network {name!r}.{suggestion(name, [*available, *NETWORKS])} "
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
