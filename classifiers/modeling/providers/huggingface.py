"""Hugging Face's networks: `hf/facebook/dinov2-small`, or `hf/FOLDER`.

transformers is imported on use, which takes seconds.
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
from classifiers.errors import UserError, require, some_of, suggestion
from classifiers.modeling.providers import hub
from classifiers.modeling.providers.generic import Provider, weight_layers
from classifiers.sizes import GivenSize, as_size

logger = logging.getLogger(__name__)
# These take or give something else, need a kernel from the hub, or build any other model.
_UNSUITED = ("imagegpt", "perceiver", "pp_lcnet", "siglip2", "dinat", "shieldgemma2")
_HEAD = re.compile(r"(\w*classifier\w*|(dist_)?head|fc)\.")
_BLOCKS = "(layers?|blocks?|stages?|network)"
_BLOCK = re.compile(rf".*?\.{_BLOCKS}\.\d+(\.{_BLOCKS})?(\.\d+)?\.")
# The layers that a family has and does not classify with.
_UNUSED = {
    "clip": "vision_model.post_layernorm",
    "metaclip_2": "vision_model.post_layernorm",
    "siglip": "vision_model.head",
}


class HuggingFaceProvider(Provider):
    def has_name(self, name: str) -> bool:
        return name.startswith(hub.PREFIX)

    def has_made(self, network: nn.Module) -> bool:
        kind = type(network)
        is_theirs = kind.__module__.startswith("transformers.models.")
        return is_theirs and "ForImageClassification" in kind.__name__

    def architecture(self, name: str) -> dict[str, Any]:
        with hub.quiet_transformers() as transformers:
            stated = hub.read_json(hub.config_file(name))
            kind = _config_class(transformers, name, stated)
            try:  # with its defaults, which another version of transformers may change
                settings = kind(**_declared(kind, stated)).to_dict()
            except Exception as error:  # the hub's client checks the types, with errors of its own
                raise UserError(f"The config.json of {name} is not valid: {error}") from error
        labels = stated.get("id2label") or ()
        has_head = any("ForImageClassification" in a for a in stated.get("architectures") or ())
        settings = {
            "model_type": kind.model_type,
            "architectures": stated.get("architectures") or [],
            "num_labels": len(labels) or stated.get("num_labels") or (2 if has_head else 1000),
            **_declared(kind, settings),
        }
        require("${" not in str(settings), f"The config.json of {name} must not contain ${{.")
        if kind.model_type.startswith("mobilevit"):
            settings["bgr"] = bool(hub.processor_settings(name).get("do_flip_channel_order"))
        return settings

    def build(
        self,
        name: str,
        pretrained: bool | str,
        image_size: GivenSize | None,
        zero_init_residual: bool,
        arguments: dict[str, Any],
    ) -> nn.Module:
        if isinstance(pretrained, str):
            logger.warning(f"{name} names its own weights, so {pretrained} counts as true.")
        settings = arguments.pop("architecture", None) or self.architecture(name)
        with hub.quiet_transformers() as transformers:
            config = _config(transformers, name, settings, arguments)
            auto = transformers.AutoModelForImageClassification
            if pretrained:
                network = _load(auto, name, config)
            else:
                network = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
        _adapt(network, settings)
        return network.train()

    def preprocessing(self, name: str, pretrained: bool | str) -> Preprocessing:
        side = self.architecture(name).get("image_size")
        settings = hub.processor_settings(name)
        if pretrained and not settings:
            logger.warning(
                f"{name} has no preprocessor_config.json. Set model.mean, model.std and "
                "dataloader.image_size, unless the defaults are what it was trained with."
            )
        known = hub.as_preprocessing(settings) if settings else Preprocessing()
        size = known.image_size or (as_size(side) if side else None)
        return dataclasses.replace(known if pretrained else Preprocessing(), image_size=size)

    def imagenet_subset(self, name: str) -> str | None:
        from timm.data import ImageNetInfo

        labels = hub.read_json(hub.config_file(name)).get("id2label") or {}
        ours = ImageNetInfo().label_descriptions(detailed=False)
        same = sum(
            labels.get(str(n), "").split(",")[0].lower() == text.split(",")[0].lower()
            for n, text in enumerate(ours)
        )
        return "imagenet-1k" if len(labels) == len(ours) and same > 900 else None

    def head(self, network: nn.Module, image_size: GivenSize | None = None) -> list[str]:
        layers = list(weight_layers(network))
        return [name for name in layers if _HEAD.match(f"{name}.")] or layers[-1:]

    def layer_groups(self, network: nn.Module) -> dict[str, int]:
        """The embeddings, each block (the last one with the final norm), and the head."""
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
        found = {m[0] for name, _ in network.named_parameters() if (m := _BLOCK.match(name))}
        inner = [name for name in found if sum(other.startswith(name) for other in found) == 1]
        for block in (network.get_submodule(name[:-1]) for name in inner):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        return bool(inner)


def _adapt(network: Any, settings: Mapping[str, Any]) -> None:
    """Lets it take RGB images of any size. DDP needs a gradient for each parameter that trains."""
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


def _config_class(transformers: Any, name: str, settings: Mapping[str, Any]) -> Any:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as known,
    )

    family = settings.get("model_type")
    require(
        family != "timm_wrapper" and "pretrained_cfg" not in settings,
        f"{name} is one of timm's networks, whose names are like timm/resnet18.a1_in1k.",
    )
    require(
        isinstance(family, str) and family in known and family not in _UNSUITED,
        f"{name} is a model of the type {family!r}, which cannot be used to classify images here. "
        "Choose one such as hf/facebook/dinov2-small. A model's own code is never run.",
    )
    return transformers.CONFIG_MAPPING[family]


def _fields(kind: Any) -> set[str]:
    """The family's own settings. Those that all models share can name code, kernels and files."""
    from transformers import PreTrainedConfig

    own, shared = ({f.name for f in dataclasses.fields(c)} for c in (kind, PreTrainedConfig))
    return {key for key in own - shared - {"num_labels"} if not key.startswith("_")}


