"""Checks a config's keys and the types of their values.

`TrainOptions` defines the keys under `train`. In a lazy call, the target's signature defines
them.
"""

import collections.abc
import dataclasses
import numbers
import os
import types
import typing
from typing import Any

from omegaconf import DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

from classifiers.config.nodes import parameters_of, target_of, walk
from classifiers.config.options import TrainOptions
from classifiers.utils.errors import UserError, require, suggestion

_KIND_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list such as [1,2]",
    dict: "a group of keys",
    type(None): "null",
}
_INSTANTIATED_KEYS = ("model", "dataloader.", "optimizer", "lr_multiplier", "train.hooks")


def declared(node: Any, key: str) -> dict[str, Any]:
    """The annotation of each name that the node at `key` may hold, where that is known."""
    if target := target_of(node):
        return {name: item.annotation for name, item in parameters_of(target).items()}
    schema: Any = {"train": TrainOptions}
    for name in key.split("."):
        kind = schema.get(name)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        schema = {item.name: item.type for item in fields}
    return schema


def kinds_of(annotation: Any) -> set[Any]:
    """The plain types that an annotation allows. It is empty if it names none of them."""
    origin = typing.get_origin(annotation) or annotation
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(kinds_of, typing.get_args(annotation)))
    if origin in (list, tuple, collections.abc.Sequence):
        return {list}
    if origin in (dict, collections.abc.Mapping) or dataclasses.is_dataclass(origin):
        return {dict}
    if origin is os.PathLike:
        return {str}
    return {origin} if isinstance(origin, type) and origin in _KIND_NAMES else set()


def kind_of(value: Any) -> Any:
    """The plain type of a value, or None for an object or a lazy call."""
    if isinstance(value, collections.abc.Mapping):
        return None if "_target_" in value else dict
    kinds = [(bool, bool), (numbers.Integral, int), (numbers.Real, float), (str | os.PathLike, str)]
    kinds += [(list | tuple | ListConfig, list), (type(None), type(None))]
    return next((kind for classes, kind in kinds if isinstance(value, classes)), None)


def check_kind(key: str, value: Any, kinds: set[Any]) -> None:
    kind = kind_of(value)
    if kind is None or kind in kinds or (kind is int and float in kinds) or kinds <= {type(None)}:
        return
    wanted = " or ".join(word for option, word in _KIND_NAMES.items() if option in kinds)
    raise UserError(f"{key} must be {wanted}, not {'null' if value is None else repr(value)}.")


def check_config(cfg: DictConfig) -> None:
    """Checks types under `train` and in calls of this package, and argument names in all calls."""
    for key, node in walk(cfg):
        if not isinstance(node, DictConfig):
            continue
        target = target_of(node)
        is_built_in = not target or str(getattr(target, "__module__", "")).startswith(
            "classifiers."
        )
        if not (is_built_in or key.startswith(_INSTANTIATED_KEYS)):
            continue
        annotations = declared(node, key)
        for name in map(str, node):
            if name in annotations and is_built_in:
                _check_value(f"{key}.{name}", node, name, annotations[name])
            elif target and name not in (*annotations, "_target_"):
                hint = suggestion(name, annotations)
                require("**" in annotations, f"{key}.{name} is not an argument of its call.{hint}")


def _check_value(key: str, node: DictConfig, name: str, annotation: Any) -> None:
    try:
        value = node[name]
    except OmegaConfBaseException as error:
        raise UserError(f"{key} has no value: {str(error).splitlines()[0]}") from error
    check_kind(key, value, kinds_of(annotation))
    if kind_of(value) is list:
        for option in (annotation, *typing.get_args(annotation)):
            if kinds_of(option) == {list} and typing.get_args(option) == (float,):
                for item in value:
                    check_kind(f"Each item of {key}", item, {float})
