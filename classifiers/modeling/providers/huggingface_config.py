"""Reads and validates the settings of a Hugging Face network.

The settings come from the model's config.json or from a checkpoint. Neither is trusted, so only the
settings that the model type's config class declares are kept.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from classifiers.modeling.providers import hub
from classifiers.modeling.providers.processor import processor_settings
from classifiers.utils.errors import UserError, require, suggestion

# These model types have other inputs or outputs, need a kernel from the hub, or can build an
# arbitrary model.
_UNSUPPORTED = ("imagegpt", "perceiver", "pp_lcnet", "siglip2", "dinat", "shieldgemma2")
_WORD = re.compile(r"[\w.+-]*")
_MAX_LABELS = 1_000_000  # transformers generates a name for each label


def read_architecture(name: str) -> dict[str, Any]:
    """Reads all the settings that `build_config` needs from the model's config.json."""
    with hub.quiet_transformers() as transformers:
        config_json = hub.read_json(hub.config_file(name))
        config_class = _config_class(transformers, name, config_json)
        try:  # Record the defaults too, since another version of transformers may change them.
            settings = config_class(**_declared_settings(config_class, config_json)).to_dict()
        except Exception as error:  # huggingface_hub raises its own errors for wrong types
            raise UserError(f"The config.json of {name} is not valid: {error}") from error
    architectures = _architectures(name, config_json)
    has_head = any("ForImageClassification" in class_name for class_name in architectures)
    classes = len(stated_labels(name, config_json)) or _class_count(
        name, config_json.get("num_labels")
    )
    settings = {
        "model_type": config_class.model_type,
        "architectures": architectures,
        "num_labels": classes or (2 if has_head else 1000),
        **_declared_settings(config_class, settings),
    }
    for key, value in settings.items():  # these are written into the run's config
        require(
            _is_plain(value, may_be_mapping=key in config_class.sub_configs),
            f"The config.json of {name} is not valid: its {key} must hold only numbers and "
            "plain words.",
        )
    if config_class.model_type.startswith("mobilevit"):
        settings["bgr"] = bool(processor_settings(name).get("do_flip_channel_order"))
    return settings


def build_config(transformers: Any, name: str, settings: Any, options: dict[str, Any]) -> Any:
    """Builds the transformers config from `settings`, overridden by the user's `options`."""
    config_class = _config_class(transformers, name, settings)
    classes = _class_count(name, options.pop("num_classes", None) or settings.get("num_labels"))
    values, architectures = (
        _declared_settings(config_class, settings),
        _architectures(name, settings),
    )
    for key, value in options.items():
        require(
            key in _fields(config_class),
            f"{name} has no option {key}.{suggestion(key, _fields(config_class))}",
        )
        values[key] = (
            {**(values.get(key) or {}), **value} if key in config_class.sub_configs else value
        )
    try:
        return config_class(
            **_declared_settings(config_class, values),
            num_labels=classes,
            architectures=architectures,
        )
    except Exception as error:
        raise UserError(f"{name} does not take these settings: {error}") from error


def stated_labels(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    labels = settings.get("id2label") or {}
    require(isinstance(labels, dict), f"The id2label of {name} must map numbers to names.")
    return labels


def _class_count(name: str, stated: Any) -> int:
    """Validates a number of classes. Returns 0 if none is given."""
    count = stated or 0
    require(
        isinstance(count, int) and 0 <= count <= _MAX_LABELS,
        f"The class count of {name} must be a whole number of at most {_MAX_LABELS:,}.",
    )
    return count


def _architectures(name: str, settings: Mapping[str, Any]) -> list[str]:
    """Returns the names of the classes that the model was saved from.

    The names are safe to pass on: transformers only compares them with the model type's classes,
    for example to choose between DeiT's two heads.
    """
    names = settings.get("architectures") or []
    require(
        isinstance(names, list | tuple) and all(isinstance(item, str) for item in names),
        f"The architectures of {name} must be a list of names.",
    )
    return list(names)


def _is_plain(value: Any, may_be_mapping: bool = False) -> bool:
    """Returns whether a config would treat the value as data, not as a call or an interpolation.

    Args:
        may_be_mapping: allow the settings of a submodel, such as CLIP's `vision_config`.
            `_declared_settings` has already filtered their keys.
    """
    if isinstance(value, dict):
        return may_be_mapping and all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    return value is None or isinstance(value, int | float)


def _config_class(transformers: Any, name: str, settings: Mapping[str, Any]) -> Any:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    family = settings.get("model_type")
    require(
        family != "timm_wrapper" and "pretrained_cfg" not in settings,
        f"{name} is one of timm's networks, whose names are like timm/resnet18.a1_in1k.",
    )
    require(
        isinstance(family, str)
        and family in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
        and family not in _UNSUPPORTED,
        f"{name} is a model of the type {family!r}, which cannot be used to classify images here. "
        "Choose one such as hf/facebook/dinov2-small. A model's own code is never run.",
    )
    return transformers.CONFIG_MAPPING[family]


def _fields(config_class: Any) -> set[str]:
    """Returns the names of the settings that are specific to this model type.

    The settings that all models share are excluded, because they can name code, kernels and files.
    """
    from transformers import PreTrainedConfig

    all_fields, shared_fields = (
        {f.name for f in dataclasses.fields(c)} for c in (config_class, PreTrainedConfig)
    )
    return {key for key in all_fields - shared_fields - {"num_labels"} if not key.startswith("_")}


def _declared_settings(config_class: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key in _fields(config_class)}
    for key, part in config_class.sub_configs.items():
        if isinstance(kept.get(key), Mapping):
            kept[key] = _declared_settings(part, kept[key])
    return kept
