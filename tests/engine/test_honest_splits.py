"""Labels that can only be memorised score like chance, however the images are repeated."""

import json

import numpy as np
import pytest
from PIL import Image

from classifiers.data import ImageDataset, build_data_loader
from classifiers.data.splits import Split
from classifiers.inference.features import groups_at
from tests.helpers import encode, succeeds, write

TRAIN = "dataloader.train.dataset."
CONFIG = """
from detectron2.config import LazyCall as L
from torch import nn

from classifiers import get_config

_recipe = get_config("demo")
dataloader, lr_multiplier = _recipe.dataloader, _recipe.lr_multiplier
model, optimizer, train = _recipe.model, _recipe.optimizer, _recipe.train


def linear(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, num_classes))


model.model = L(linear)(num_classes=None)
train.max_iter, train.eval_period, train.log_period = 50, 50, 50
dataloader.train.num_workers = dataloader.test.num_workers = 0
"""


def noise(seed, shot=0):
    """Shots of one seed look alike, but are different files."""
    pixels = np.random.default_rng(seed).integers(0, 250, (8, 8, 3), np.uint8) + shot
    return encode(Image.fromarray(pixels).resize((32, 32), Image.NEAREST), "PNG")


def patients(root):
    lines = ["path,label,patient_id\n"]
    for n in range(240):
        write(root / f"images/{n}.png", noise(n // 6, n % 6))
        lines.append(f"images/{n}.png,{'ab'[n // 6 % 2]},P{n // 6}\n")
    write(root / "labels.csv", "".join(lines))
    return "group_column=false", "Images with the same 'patient_id' are kept on one side"


def copies(root):
    for n in range(240):
        write(root / "ab"[n // 4 % 2] / f"{n}.png", noise(n // 4))
    return "keep_copies=true", "240 images have identical copies"


def copied_val(root):
    for n in range(80):
        for split in ("train", "val") if n < 40 else ("train",):
            write(root / split / "ab"[n % 2] / f"{n}.png", noise(n))
    return "keep_copies=true", "40 training images are left out"


@pytest.mark.parametrize("write_dataset", [patients, copies, copied_val])
def test_memorising_earns_nothing(run, tmp_path, write_dataset):
    key, notice = write_dataset(root := tmp_path / "data")
    run.runs.data, run.config = root, write(tmp_path / "linear.py", CONFIG)
    assert notice in run.train().output
    leaky = run.sibling("leaky").train(TRAIN + key, "train.score_training_images=true")
    assert run.scores["accuracy"] < 0.8 and leaky.scores["accuracy"] > 0.9


def test_check_lists_the_copies(tmp_path):
    for write_dataset, duplicates, leaks in ((copies, 60, 0), (copied_val, 40, 40)):
        write_dataset(root := tmp_path / write_dataset.__name__)
        succeeds("check", root, "--json", file := root.with_suffix(".json"))
        findings = json.loads(file.read_text())
        assert (len(findings["exact_duplicates"]), len(findings["leaks"])) == (duplicates, leaks)


def test_inner_folds_keep_copies_together(tmp_path):
    copies(tmp_path)
    dataset = ImageDataset(tmp_path, "all")
    groups = groups_at(Split(build_data_loader(dataset, 8, 0)), np.arange(240))
    pairs = {(group, dataset.read(index)) for index, group in enumerate(groups)}
    assert len(pairs) == len(set(groups)) == 60


def test_a_given_split_that_divides_groups_is_counted(run):
    run.train("train.max_iter=1", rf"{TRAIN}group_pattern=/(\d)/")
    assert run.scores["num_divided_groups"] == 10
