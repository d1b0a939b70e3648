"""The names, flags and keys that a version offers, as plain data. For `Version.call`."""

import argparse
import functools
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

# No package exports these, but scripts have reason to call them.
_ALSO_PUBLIC = {
    "data.pack": ["pack_dataset"],
    "deploy.export": ["export"],
    "deploy.restore": ["restore"],
    "engine.job": ["read_config", "open_job"],
    "engine.launch": ["Rank"],
    "engine.test": ["do_test"],
    "engine.train": ["do_train"],
    "engine.trainer": ["Trainer"],
    "modeling.networks": ["pretrained_classes", "pretrained_preprocessing"],
    "modeling.weights": ["head_names", "load_weights"],
}
_PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("classifiers.")


def public_names():
    """As `module:name` and `module:Class.member`."""
    import classifiers.errors

    modules = {f"classifiers.{module}": names for module, names in _ALSO_PUBLIC.items()}
    modules["classifiers.errors"] = [
        name for name, item in vars(classifiers.errors).items() if _is_ours(item) and name[0] != "_"
    ]
    root = Path(classifiers.__file__).parents[1]
    for file in root.glob("classifiers/**/__init__.py"):
        package = ".".join(file.parent.relative_to(root).parts)
        modules[package] = getattr(importlib.import_module(package), "__all__", [])
    found = {f"{module}:{name}" for module, names in modules.items() for name in names}
    for name in list(found):
        for owner in filter(_is_ours, getattr(pkgutil.resolve_name(name), "__mro__", ())):
            found |= {f"{name}.{key}" for key in vars(owner) if key[0] != "_" or key in _PROTOCOLS}
    return sorted(found)


def describe(names):
    """The parameters of each name that exists, and its bases from other libraries."""
    found = {}
    for name in names:
        try:
            thing = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            if not _is_declared(name):
                continue
            thing = None
        bases = {base.__name__ for base in getattr(thing, "__mro__", ()) if not _is_ours(base)}
        found[name] = parameters_of(thing), bases - {"ABC", "Generic", "Protocol"}
    return found


def _is_declared(name):
    """A property may become a field, which only instances have."""
    module, _, path = name.partition(":")
    *owners, member = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return any(member in inspect.get_annotations(base) for base in getattr(owner, "__mro__", ()))


def parameters_of(thing):
    """Each name's kind, and its default as text. None for what is not called, or does not say."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    return {
        item.name: (
            item.kind,
            None if item.default is item.empty else re.sub(r" at 0x\w+", "", repr(item.default)),
        )
        for item in parameters
    }


def flags():
    """By command and flag. A positional argument goes by its position."""
    from classifiers.cli import COMMANDS

    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        module = importlib.import_module(f"classifiers.cli.{command.replace('-', '_')}")
        module.add_arguments(parser)
        actions = dict(enumerate(parser._get_positional_actions())) | parser._option_string_actions
        found[command] = {
            name: {
                "action": type(action).__name__,
                "nargs": action.nargs,
                "default": repr(action.default),
                "required": action.required and action.nargs != "*",
                "choices": set(action.choices or ()),
            }
            for name, action in actions.items()
        }
    return found


def overrides_of(recipe):
    """Every key of a recipe, set to the value that it has."""
    from omegaconf import OmegaConf

    from classifiers.config import load_config

    def visit(node, prefix):
        for key, value in node.items():
            if isinstance(value, dict):
                yield from visit(value, f"{prefix}{key}.")
            elif key != "_target_":
                yield f"{prefix}{key}={json.dumps(value)}"

    return list(visit(OmegaConf.to_container(load_config(recipe), resolve=True), ""))


def load_recipe(recipe, overrides):
    from classifiers.config import load_config

    load_config(recipe, overrides)
