"""Training for numbers, several outputs and partly unknown labels."""

import shutil

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from classifiers.checkpoint import open_checkpoint
from classifiers.engine.job import read_config
from classifiers.engine.setup.resolve import resolve
from tests.engine.test_cropping import RECIPE
from tests.engine.test_resume import EVERYTHING, stop
from tests.engine.test_train import PLAIN
from tests.helpers import encode, write

DATASET = "dataloader.train.dataset"
NUMBER = [f"{DATASET}.number_column=price"]
MIX = [*NUMBER, f"{DATASET}.label_column=[side,red]"]
FLAGS = [f"{DATASET}.label_column=[red,left]"]
SHORT = ["train.max_iter=6", "optimizer.lr=0.02", "train.store_known_images=false"]


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """A green bar on one side, whose height is the price. A third of training's cells are blank."""
    root, rng = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    for split, count in (("train", 72), ("val", 16)):
        lines = ["file,side,red,left,price"]
        for number in range(count):
            side, red, height = rng.integers(2), rng.integers(2), rng.integers(4, 29)
            pixels = rng.integers(0, 20, (32, 32, 3), np.uint8)
            pixels[:height, 16 * side : 16 * side + 16, 1] = 200
            pixels[30:, :, 0] = 250 * red
            write(root / f"images/{split}{number}.png", encode(Image.fromarray(pixels), "PNG"))
            cells = [["west", "east"][side], red, 1 - side, 5000.5 + 100 * height]
            cells = ["" if split == "train" and rng.random() < 1 / 3 else cell for cell in cells]
            lines.append(",".join(map(str, [f"images/{split}{number}.png", *cells])))
        write(root / f"{split}.csv", "\n".join(lines))
    return root


@pytest.fixture
def run(run, bars):
    run.runs.data = bars
    return run


def test_fewshot_learns_every_output_in_the_users_units(run, tmp_path, monkeypatch):
    monkeypatch.setattr("classifiers.tasks.linear_heads._PENALTIES", (3,))  # only to be quick
    run.config = write(tmp_path / "fewshot.py", RECIPE.format(recipe="fewshot"))
    outputs = run.train(*MIX).scores["outputs"]
    assert outputs["side"]["accuracy"] == outputs["red"]["accuracy"] == 1
    assert outputs["price"]["r2"] > 0.9 and 1 < outputs["price"]["mae"] < 200
    assert "ridge regression" in run.output


@pytest.mark.parametrize(
    "columns", [MIX, *(pytest.param(keys, marks=pytest.mark.slow) for keys in (NUMBER, FLAGS))]
)
def test_a_resumed_run_is_identical(run, columns):
    unbalanced = [key for key in EVERYTHING if "class_weights" not in key]
    arguments = [*columns, *SHORT, *(unbalanced if columns is NUMBER else EVERYTHING)]
    expected = run.sibling("whole").train(*arguments)
    assert all(np.isfinite(line["total_loss"]) for line in expected.metrics)
    stop(run, *arguments, STOP_AT=2).train("--resume", *arguments).assert_equals(expected)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [MIX, NUMBER, FLAGS])
def test_two_processes_give_the_weights_of_one(run, columns):
    two = run.sibling("two").spawn("--num-gpus", "2", *PLAIN, *columns, *SHORT)
    run.train(*PLAIN, *columns, *SHORT)
    torch.testing.assert_close(two.checkpoint()["model"], run.checkpoint()["model"])
    assert two.scores["loss"] == pytest.approx(run.scores["loss"], rel=1e-4)


def test_a_run_that_resumes_on_changed_data_keeps_its_scale(run, bars, tmp_path):
    run.runs.data = root = shutil.copytree(bars, tmp_path / "data")
    stop(run, *NUMBER, *SHORT, STOP_AT=2)
    before = open_checkpoint(next(run.folder.glob("model_0*.pth"))).card.targets
    write(root / "train.csv", (root / "train.csv").read_text().replace(",5", ",8"))
    assert "has changed" in run.refused("--resume", *NUMBER, *SHORT)
    run.train("--resume", *NUMBER, *SHORT, "train.allow_changed_data=true")
    assert open_checkpoint(run.folder / "model_final.pth").card.targets == before


def test_each_output_is_balanced_among_its_known_labels(run, bars):
    keys = [f"{DATASET}.root={bars}", "model.class_weights=balanced", *MIX]
    resolved = resolve(read_config(run.config, keys))
    weights = dict(
        zip(resolved.card.class_names, OmegaConf.to_object(resolved.cfg.model.class_weights))
    )
    sides, reds = zip(*(line.split(",")[1:3] for line in (bars / "train.csv").read_text().split()))
    west, east = sides.count("west"), sides.count("east")
    assert weights == pytest.approx(
        {
            "side=west": (west + east) / 2 / west,
            "side=east": (west + east) / 2 / east,
            "red": reds.count("0") / reds.count("1"),
            "price": 1,
        }
    )


def test_keys_that_have_no_meaning_for_a_number_are_refused(run):
    assert "predicts only numbers" in run.refused(*NUMBER, "model.class_weights=balanced")
    assert "The data has a number for each image" in run.refused(*NUMBER, "model.task=multi_label")
