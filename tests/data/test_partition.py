"""Hold-outs, folds and groups."""

import random
from collections import Counter

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from classifiers.data import ImageDataset
from classifiers.data.datasets.partition import Partition
from classifiers.data.index.catalog import VAL, CatalogBuilder
from classifiers.utils.errors import UserError
from tests.helpers import write


def catalog_of(labels, groups=None):
    """Image `n` is called `n`. Returns the catalog, and the image in each of its rows."""
    builder = CatalogBuilder("")
    builder.multi_label = not isinstance(labels[0], str)
    for n, label in enumerate(labels):
        builder.add([str(n)], label, groups=[groups[n]] if groups else ())
    catalog = builder.build("")
    return catalog, [int(catalog.name(row)) for row in range(len(catalog))]


def validation(labels, groups=None, **keys):
    catalog, images = catalog_of(labels, groups)
    return [images[row] for row in np.flatnonzero(Partition(**keys).splits(catalog) == VAL)]


def folds_of(labels, groups=None, count=5):
    folds = [validation(labels, groups, folds=count, fold=fold) for fold in range(count)]
    assert sorted(n for fold in folds for n in fold) == list(range(len(labels)))
    return folds


def spread(folds, labels):
    """The most by which a label's count differs between two folds."""
    sets = [[own] if isinstance(own, str) else own for own in labels]
    counts = [Counter(name for n in fold for name in sets[n]) for fold in folds]
    return max(np.ptp([count[name] for count in counts]) for name in set().union(*sets))


def names(dataset):
    return {dataset.path(n).removeprefix(f"{dataset.root}/") for n in range(len(dataset))}


@pytest.mark.parametrize("seed", range(20))
def test_the_plain_hold_out_is_that_of_the_first_release(seed):
    rng = random.Random(seed)
    catalog, _ = catalog_of([str(int(rng.expovariate(0.1))) for _ in range(100)])
    mask = catalog.draws < (share := rng.choice([0.05, 0.2, 0.8])) * 2**32
    for label in range(len(catalog.classes)):
        rows = np.flatnonzero(catalog.labels == label)
        if mask[rows].all():
            mask[rows[catalog.draws[rows].argmax()]] = False
        elif len(rows) >= 3 and not mask[rows].any():
            mask[rows[catalog.draws[rows].argmin()]] = True
    assert (Partition(share).select(catalog, "val")[1] == mask).all()


def test_a_rare_label_is_tiny_and_a_rare_combination_is_not():
    rng = random.Random(0)
    labels = [rng.sample("abcdefghijklmnop", 5) for _ in range(400)] + [[]] * 20
    assert len(set(map(frozenset, labels))) > 350
    by_hash = set(validation(["one class"] * len(labels)))
    assert set(validation(labels)) == by_hash and 60 < len(by_hash) < 110

    lone, three = min(by_hash), sorted(set(range(400)) - by_hash)[:3]
    labels[lone].append("lone")
    for n in three:
        labels[n].append("three")
    held = set(validation(labels))
    assert by_hash - held == {lone} and len(held - by_hash) == len(held & set(three)) == 1


@pytest.mark.parametrize("seed", range(20))
def test_the_hold_out_keeps_groups_whole_and_every_class_in_training(seed):
    rng = random.Random(seed)
    groups = [f"{seed} {rng.randrange(2 + seed)}" for _ in range(120)]
    labels = [rng.choice("ab") if seed % 2 else rng.sample("abc", 2) for _ in groups]
    held = set(validation(labels, groups))
    sides = held, set(range(120)) - held
    assert not set.intersection(*({groups[n] for n in side} for side in sides))
    assert all({c for n in side for c in labels[n]} == set().union(*labels) for side in sides)


@pytest.mark.parametrize("seed", range(10))
def test_folds_are_balanced_to_one_image(seed):
    rng = random.Random(seed)
    labels = [str(int(rng.expovariate(0.3))) for _ in range(rng.randrange(7, 200))]
    folds = folds_of(labels, count=rng.randrange(2, 8))
    assert spread(folds, labels) <= 1 and np.ptp(list(map(len, folds))) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_folds_balance_each_of_several_labels(seed):
    rng = random.Random(seed)
    labels = [[str(k) for k in range(10) if rng.random() < 0.5 / (k + 1)] for _ in range(300)]
    folds = folds_of(labels)
    assert spread(folds, labels) <= 3 and np.ptp(list(map(len, folds))) <= 3


def test_folds_of_groups_are_as_balanced_as_scikit_learns():
    ours = theirs = 0
    for rng in map(random.Random, range(10)):
        groups = [str(int(rng.expovariate(0.04))) for _ in range(400)]
        labels = ["abc"[int(g) % 3] if rng.random() < 0.7 else rng.choice("abcd") for g in groups]
        folds = folds_of(labels, groups)
        assert sum(len({groups[n] for n in fold}) for fold in folds) == len(set(groups))
        ours += spread(folds, labels)
        peer = [fold for _, fold in StratifiedGroupKFold(5).split(labels, labels, groups)]
        theirs += spread(peer, labels)
    assert ours <= theirs


@pytest.fixture
def patients(tmp_path):
    for n in range(60):
        write(tmp_path / f"data/{'ab'[n % 2]}/p{n // 5}_{n}.jpg", str(n))
    return tmp_path / "data"


def test_groups_from_paths(patients):
    def people(split, root=patients, **keys):
        return {name[2:].split("_")[0] for name in names(ImageDataset(root, split, **keys))}

    assert people("train") & people("val")
    for keys in ({}, {"folds": 3, "fold": 2}):
        keys["group_pattern"] = r"^./(p\d+)_"
        assert len(people("train", **keys)) + len(people("val", **keys)) == 12
    assert len(ImageDataset(patients.parent, "val", folds=3, group_pattern=r"^data/./(p\d+)")) == 20


def test_folds_leave_the_datasets_own_validation_out(digits):
    folds = [names(ImageDataset(digits, "val", folds=4, fold=fold)) for fold in range(4)]
    assert set().union(*folds) == names(ImageDataset(digits, "train"))
    assert names(ImageDataset(digits, "train", folds=4)) == set().union(*folds[1:])
    assert names(ImageDataset(digits, "test", folds=4)) == names(ImageDataset(digits, "val"))


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"fold": 1}, "such as folds=5"),
        ({"folds": 1}, "2 or more"),
        ({"folds": 3, "fold": 3}, "from 0 to 2"),
        ({"folds": 13, "group_pattern": r"p\d+"}, "12 groups of training images"),
        ({"group_pattern": "(p"}, "not a regular expression"),
        ({"group_pattern": "(p1)_"}, "finds no group in a/p0_0.jpg.* and 52 more"),
        ({"group_pattern": "p", "group_column": 2}, "not both"),
    ],
)
def test_keys_that_cannot_work(patients, keys, message):
    with pytest.raises(UserError, match=message):
        ImageDataset(patients, **keys)
