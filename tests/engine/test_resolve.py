"""What a config comes to, given the data and the weights."""

import shutil

import pytest
import torch
from detectron2.config import instantiate
from omegaconf import OmegaConf, ReadonlyConfigError
from PIL import Image

from classifiers import evaluate
from classifiers.config import dump_config, load_config
from classifiers.data.datasets import index_cache
from classifiers.engine.setup.resolve import resolve
from tests.config.test_recipes import NAMES
from tests.helpers import photo, succeeds, write_photos
from tests.marks import slow_except

WITH_STEPS = [name for name in NAMES if name != "fewshot"]
SMALL = ["dataloader.image_size=32", "dataloader.train_image_size=32"]
SMALL += ["dataloader.train.total_batch_size=4", "model.model.pretrained=false"]


@pytest.mark.parametrize("name", slow_except(WITH_STEPS, "cifar10", "demo"))
def test_plain_instantiate_gives_what_trains(name, run):
    run.config = name
    settings = [*SMALL, "train.max_iter=2", "train.log_period=1", "train.seed=3"]
    settings += ["model.mixup=0", "model.cutmix=0", "model.class_weights=balanced"]
    settings += ["train.lr_reference_batch=64", "train.amp.enabled=false"]
    settings += ["train.channels_last=false"]  # it adds in another order
    given = load_config(name, run.arguments(*settings)[2:])
    text, cfg = dump_config(given), resolve(given).cfg
    assert dump_config(given) == text
    with pytest.raises(ReadonlyConfigError):
        cfg.train.seed = 1

    torch.manual_seed(cfg.train.seed)
    model, schedule = instantiate(cfg.model), instantiate(cfg.lr_multiplier)
    parameters = instantiate({**cfg.optimizer.params, "model": model})
    optimizer = instantiate({**cfg.optimizer, "params": parameters})
    rates, losses = [group["lr"] for group in optimizer.param_groups], []
    for step, batch in zip(range(cfg.train.max_iter), instantiate(cfg.dataloader.train)):
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate * schedule(step / cfg.train.max_iter)
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    scores = evaluate(
        model, instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    )

    run.train(*settings)
    assert [line["total_loss"] for line in run.metrics] == pytest.approx(losses, rel=1e-4)
    assert scores["num_images"] == run.scores["num_images"] == 40
    assert scores["loss"] == pytest.approx(run.scores["loss"], rel=1e-3)
    for file in run.folder.glob("*.pth"):  # up to a gigabyte in all
        file.unlink()


def test_nothing_is_left_open_and_the_root_is_scanned_once(tmp_path, monkeypatch):
    scans, scan = [], index_cache.scan
    monkeypatch.setattr(
        index_cache, "scan", lambda root, *more: scans.append(root) or scan(root, *more)
    )
    root = write_photos(tmp_path / "data", ["${cat}", "???"], 5)
    cfg = resolve(load_config("finetune", [f"dataloader.train.dataset.root={root}"])).cfg
    expected = {
        "dataloader.image_size": 224,
        "dataloader.crop_ratio": 0.95,
        "dataloader.train.total_batch_size": 16,
        "dataloader.train.dataset.holdout": 0.2,
        "dataloader.test.dataset.split": "val",
        "dataloader.test.dataset.classes": ["${cat}", "???"],
        "model.model.num_classes": 2,
        "model.std": [0.229, 0.224, 0.225],
        "train.max_iter": 30 * 6 // 16,
    }
    assert {key: OmegaConf.select(cfg, key) for key in expected} == expected
    assert cfg.train.seed is not None and scans == [str(root)]


def write_bitmaps(root, first_seed):
    """Files of one size, so that only their content tells two such datasets apart."""
    for number in range(40):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        photo(seed=first_seed + number).save(folder / f"{number}.bmp")
    return root


@pytest.mark.parametrize("form", ["folder", "shrunk pack"])
def test_namesakes_are_two_datasets_and_a_copy_is_one(run, tmp_path, form):
    run.runs.data = write_bitmaps(tmp_path / "one", 0)
    other, copy = write_bitmaps(tmp_path / "other", 100), tmp_path / "copy"
    if form == "folder":
        shutil.copytree(run.runs.data, copy)
    else:
        succeeds("pack", run.runs.data, copy, "--short-side", 48)
        succeeds("pack", other, other := tmp_path / "packed", "--short-side", 48)

    def sizes(*arguments):
        run.train(*arguments, "train.max_iter=1")
        return run.checkpoint()["dataset"]["size"], run.scores["num_images"]

    assert sizes(f"dataloader.test.dataset.root={other}") == (40, 40)
    assert run.scores["num_trained_on"] == run.scores["num_left_out"] == 0
    trained, held_out = sizes("--overwrite", f"dataloader.test.dataset.root={copy}")
    assert trained + held_out == 40 and run.scores["num_trained_on"] == 0
    for root, count in ((other, 40), (copy, held_out)):
        assert sizes("--eval-only", "--resume", f"dataloader.test.dataset.root={root}")[1] == count


def test_a_run_does_not_resume_on_a_namesake(run, tmp_path):
    run.runs.data = write_bitmaps(tmp_path / "one", 0)
    run.train("train.max_iter=1")
    for file in run.runs.data.rglob("*.bmp"):
        Image.open(file).rotate(180).save(file)
    assert "dataset has changed" in run.refused("--resume", "train.max_iter=2")
