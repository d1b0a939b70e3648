"""Looking into lazy calls, and building them."""

import contextlib
import inspect
from collections import UserList
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from detectron2.config import instantiate
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf, read_write

from classifiers.errors import UserError


def target_of(node: Any) -> Any:
    """What a lazy call calls. None for anything else."""
    target = node.get("_target_") if isinstance(node, Mapping) else None
    if not isinstance(target, str):
        return target if callable(target) else None
    try:
        return locate(target)
    except ImportError as error:
        raise UserError(f"The config calls {target}, which cannot be imported.") from error


def calls(node: Any, *targets: Any) -> bool:
    """Whether `node` is a lazy call of one of `targets`, or of a subclass."""
    found = target_of(node)
    bases = found.__mro__ if isinstance(found, type) else (found,)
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
    """`node` and all below it, with dotted keys. Interpolations are not followed."""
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
    """Sets those of the keys that are null or absent."""
    for key, value in values.items():
        if node.get(key) is None:
            node[key] = value


def verbatim(names: Iterable[str]) -> UserList[str]:
    """A list that OmegaConf leaves as it is. It would take `${x}` and `???` for its own syntax."""
    return UserList(names)
