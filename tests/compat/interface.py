"""Lists the names, flags and keys that a version's user docs show. For `Version.call`."""

import argparse
import importlib
import inspect
import json
import pkgutil
import re

_PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def _is_in_package(thing):
    return getattr(thing, "__module__", "").startswith("classifiers.")


def documented_code(root):
    """All the code in a version's README, manual, notebooks and recipes, as one text.

    docs/architecture.md is left out, since it describes the internals for contributors.
    """
    pieces = [file.read_text() for file in root.glob("configs/**/*.py")]
    for file in (root / "README.md", *root.glob("docs/**/*.md")):
        if file.name != "architecture.md":
            pieces += re.findall(r"```.*?```|`[^`]+`", file.read_text(), re.DOTALL)
    for file in root.glob("examples/*.ipynb"):
        pieces += ["".join(cell["source"]) for cell in json.loads(file.read_text())["cells"]]
    return "\n".join(pieces)


def documented_words(root):
    return set(re.findall(r"[\w-]+", documented_code(root)))


def documented_names(root):
    """What the docs import or name by its full path, what they name of the top package's exports,
    and the members of those classes that they name. Each is a dotted path."""
    import classifiers

    code, words = documented_code(root), documented_words(root)
    names = set(re.findall(r"\bclassifiers(?:\.\w+)+", code))
    names |= {f"classifiers.{name}" for name in classifiers.__all__ if name in words}
    for module, imported in re.findall(r"from (classifiers\S*) import (\([^)]*|.*)", code):
        names |= {f"{module}.{name}" for name in re.findall(r"\w+", imported)}
    names = set(describe(names))  # This drops what is no Python name, such as classifiers.index.
    for name in list(names):
        for owner in filter(_is_in_package, getattr(pkgutil.resolve_name(name), "__mro__", ())):
            members = vars(owner).keys() & {*words, *_PROTOCOLS}
            names |= {f"{name}.{member}" for member in members}
    return sorted(names)


def recipe_targets(recipe):
    """The functions and classes that a recipe calls, by the names that its config.yaml stores."""
    from classifiers.config import dump_config, load_config

    return re.findall(r"_target_: (classifiers\S+)", dump_config(load_config(recipe)))


def describe(names):
    """The parameters of each name that exists, and its bases from other libraries."""
    described = {}
    for name in names:
        try:
            thing = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            if not _is_declared(name):
                continue
            thing = None
        bases = {
            base.__name__ for base in getattr(thing, "__mro__", ()) if not _is_in_package(base)
        }
        described[name] = parameters_of(thing), bases - {"ABC", "Generic", "Protocol"}
    return described


def _is_declared(name):
    """A property may become a field, which only instances have."""
    path, _, member = name.rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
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

    by_command = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        module = importlib.import_module(f"classifiers.cli.{command.replace('-', '_')}")
        module.add_arguments(parser)
        actions = dict(enumerate(parser._get_positional_actions())) | parser._option_string_actions
        by_command[command] = {
            name: {
                "action": type(action).__name__,
                "nargs": action.nargs,
                "default": repr(action.default),
                "required": action.required and action.nargs != "*",
                "choices": set(action.choices or ()),
            }
            for name, action in actions.items()
        }
    return by_command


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
