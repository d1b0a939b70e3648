"""Inspects and instantiates the lazy calls in a config, and keeps users' text from being parsed."""

import contextlib
import inspect
import os
import pydoc
import re
import sys
from collections import UserList
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from detectron2.config import instantiate
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf, read_write

from classifiers.config.python_files import describe_error
from classifiers.utils.errors import UserError

_QUESTION_MARKS = "${oc.select:_text,'???'}"  # a bare `???` is OmegaConf's missing value


def target_of(node: Any) -> Any:
    """Returns the class or function that a lazy call calls, or None for any other node."""
    target = node.get("_target_") if isinstance(node, Mapping) else None
    if not isinstance(target, str):
        return target if callable(target) else None
    try:
        return locate(target)
    except pydoc.ErrorDuringImport as error:
        cause = describe_error(error.value or error)
        raise UserError(f"The config calls {target}, which cannot be imported.\n{cause}") from None
    except ImportError as error:
        module = target.partition(".")[0]
        advice = f"Check that `{module}` defines it."
        if module not in sys.modules:
            advice = (
                f"If {module}.py is your own module, use the Python config that is beside it, or "
                "add its folder to PYTHONPATH. If it is a package, install it."
            )
        raise UserError(f"The config calls {target}, which cannot be imported. {advice}") from error


def calls(node: Any, *targets: Any) -> bool:
    """Whether `node` is a lazy call of one of `targets`, or of a subclass."""
    called = target_of(node)
    bases = called.__mro__ if isinstance(called, type) else (called,)
    return any(target in bases for target in targets)


def parameters_of(target: Any) -> dict[str, inspect.Parameter]:
    """A callable's parameters. One that takes any keyword has an entry `**`."""
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return {"**": inspect.Parameter("unknown", inspect.Parameter.VAR_KEYWORD)}
    return {
        "**" if item.kind is item.VAR_KEYWORD else item.name: item
        for item in parameters
        if item.kind is not item.VAR_POSITIONAL
    }


def walk(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields `node` and every node below it, with dotted keys. Interpolations are not followed."""
    yield key, node
    if isinstance(node, DictConfig | ListConfig):
        names: Any = node.keys() if isinstance(node, DictConfig) else range(len(node))
        for name in names:
            if not OmegaConf.is_interpolation(node, name) and not OmegaConf.is_missing(node, name):
                yield from walk(node[name], f"{key}.{name}" if key else str(name))


def build(node: Any, **arguments: Any) -> Any:
    """detectron2's `instantiate`, with further arguments that never enter the config."""
    # A target may change a group of keys that it is given, even one of a read-only config.
    with read_write(node) if OmegaConf.is_config(node) else contextlib.nullcontext():
        return instantiate({**node, **arguments} if arguments and target_of(node) else node)


def fill(node: DictConfig, **values: Any) -> None:
    """Sets each of the keys that is null or absent. Text is escaped as by `literal`."""
    for key, value in values.items():
        if node.get(key) is None:
            is_list = isinstance(value, list | tuple)
            node[key] = verbatim(value) if is_list and _has_syntax(value) else literal(value)


def literal(value: Any) -> Any:
    """Converts `value` to YAML's types, and escapes text so that OmegaConf does not interpolate it.

    Text from a file or a dataset must pass through this function before it enters a config.
    """
    if isinstance(value, str | os.PathLike):
        text = re.sub(r"(\\+)(\$\{)?|\$\{", _escape, os.fspath(value))
        return _QUESTION_MARKS if text == "???" else text
    if isinstance(value, np.generic | np.ndarray):
        return literal(value.tolist())
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return list(map(literal, value)) if isinstance(value, list | tuple) else value


def _escape(match: re.Match[str]) -> str:
    """Backslashes are special only before `${`."""
    backslashes = match[1] or ""
    return backslashes * 2 + r"\${" if match[0].endswith("${") else backslashes


def verbatim(names: Iterable[Any]) -> UserList[Any]:
    """Wraps a list so that OmegaConf does not interpret `${x}` or `???` in its items."""
    return UserList(names)


def _has_syntax(items: Iterable[Any]) -> bool:
    return any(isinstance(item, str) and literal(item) != item for item in _leaves(items))


def _leaves(items: Iterable[Any]) -> Iterator[Any]:
    """Yields the items, and in place of a plain mapping its values and those of its lists."""
    for item in items:
        if isinstance(item, dict) and "_target_" not in item:
            for value in item.values():
                yield from value if isinstance(value, list) else [value]
        else:
            yield item


def protect_lists(cfg: DictConfig) -> None:
    """Makes each list of escaped text `verbatim`.

    `instantiate` rebuilds a list from its resolved items, and would interpolate them after all.
    """
    for _, node in list(walk(cfg)):
        for name in map(str, node) if isinstance(node, DictConfig) and "_target_" in node else ():
            if OmegaConf.is_interpolation(node, name) or OmegaConf.is_missing(node, name):
                continue
            if isinstance(items := node[name], ListConfig):
                written: Any = OmegaConf.to_container(items)
                if all(map(_is_literal, _leaves(written))) and _has_syntax(written):
                    texts: Any = OmegaConf.to_container(items, resolve=True)
                    node[name] = verbatim(texts)


def _is_literal(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, int | float | None)
    return item == _QUESTION_MARKS or (item != "???" and "${" not in item.replace(r"\${", ""))
