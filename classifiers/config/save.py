"""Writes a config as YAML, and compares two written configs."""

import enum
import os
import re
from collections import UserList
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml
from detectron2.utils.registry import _convert_target_to_string
from omegaconf import DictConfig, ListConfig, OmegaConf

from classifiers.config.nodes import literal
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.links import public_name
from classifiers.utils.validation import parse_yaml

FORMAT_VERSION = 3  # This format is written. Earlier ones are read too.
HEADER = "# classifiers config, format "
LIVE_PREFIX = "<live "
INPUTS_KEY = "inputs_digest"  # `fit` stores a digest of the images, labels and weights here
UNSET = "<unset>"
SUGGESTED = "${oc.select:suggested."  # starts a value that `resolve` chooses for the network
CROPPING_KEYS = {  # the keys that are chosen from the training images, by suggestion name
    "squash": "dataloader.squash",
    "scale": "dataloader.train.dataset.transform.scale",
    "flip": "dataloader.train.dataset.transform.flip",
    "start_size": "dataloader.train.dataset.transform.start_size",
}
_OPEN_CROPPING = re.compile(rf"{re.escape(SUGGESTED)}(?:{'|'.join(CROPPING_KEYS)}),([^}}]*)\}}")


def dump_config(cfg: DictConfig) -> str:
    """Returns the config as YAML, which can be loaded again if the config is fully lazy.

    A live object is only named. detectron2 would serialise it, which takes minutes for a
    network.
    """
    values = _yaml_safe(OmegaConf.to_container(cfg, resolve=False))
    starts = values.get("train") if isinstance(values.get("train"), dict) else {}
    if starts.get("trackers"):
        starts["trackers"] = _without_credentials(starts["trackers"])
    text = yaml.safe_dump(values, default_flow_style=False, allow_unicode=True, width=9999)
    return f"{HEADER}{FORMAT_VERSION}\n{text}"


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    return hide_credentials(value) if isinstance(value, str) else value


def _yaml_safe(value: Any, is_target: bool = False) -> Any:
    if isinstance(value, Mapping):
        if isinstance(value.get("root"), str):  # a signed link holds a secret
            value = {**value, "root": public_name(value["root"])}
        return {key: _yaml_safe(item, key == "_target_") for key, item in value.items()}
    if isinstance(value, UserList):  # from `verbatim`
        return _yaml_safe(literal(list(value)))
    if isinstance(value, list | tuple | ListConfig):
        return [_yaml_safe(item) for item in value]
    if isinstance(value, np.generic | os.PathLike):
        return value.item() if isinstance(value, np.generic) else os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_target and hasattr(value, "__qualname__"):
        # What a config file defines has no module that could be imported.
        in_config = (value.__module__ or "builtins").startswith(("builtins", "detectron2._cfg"))
        if not in_config and "<" not in value.__qualname__:
            return _convert_target_to_string(value)
        return f"{LIVE_PREFIX}{value.__qualname__}>"
    if isinstance(value, enum.Enum) or type(value).__name__ == "dtype":
        return f"{LIVE_PREFIX}{value}>"
    return f"{LIVE_PREFIX}{getattr(value, '__qualname__', type(value).__qualname__)}>"


def flatten(text: str) -> dict[str, Any]:
    """Returns the values of a dumped config by dotted key, without resolving or building any."""

    def visit(value: Any, key: str) -> None:
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            for name, item in value.items():
                visit(item, f"{key}.{name}" if key else str(name))
        else:
            flat[key] = value

    flat: dict[str, Any] = {}
    visit(parse_yaml(text, "the saved config"), "")
    return flat


def is_tracker_key(key: str) -> bool:
    return f"{key}.".startswith("train.trackers.")


def differences(before: str, after: str) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key that differs between two dumped configs.

    Trackers only watch a run, so they make no difference. Nor does leaving the cropping open,
    to a run from before that was possible: it goes on with the fallbacks.
    """
    if not _OPEN_CROPPING.search(before):
        after = _OPEN_CROPPING.sub(r"\1", after)
    old, new = flatten(before), flatten(after)
    pairs = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in sorted({*old, *new})}
    return {
        key: pair for key, pair in pairs.items() if pair[0] != pair[1] and not is_tracker_key(key)
    }


def without_suggestions(text: str) -> str:
    """A dumped config, with the value that each suggested key falls back to."""
    return re.sub(rf"{re.escape(SUGGESTED)}\w+,([^}}]*)\}}", r"\1", text)
