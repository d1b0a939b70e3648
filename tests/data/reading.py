"""What a root is read as, in a form that a test can spell out."""

import re
import shlex

import pytest
from detectron2.config import LazyCall, instantiate
from omegaconf import OmegaConf

from classifiers.config.overrides import apply_overrides
from classifiers.data import ImageDataset
from classifiers.data.index.catalog import SPLITS
from classifiers.data.index.read_options import format_keys
from classifiers.utils.errors import UserError
from tests.helpers import write


def make(root, files, **tables):
    """`labels_csv=TEXT` writes labels.csv, and `a__b_csv` writes a/b.csv."""
    for name in files.split() if isinstance(files, str) else files:
        write(root / name, b"")
    for name, text in tables.items():
        write(root / ".".join(name.replace("__", "/", 1).rsplit("_", 1)), text)
    return root


def contents(catalog):
    """(path, split, labels), sorted."""
    return sorted(
        (catalog.name(row).decode(), SPLITS[split], catalog.class_names(label))
        for row, (split, label) in enumerate(zip(catalog.splits, catalog.labels))
    )


def open_with(root, keys=""):
    """With `keys` as a shell and the command line's parser hand them over."""
    dataset = LazyCall(ImageDataset)(root=str(root), split="all")
    cfg = OmegaConf.create({"dataset": dataset}, flags={"allow_objects": True})
    return instantiate(apply_overrides(cfg, [f"dataset.{k}" for k in shlex.split(keys)]).dataset)


def read(root, keys=""):
    """The catalog, which must be the same with the chosen keys pasted in."""
    catalog = open_with(root, keys).catalog
    pasted = open_with(root, f"{keys} {format_keys(catalog.chosen)}").catalog
    assert (pasted.fingerprint, pasted.classes) == (catalog.fingerprint, catalog.classes)
    assert pasted.label_sets == catalog.label_sets and not pasted.chosen
    return catalog


def labels(root, keys=""):
    return ["+".join(own) for _, _, own in contents(read(root, keys))]


def notices(root, keys=""):
    return " ".join(read(root, keys).warnings)


def refusal(root, keys=""):
    with pytest.raises(UserError) as error:
        open_with(root, keys)
    return str(error.value)


def offers(root, keys=""):
    """The catalog of each reading that the refusal lists, by its keys as they would be pasted."""
    catalogs = {}
    for line, description in re.findall(r"^  (\S.*)\n +(.*)", refusal(root, keys), re.MULTILINE):
        place, added = (line[5:], "") if line.startswith("root=") else (root, line)
        catalog = catalogs[line] = open_with(place, f"{keys} {added}").catalog
        has_outputs = catalog.targets and not catalog.has_only_flags
        count = (
            f"{len(catalog.targets)} output" if has_outputs else f"{len(catalog.classes):,} class"
        )
        assert description.startswith(count)
        assert f"; {len(catalog):,} image" in description
    return catalogs
