"""That the benchmarks run and add up. No test asserts a speed."""

import json

import pytest
from PIL import Image

from classifiers.benchmark import loaders, timing
from classifiers.data import ImageDataset, TrainTransform
from classifiers.device import CPU
from classifiers.engine.trainer import Trainer
from tests.helpers import TINY, encode, succeeds, write, write_photos

SMALL = ["-j", 0, "-b", 2]
BRIEF = ["--rounds", 1, "--seconds", 0]


def test_only_the_steady_state_counts(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def start(seed):
        clock[0] += 100  # starting up
        yield from [8] * 4  # prefetched
        while True:
            clock[0] += 2
            yield from [8, 8]  # two workers finish together

    speeds = timing.race({"only": timing.Contender(start, prefetch=4, burst=2)}, CPU, 2, seconds=5)
    assert speeds["only"].rounds == [8, 8]


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_the_loader_benchmark_on_a_tiny_dataset(tmp_path, workers):
    root = write_photos(tmp_path / "data", count=2)
    arguments = [
        "--data",
        root,
        "-j",
        workers,
        "-b",
        6,
        "--accimage",
        "--json",
        tmp_path / "a.json",
    ]
    output = succeeds("benchmark-loader", *arguments, *BRIEF)
    results = json.loads((tmp_path / "a.json").read_text())
    assert results.keys() >= {
        "native",
        "torchvision",
        "torchvision-v2",
        "timm",
        "native evaluation",
    }
    for figures in results.values():
        rate = figures["images_per_second"]
        assert (figures["ms_per_batch"], figures["minutes_per_dataset"]) == pytest.approx(
            (6000 / rate, 4 / rate / 60)
        )
    for words in (
        "minutes/dataset",
        "ms/batch",
        "ms/image",
        "images/s",
        "accimage is not installed",
    ):
        assert words in output


@pytest.mark.parametrize("policy", ["rand", "trivial", "timm"])
@pytest.mark.slow
def test_every_peer_augments(tmp_path, policy):
    grey = encode(Image.new("RGB", (40, 30), (90, 90, 90)))
    for name in ("a/0.jpg", "b/0.jpg"):
        write(tmp_path / name, grey)
    for augment in (None, policy):
        transform = TrainTransform(16, augment=augment)
        work = loaders.Workload(ImageDataset(tmp_path, "all"), transform, 64, 0, CPU)
        for peer in (loaders.torchvision_loader, loaders.timm_loader):
            images, _ = next(iter(peer(work, 0)))
            assert (len(images.unique(dim=0)) > 1) == bool(augment)
    output = succeeds("benchmark-loader", "--data", tmp_path, "--augment", policy, *SMALL, *BRIEF)
    assert "x timm" in output and "evaluation" not in output


@pytest.mark.slow
def test_a_recipes_loader_with_a_sweep_and_a_pack(digits, tmp_path):
    succeeds("pack", digits, tmp_path / "raw", "--raw")
    arguments = [
        "--config-file",
        "demo",
        f"dataloader.train.dataset.root={digits}",
        "-j",
        0,
        "--sweep",
        "--gil",
    ]
    succeeds(
        "benchmark-loader",
        *arguments,
        "--pack",
        tmp_path / "raw",
        "--json",
        tmp_path / "a.json",
        *BRIEF,
    )
    results = json.loads((tmp_path / "a.json").read_text())
    assert (
        f"native -j {results['native']['recommended_workers']}" in results
        and "native raw" in results
    )
    assert 0 < results["native"]["gil_share"] < 1


@pytest.mark.slow
def test_packs_of_one_name_each_get_a_row(digits, tmp_path):
    packs = [tmp_path / place / "pack" for place in ("disk", "share")]
    arguments = ["--config-file", "demo", f"dataloader.train.dataset.root={digits}", "-j", 0]
    for pack in packs:
        succeeds("pack", digits, pack)
        arguments += ["--pack", pack]
    output = succeeds("benchmark-loader", *arguments, *BRIEF)
    assert all(f"native {pack}" in output for pack in packs) and "\r" not in output


def test_the_training_benchmark(digits, tmp_path):
    places = [f"dataloader.train.dataset.root={digits}", f"train.output_dir={tmp_path}/unused"]
    output = succeeds(
        "benchmark-train", "--config-file", TINY, *places, "--json", tmp_path / "a.json", *BRIEF
    )
    results = json.loads((tmp_path / "a.json").read_text())
    assert list(results) == ["native", "synthetic", "plain", "timm", "timm bare"]
    assert (
        f"bound by {results['native']['bound_by']}" in output and not (tmp_path / "unused").exists()
    )


def test_training_warns_once_when_it_mostly_waits(run, monkeypatch):
    step = Trainer.run_step

    def starved(trainer):
        step(trainer)
        trainer.meter.seconds += 100
        trainer.meter.data_seconds += 90

    monkeypatch.setattr(Trainer, "run_step", starved)
    assert run.train("train.max_iter=80").output.count("waits for data 90% of the time") == 1
