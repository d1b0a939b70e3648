"""timm's networks: `timm/resnet18.a1_in1k`. timm is imported on use, which takes a second."""

import inspect
import logging
from typing import Any

import torch
from torch import nn

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.contents import Weights
from classifiers.errors import UserError, require, suggestion
from classifiers.modeling.providers.generic import Provider, declared_head, download_failed
from classifiers.sizes import GivenSize, shape_of

logger = logging.getLogger(__name__)
PREFIX = "timm/"


class TimmProvider(Provider):
    def has_name(self, name: str) -> bool:
        return name.startswith(PREFIX)

    def has_made(self, network: nn.Module) -> bool:
        return type(network).__module__.startswith("timm.") and hasattr(network, "forward_head")

    def build(
        self,
        name: str,
        pretrained: bool | str,
        image_size: GivenSize | None,
        zero_init_residual: bool,
        arguments: dict[str, Any],
    ) -> nn.Module:
        import timm

        if isinstance(pretrained, str):
            logger.warning(f"{name} names its own weights, so {pretrained} counts as true.")
        entry = _registry_entry(name)
        if image_size and entry and entry.fixed_input_size and image_size != entry.input_size[-1]:
            arguments["img_size"] = image_size
        require(
            not pretrained or (entry and entry.has_weights),
            f"{name} has no published weights. Set model.model.pretrained=false.",
        )
        if pretrained and arguments.get("aux_logits"):  # or timm would keep that head's 1,000 rows
            arguments["pretrained_cfg_overlay"] = {"classifier": ("fc", "AuxLogits.fc")}
        try:
            network = timm.create_model(name.removeprefix(PREFIX), bool(pretrained), **arguments)
        except Exception as error:  # the hub's client raises errors of several libraries
            if not pretrained or isinstance(error, TypeError | AssertionError):
                raise
            raise download_failed(name, error) from error
        if pretrained:
            self._follow_shape(network, entry.input_size[1:])
            size = arguments.get("num_classes", entry.num_classes)
            replaced = f", with the head replaced by a new one for {size} classes"
            note = replaced if size != entry.num_classes else ""
            logger.info(f"Loaded the pretrained weights {name}{note}")
        return network

    def _follow_shape(self, network: Any, published: GivenSize) -> None:
        """timm resamples only if the number of patches differs, unlike at 112 x 448."""
        network.load_state_dict(self.regrid(network, network.state_dict(), published), strict=False)

    def preprocessing(self, name: str, pretrained: bool | str) -> Preprocessing:
        if not (entry := _registry_entry(name)) or not pretrained:
            return Preprocessing(entry.input_size[-1] if entry and entry.fixed_input_size else None)
        squash = entry.crop_mode == "squash"
        return Preprocessing(
            image_size=entry.input_size[-1],
            crop_ratio=entry.crop_pct,
            interpolation=entry.interpolation,
            squash=squash,
            squash_crop_ratio=entry.crop_pct if squash and entry.crop_pct != 1 else None,
            mean=list(entry.mean),
            std=list(entry.std),
        )

    def imagenet_subset(self, name: str) -> str | None:
        from timm.data import infer_imagenet_subset

        return infer_imagenet_subset(_registry_entry(name).to_dict())

    def head(self, network: nn.Module, image_size: GivenSize | None = None) -> list[str]:
        return declared_head(network)

    def features(self, network: Any, images: torch.Tensor, head: list[str]) -> torch.Tensor:
        maps = network.forward_features(images)
        maps = maps[0] if getattr(network, "aux_logits", False) else maps
        return network.forward_head(maps, pre_logits=True).flatten(1)

    def checkpoint_gradients(self, network: Any) -> bool:
        try:
            network.set_grad_checkpointing(True)
        except (AssertionError, AttributeError):  # how a family says that it has none
            return False
        return True

    def resample(self, network: nn.Module, weights: Weights) -> Weights:
        """Each family's module has the function that timm itself loads weights through."""
        convert = getattr(inspect.getmodule(network), "checkpoint_filter_fn", None)
        return convert(dict(weights), network) if convert else weights

    def regrid(self, network: Any, weights: Weights, trained_at: GivenSize) -> Weights:
        from timm.layers import resample_abs_pos_embed

        patches, given = getattr(network, "patch_embed", None), weights.get("pos_embed")
        new, patch = getattr(patches, "grid_size", None), getattr(patches, "patch_size", None)
        own = getattr(network, "pos_embed", None)
        if given is None or own is None or given.dim() != 3 or not new or not patch:
            return {}
        old = [side // step for side, step in zip(shape_of(trained_at), patch)]
        tokens = own.shape[1] - new[0] * new[1]  # such as the class token
        are_squares = old[0] == old[1] and new[0] == new[1]
        if are_squares or old == list(new) or given.shape[1] != tokens + old[0] * old[1]:
            return {}
        if given.shape == own.shape and new[0] == new[1]:  # which timm's function would pass over
            larger = [2 * side for side in old]
            given, old = resample_abs_pos_embed(given, larger, old, tokens), larger
        return {"pos_embed": resample_abs_pos_embed(given, list(new), old, tokens)}


def _registry_entry(name: str) -> Any:
    """timm's description of a network's weights. Only names in its registry are accepted."""
    import timm

    short = name.removeprefix(PREFIX)
    try:
        if ":" not in short and timm.is_model(short):
            return timm.models.get_pretrained_cfg(short)
    except RuntimeError:  # an unknown tag
        pass
    known = [PREFIX + other for other in timm.list_models() + timm.list_pretrained()]
    raise UserError(f"timm has no network {short!r}.{suggestion(name, known)}")
