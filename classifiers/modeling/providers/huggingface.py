"""The provider of Hugging Face networks, named like `hf/facebook/dinov2-small` or `hf/FOLDER`.

transformers is imported only when needed, because importing it takes seconds.
"""

import dataclasses
import functools
import inspect
import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from classifiers.checkpoint import Preprocessing
from classifiers.modeling.providers import hub
from classifiers.modeling.providers.generic import Processor, Provider, check_no_tag, weight_layers
from classifiers.modeling.providers.huggingface_config import (
    build_config,
    read_architecture,
    stated_labels,
)
from classifiers.modeling.providers.processor import processor_preprocessing, real_processor
from classifiers.utils.errors import UserError, require, some_of
from classifiers.utils.sizes import GivenSize, as_size

logger = logging.getLogger(__name__)
_HEAD = re.compile(r"(\w*classifier\w*|(dist_)?head|fc)\.")
_BLOCKS = "(layers?|blocks?|stages?|network)"
_BLOCK = re.compile(rf".*?\.{_BLOCKS}\.\d+(\.{_BLOCKS})?(\.\d+)?\.")
# For each model type, the layers that play no part in classification.
_UNUSED = {
    "clip": "vision_model.post_layernorm",
    "metaclip_2": "vision_model.post_layernorm",
    "siglip": "vision_model.head",
}


class HuggingFaceProvider(Provider):
    needs_architecture = True
    has_processors = True

    def has_name(self, name: str) -> bool:
        return name.startswith(hub.PREFIX)

    def has_made(self, network: nn.Module) -> bool:
        network_class = type(network)
        is_from_transformers = network_class.__module__.startswith("transformers.models.")
        return is_from_transformers and "ForImageClassification" in network_class.__name__

    def architecture(self, name: str) -> dict[str, Any]:
        return read_architecture(name)

    def build(
        self,
        name: str,
        pretrained: bool | str,
        image_size: GivenSize | None,
        zero_init_residual: bool,
        arguments: dict[str, Any],
    ) -> nn.Module:
        check_no_tag(name, pretrained)
        settings = arguments.pop("architecture", None) or self.architecture(name)
        with hub.quiet_transformers() as transformers:
            config = build_config(transformers, name, settings, arguments)
            if pretrained:
                network = _load(_model_class(transformers, config), name, config)
            else:
                auto = transformers.AutoModelForImageClassification
                network = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
        _adapt(network, settings)
        return network.train()

    def fetch(self, name: str) -> None:
        hub.config_file(name)
        hub.weight_files(name)

    def preprocessing(self, name: str, pretrained: bool | str) -> Preprocessing:
        side = self.architecture(name).get("image_size")
        published = processor_preprocessing(name)
        size = published.image_size or (as_size(side) if side else None)
        return dataclasses.replace(published if pretrained else Preprocessing(), image_size=size)

    def processor(self, name: str) -> Processor | None:
        return real_processor(name, network_flips=bool(self.architecture(name).get("bgr")))

    def imagenet_subset(self, name: str) -> str | None:
        from timm.data import ImageNetInfo

        labels = stated_labels(name, hub.read_json(hub.config_file(name)))
        imagenet_labels = ImageNetInfo().label_descriptions(detailed=False)
        num_matching = sum(
            str(labels.get(str(n))).split(",")[0].lower() == text.split(",")[0].lower()
            for n, text in enumerate(imagenet_labels)
        )
        return "imagenet-1k" if len(labels) == len(imagenet_labels) and num_matching > 900 else None

    def head(self, network: nn.Module, image_size: GivenSize | None = None) -> list[str]:
        layers = list(weight_layers(network))
        return [name for name in layers if _HEAD.match(f"{name}.")] or layers[-1:]

    def layer_groups(self, network: nn.Module) -> dict[str, int]:
        """Makes a group of the embeddings, of each block and of the head.

        The final normalisation layer belongs to the last block.
        """
        blocks: dict[str, int] = {}
        depths = {}
        for name, _ in network.named_parameters():
            if block := _BLOCK.match(name):
                blocks.setdefault(block[0], len(blocks) + 1)
            depths[name] = len(blocks)
        return {name: len(blocks) + 1 if _HEAD.match(name) else n for name, n in depths.items()}

    def no_decay(self, network: nn.Module) -> set[str]:
        return {"*_token", "*_tokens", "*.position_embedding*", "*.relative_position_bias_table"}

    def checkpoint_gradients(self, network: Any) -> bool:
        if network.supports_gradient_checkpointing:
            network.activation_checkpointing_enable({"use_reentrant": False})
            return True
        block_names = {m[0] for name, _ in network.named_parameters() if (m := _BLOCK.match(name))}
        innermost = [
            name
            for name in block_names
            if sum(other.startswith(name) for other in block_names) == 1
        ]
        for block in (network.get_submodule(name[:-1]) for name in innermost):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        return bool(innermost)


def _adapt(network: Any, settings: Mapping[str, Any]) -> None:
    """Makes the network accept RGB images of any size, and removes or freezes unused parameters.

    DDP requires a gradient for every trainable parameter.
    """
    for module in network.modules():
        if getattr(module, "mask_token", None) is not None:
            module.mask_token = None
    if unused := _UNUSED.get(settings["model_type"]):
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(not name.startswith(unused))
    for module in (network, *network.children()):
        if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            module.register_forward_pre_hook(_take_any_size, with_kwargs=True)
            break
    if settings.get("bgr"):
        network.register_forward_pre_hook(_to_bgr)


def _to_bgr(_: nn.Module, args: Any) -> torch.Tensor:
    return args[0].flip(1)


def _take_any_size(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def _model_class(transformers: Any, config: Any) -> Any:
    """Returns the class that `AutoModelForImageClassification` would choose.

    DeiT and LeViT each have two classes, and the config's `architectures` decides between them.
    """
    choices = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if not isinstance(choices, list | tuple):
        return choices
    by_name = {choice.__name__: choice for choice in choices}
    return next((by_name[name] for name in config.architectures if name in by_name), choices[0])


def _load(model_class: Any, name: str, config: Any) -> Any:
    """Builds the network with its pretrained weights.

    transformers receives the tensors rather than the folder. Given the folder, it would also read
    other files, such as an adapter's settings, which can name a module to import.
    """
    from transformers.modeling_utils import load_state_dict

    files = hub.weight_files(name)
    try:
        weights = {}
        for file in files:
            weights.update(load_state_dict(file, weights_only=True))
        network, report = model_class.from_pretrained(
            None,
            state_dict=weights,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
            use_kernels=False,
        )
    except Exception as error:  # safetensors, pickle and torch raise different errors
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Could not read the weights of {name} in {files[0].parent}: {reason}"
        ) from error
    not_loaded = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    missing_backbone = [k for k in not_loaded if not _HEAD.match(k) and "num_batches_" not in k]
    require(
        not missing_backbone,
        f"The weights of {name} do not fit the model (missing or of another shape: "
        f"{some_of(missing_backbone, 3)}). Check model.model.options.",
    )
    has_new_head = any(_HEAD.match(key) for key in not_loaded)
    note = f", with a new head of size {config.num_labels}" if has_new_head else ""
    logger.info(f"Loaded the pretrained weights {name}{note}")
    return network
