"""Imports point one way. docs/architecture.md draws the layers."""

import re

from tests.helpers import ROOT

LAYERS = [
    ["credentials", "errors", "interrupts"],
    ["files", "logs", "sizes"],
    ["outputs"],
    ["config", "checkpoint", "device"],
    ["data", "modeling"],
    ["solver", "pages"],
    ["evaluation"],
    ["engine", "audit", "deploy"],
    ["api", "benchmark"],
    ["doctor"],
    ["cli"],
]


def test_no_package_imports_from_its_own_layer_or_above():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    for file in (ROOT / "classifiers").rglob("*.py"):
        own = file.relative_to(ROOT / "classifiers").parts[0].removesuffix(".py")
        if not own.startswith("__"):
            for used in set(
                re.findall(r"from classifiers\.([\w]+)[\w.]* import", file.read_text())
            ) - {own}:
                assert level[used] < level[own], f"{file} imports {used}"