def _declared(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key in _fields(kind)}
    for key, part in kind.sub_configs.items():
        if isinstance(kept.get(key), Mapping):
            kept[key] = _declared(part, kept[key])
    return kept


def _config(transformers: Any, name: str, settings: Any, options: dict[str, Any]) -> Any:
    kind = _config_class(transformers, name, settings)
    classes = options.pop("num_classes", None) or settings.get("num_labels")
    values = _declared(kind, settings)
    for key, value in options.items():
        require(
            key in _fields(kind), f"{name} has no option {key}.{suggestion(key, _fields(kind))}"
        )
        values[key] = {**(values.get(key) or {}), **value} if key in kind.sub_configs else value
    try:
        return kind(
            **_declared(kind, values),
            num_labels=classes,
            architectures=settings.get("architectures"),
        )
    except Exception as error:
        raise UserError(f"{name} does not take these settings: {error}") from error


def _load(auto: Any, name: str, config: Any) -> Any:
    folder = hub.weights_folder(name)
    try:
        network, report = auto.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
            trust_remote_code=False,
            use_kernels=False,
            weights_only=True,
        )
    except Exception as error:  # safetensors, pickle and torch each have their own
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Could not read the weights of {name} in {folder}: {reason}") from error
    fresh = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    lost = [k for k in fresh if not _HEAD.match(k) and "num_batches_" not in k]
    require(
        not lost,
        f"The weights of {name} do not fit the model (missing or of another shape: "
        f"{some_of(lost, 3)}). Check model.model.options.",
    )
    is_new = any(_HEAD.match(key) for key in fresh)
    note = f", with a new head for {config.num_labels} classes" if is_new else ""
    logger.info(f"Loaded the pretrained weights {name}{note}")
    return network
