"""Imports point one way and form no circle. docs/architecture.md describes the layers.

The imports are read from the syntax tree, so those inside functions and under `TYPE_CHECKING`
count like any other.
"""

import ast
import functools
import graphlib
import importlib.util
from collections.abc import Iterator

import pytest

from tests.helpers import ROOT

# Lowest first. A package may import from earlier rows, but not from its own row or a later one.
PACKAGES = [
    ["runtime"],
    ["utils"],
    ["outputs"],
    ["config", "checkpoint", "device"],
    ["tasks"],
    ["data"],
    ["modeling"],
    ["solver"],
    ["inference"],
    ["evaluation"],
    ["reporting"],
    ["audit", "deploy"],
    ["engine", "labelling"],
    ["auto"],
    ["api", "benchmark"],
    ["doctor"],
    ["cli"],
    ["__main__"],
]
# The same for the parts of `data`. Its other modules stand above all of these.
DATA_PARTS = [
    ["limits"],
    ["images"],
    ["transforms"],
    ["index"],
    ["storage"],
    ["tables"],
    ["layouts"],
    ["datasets"],
    ["loading"],
    ["packing"],
    ["inherit_options"],
    ["splits"],
]

FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for folder in ("classifiers", "classifiers/runtime")  # the second is a link
    for file in sorted((ROOT / folder).rglob("*.py*"))
    if file.suffix in (".py", ".pyi")  # a stub stands for the C extension
}


def imported_names(source: str, package: str) -> Iterator[str]:
    """Yields the full dotted name of everything that `source`, a module in `package`, imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


@functools.cache
def names_imported_by(module: str) -> list[str]:
    file = FILES[module]
    return list(imported_names(file.read_text(), ".".join(file.parent.relative_to(ROOT).parts)))


def module_of(name: str) -> str:
    """The project's module that holds a dotted name, or "" for a name from a library."""
    while name and name not in FILES:
        name = name.rpartition(".")[0]
    return name


def part_below(package: str, module: str) -> str | None:
    """The module or subpackage, directly in `package`, to which `module` belongs."""
    if not module.startswith(f"{package}."):
        return None
    return module.removeprefix(f"{package}.").partition(".")[0]


@pytest.fixture(scope="module")
def imports() -> dict[str, set[str]]:
    """The project's modules that each of its modules imports.

    The top package is left out as a target. It imports the public names on first use only, so any
    module may read `__version__` from it.
    """
    return {
        module: set(map(module_of, names_imported_by(module))) - {"", "classifiers", module}
        for module in FILES
    }


def imports_between_parts(
    package: str, imports: dict[str, set[str]]
) -> Iterator[tuple[str, str, str]]:
    """Yields the importing part of `package`, the imported part, and a line for the report."""
    for module, targets in imports.items():
        for target in sorted(targets):
            user, used = part_below(package, module), part_below(package, target)
            if user and used and user != used:
                yield user, used, f"{module} imports {target}"


def levels_of(layers: list[list[str]]) -> dict[str, int]:
    return {name: level for level, names in enumerate(layers) for name in names}


def find_circle(graph: dict[str, set[str]]) -> str | None:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_every_form_of_import_is_seen():
    source = "import a.b\nif TYPE_CHECKING:\n from c import d\ndef f():\n from ..e import g"
    assert set(imported_names(source, "top.inner")) == {"a.b", "c.d", "top.e.g"}
    assert find_circle({"a": {"b"}, "b": {"a"}}) and not find_circle({"a": {"b"}, "b": set()})


def test_packages_import_only_from_lower_layers(imports):
    levels = levels_of(PACKAGES)
    assert {part_below("classifiers", module) for module in FILES} - {None} == set(levels)
    edges = imports_between_parts("classifiers", imports)
    assert [line for user, used, line in edges if levels[used] >= levels[user]] == []


def test_the_parts_of_data_import_only_from_lower_layers(imports):
    levels, top = levels_of(DATA_PARTS), len(DATA_PARTS)
    subpackages = {file.parent.name for file in (ROOT / "classifiers/data").glob("*/__init__.py")}
    assert subpackages <= set(levels)
    edges = imports_between_parts("classifiers.data", imports)
    assert [
        line
        for user, used, line in edges
        if user in levels and levels.get(used, top) >= levels[user]
    ] == []


def test_modules_form_no_circle(imports):
    assert find_circle(imports) is None


def test_the_parts_of_each_package_form_no_circle(imports):
    circles = {}
    for package in (module for module, file in FILES.items() if file.name == "__init__.py"):
        graph: dict[str, set[str]] = {}
        for user, used, _ in imports_between_parts(package, imports):
            graph.setdefault(user, set()).add(used)
        if circle := find_circle(graph):
            circles[package] = circle
    assert circles == {}


def test_data_passes_no_state_in_context_variables():
    modules = [module for module in FILES if f"{module}.".startswith("classifiers.data.")]
    assert [
        module
        for module in modules
        if any(name.partition(".")[0] == "contextvars" for name in names_imported_by(module))
    ] == []
