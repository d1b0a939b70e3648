"""What a root is read as, in a form that a test can spell out."""

import shlex

from detectron2.config import LazyCall, instantiate
from omegaconf import OmegaConf

from classifiers.config.overrides import apply_overrides
from classifiers.data import ImageDataset
from classifiers.data.sources.catalog import SPLITS
from classifiers.data.sources.options import format_keys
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
    sets = catalog.label_sets or [[n] for n in range(len(catalog.classes))]
    return sorted(
        (catalog.name(row).decode(), SPLITS[split], [catalog.classes[n] for n in sets[label]])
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
