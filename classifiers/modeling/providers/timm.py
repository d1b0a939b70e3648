"""The provider of timm networks, named like `timm/resnet18.a1_in1k`.

timm is imported only when needed, because importing it takes a second.
"""

import inspect
import logging
from typing import Any

import torch
from torch import nn

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.contents import Weights
from classifiers.modeling.providers import hub
from classifiers.modeling.providers.generic import (
    Provider,
    check_no_tag,
    declared_head,
    download_failed,
)
from classifiers.utils.errors import UserError, require, suggestion
from classifiers.utils.sizes import GivenSize, shape_of

logger = logging.getLogger(__name__)
PREFIX = "timm/"


class TimmProvider(Provider):
    # `pruned` reads a file. The others make a feature extractor, for which torch.fx can generate
    # and run Python code. Neither gives a network that we can train.
    unsafe_options = ("pruned", "features_only", "feature_cfg", "feature_cls")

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

        check_no_tag(name, pretrained)
        entry = _registry_entry(name)
        if image_size and entry and entry.fixed_input_size and image_size != entry.input_size[-1]:
            arguments["img_size"] = image_size
        require(
            not pretrained or (entry and entry.has_weights),
            f"{name} has no published weights. Set model.model.pretrained=false.",
        )
        if pretrained:
            overlay = arguments["pretrained_cfg_overlay"] = _cached_weights(entry)
            if arguments.get("aux_logits"):  # otherwise timm keeps that head's 1,000 outputs
                overlay["classifier"] = ("fc", "AuxLogits.fc")
        try:
            network = timm.create_model(name.removeprefix(PREFIX), bool(pretrained), **arguments)
        except Exception as error:  # the hub's client raises errors of several libraries
            if not pretrained or isinstance(error, TypeError | AssertionError):
                raise
            raise download_failed(name, hub.failure_reason(error)) from error
        if pretrained:
            self._match_aspect_ratio(network, entry.input_size[1:])
            size = arguments.get("num_classes", entry.num_classes)
            replaced = f", with the head replaced by a new one of size {size}"
            note = replaced if size != entry.num_classes else ""
            logger.info(f"Loaded the pretrained weights {name}{note}")
        return network

    def fetch(self, name: str) -> None:
        if not _cached_weights(_registry_entry(name)):
            self.build(name, True, None, False, {})

    def _match_aspect_ratio(self, network: Any, published: GivenSize) -> None:
        """Resizes position embeddings for a grid with a new shape but as many patches.

        timm resizes them only if the number of patches differs, so it misses a change from 224 x
        224 to 112 x 448.
        """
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
        except (AssertionError, AttributeError):  # raised by networks that do not support it
            return False
        return True

    def resample(self, network: nn.Module, weights: Weights) -> Weights:
        """Uses `checkpoint_filter_fn`, through which timm itself loads this family's weights."""
        convert = getattr(inspect.getmodule(network), "checkpoint_filter_fn", None)
        return convert(dict(weights), network) if convert else weights

    def regrid(self, network: Any, weights: Weights, trained_at: GivenSize) -> Weights:
        from timm.layers import resample_abs_pos_embed

        patches, embedding = getattr(network, "patch_embed", None), weights.get("pos_embed")
        new_grid, patch = getattr(patches, "grid_size", None), getattr(patches, "patch_size", None)
        network_embedding = getattr(network, "pos_embed", None)
        if (
            embedding is None
            or network_embedding is None
            or embedding.dim() != 3
            or not new_grid
            or not patch
        ):
            return {}
        old_grid = [side // step for side, step in zip(shape_of(trained_at), patch)]
        extra_tokens = (
            network_embedding.shape[1] - new_grid[0] * new_grid[1]
        )  # such as the class token
        are_squares = old_grid[0] == old_grid[1] and new_grid[0] == new_grid[1]
        if (
            are_squares
            or old_grid == list(new_grid)
            or embedding.shape[1] != extra_tokens + old_grid[0] * old_grid[1]
        ):
            return {}
        # timm would skip this case, so go through a grid of twice the size.
        if embedding.shape == network_embedding.shape and new_grid[0] == new_grid[1]:
            larger = [2 * side for side in old_grid]
            embedding, old_grid = (
                resample_abs_pos_embed(embedding, larger, old_grid, extra_tokens),
                larger,
            )
        return {
            "pos_embed": resample_abs_pos_embed(embedding, list(new_grid), old_grid, extra_tokens)
        }


def _cached_weights(entry: Any) -> dict[str, Any]:
    """Returns overrides for a registry entry that make timm load weights from the local cache.

    Otherwise timm contacts the hub first, and waits or fails if the cache has only a `.bin` file.
    """
    if entry.hf_hub_id and not entry.hf_hub_filename:
        for file_name in hub.WEIGHT_FILES:
            if file := hub.find_in_cache(entry.hf_hub_id, file_name):
                return {"file": str(file), "custom_load": False}  # custom_load is for JAX files
    return {}


def _registry_entry(name: str) -> Any:
    """Returns timm's description of a network's weights. Refuses names outside its registry."""
    import timm

    timm_name = name.removeprefix(PREFIX)
    try:
        if ":" not in timm_name and timm.is_model(timm_name):
            return timm.models.get_pretrained_cfg(timm_name)
    except RuntimeError:  # an unknown tag
        pass
    available = [PREFIX + other for other in timm.list_models() + timm.list_pretrained()]
    raise UserError(f"timm has no network {timm_name!r}.{suggestion(name, available)}")
