"""A config as YAML, and the differences between two."""

import enum
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml
from detectron2.utils.registry import _convert_target_to_string
from omegaconf import DictConfig, ListConfig, OmegaConf

from classifiers.credentials import hide_credentials

FORMAT_VERSION = 2  # the highest that is read
HEADER = "# classifiers config, format "
LIVE_PREFIX = "<live "
INPUTS_KEY = "inputs_digest"  # by which `fit` knows a run's images, labels and weights again
UNSET = "<unset>"
SUGGESTED = "${oc.select:suggested."  # a value that `resolve` may suit to the network


def dump_config(cfg: DictConfig) -> str:
    """YAML that loads again if the config is fully lazy.

    A live object is only named. detectron2 serialises it, which takes minutes for a network.
    """
    values = _yaml_safe(OmegaConf.to_container(cfg, resolve=False))
    keys = values.get("dataloader") if isinstance(values.get("dataloader"), dict) else {}
    starts = values.get("train") if isinstance(values.get("train"), dict) else {}
    if starts.get("trackers"):
        starts["trackers"] = _without_credentials(starts["trackers"])
    text = yaml.safe_dump(values, default_flow_style=False, allow_unicode=True, width=9999)
    # What release 0.1 would ignore.
    new = [keys.get("pad") is True, keys.get("intensity_range"), SUGGESTED in text]
    new += [starts.get("fit_head"), starts.get("score_start"), starts.get("trackers")]
    return f"{HEADER}{2 if any(new) else 1}\n{text}"


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    return hide_credentials(value) if isinstance(value, str) else value


def _yaml_safe(value: Any, is_target: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {key: _yaml_safe(item, key == "_target_") for key, item in value.items()}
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
    """The values of a dumped config, by dotted key."""

    def visit(value: Any, key: str) -> None:
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            for name, item in value.items():
                visit(item, f"{key}.{name}" if key else str(name))
        else:
            flat[key] = value

    flat: dict[str, Any] = {}
    visit(yaml.safe_load(text) or {}, "")
    return flat


def is_tracker_key(key: str) -> bool:
    return f"{key}.".startswith("train.trackers.")


def differences(before: str, after: str) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key that differs between two dumped configs.

    Trackers only watch a run, so they make no difference.
    """
    old, new = flatten(before), flatten(after)
    pairs = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in sorted({*old, *new})}
    return {
        key: pair for key, pair in pairs.items() if pair[0] != pair[1] and not is_tracker_key(key)
    }


def without_suggestions(text: str) -> str:
    """A dumped config, with the value that each suggested key falls back to."""
    return re.sub(rf"{re.escape(SUGGESTED)}\w+,([^}}]*)\}}", r"\1", text)
