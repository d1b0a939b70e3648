"""The defaults that save time: bfloat16, oneDNN, smaller first images and fewer evaluations."""

import numpy as np
import pytest
import torch
from PIL import Image

from classifiers import Predictor
from classifiers.checkpoint import open_checkpoint
from classifiers.device import kernels
from classifiers.engine.setup.length import Length
from classifiers.inference.loop import run_batches
from tests.engine.test_cropping import setup, write_shapes  # noqa: F401 (a fixture)
from tests.engine.test_resume import stop
from tests.helpers import assert_same, encode, write

SMALL_NETWORK = ["model.model.options.width=2", "train.max_iter=4", "train.seed=0"]
SMALL_NETWORK += ["dataloader.train.total_batch_size=2", "train.store_known_images=false"]
GROWING = ["dataloader.image_size=160", "train.max_iter=52", "dataloader.train.total_batch_size=2"]
GROWING += ["train.eval_period=0"]


@pytest.fixture
def native_bfloat16(monkeypatch):
    monkeypatch.setattr("classifiers.device.precision.has_native_bf16", lambda device: True)


def test_a_cpu_with_bfloat16_trains_in_it_and_scores_in_float32(run, native_bfloat16):
    run.config, keys = "demo", [*SMALL_NETWORK, "dataloader.image_size=96"]
    assert "training uses bfloat16" in run.train(*keys).output
    plain = run.sibling("plain").train(*keys, "train.amp.enabled=false")
    assert "uses bfloat16" not in plain.output
    assert run.metrics[-1]["total_loss"] != plain.metrics[-1]["total_loss"]

    results = Predictor(run.folder / "model_final.pth").predict(
        [r["path"] for r in run.predictions]
    )
    scored = [float(row["confidence"]) for row in run.predictions]
    assert [result.confidence for result in results] == pytest.approx(scored, abs=2e-6)


def test_small_images_and_custom_networks_stay_in_float32(run, native_bfloat16):
    assert "uses bfloat16" not in run.train("train.max_iter=1", "dataloader.image_size=96").output
    named = run.runs.new("named", "demo")
    assert "uses bfloat16" not in named.train(*SMALL_NETWORK).output


def test_onednn_gives_the_results_of_the_default_kernels(monkeypatch):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 512, batch_first=True).eval()
    network = torch.nn.Sequential(layer, torch.nn.Linear(256, 256, bias=False))
    tokens = torch.randn(65, 3, 256).transpose(0, 1)
    with torch.no_grad():
        expected = network(tokens)
    monkeypatch.setattr(kernels, "is_mkl_slow", lambda: True)
    with torch.profiler.profile() as profile:
        ((_, actual),) = run_batches(network, [tokens])
    assert "aten::mkldnn_linear" in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "training, validation, epochs, scored",
    [
        (100, 300, 30, [10, 20, 30]),
        (320, 324, 90, list(range(10, 91, 10))),
        (96, 100, 3, [1, 2, 3]),
        (8000, 2000, 3, [1, 2, 3]),
    ],
)
def test_a_large_validation_set_is_scored_less_often(training, validation, epochs, scored):
    length = Length(epochs * training // 16, training, 16).with_validation(validation)
    due = [n + 1 for n in range(length.max_iter) if length.is_evaluation_due(n, None)]
    assert [round(length.epochs_at(steps)) for steps in due] == scored
    assert sum(length.is_evaluation_due(n, 1) for n in range(length.max_iter)) == length.max_iter


def start_size_of(run):
    return open_checkpoint(run.folder / "model_final.pth").run.suggested["start_size"]


def test_training_starts_on_smaller_images_and_resumes_exactly(setup, tmp_path):  # noqa: F811
    run = setup("finetune", write_shapes(tmp_path / "data", ["diamond", "roof", "bar"]))
    assert start_size_of(run.train(*GROWING)) == 80
    stated = run.sibling("stated")
    stated.train(*GROWING, "dataloader.train.dataset.transform.start_size=80")
    assert_same(stated.checkpoint()["model"], run.checkpoint()["model"])

    stopped = run.sibling("stopped")
    stop(stopped, *GROWING, STOP_AT=20)
    assert_same(
        stopped.train(*GROWING, "--resume").checkpoint()["model"], run.checkpoint()["model"]
    )


def test_a_label_that_small_images_lose_keeps_the_full_size(setup, tmp_path):  # noqa: F811
    """Red and green lines, one pixel wide, cancel out at half the size."""
    rng = np.random.default_rng(0)
    for name in ("good", "defect"):
        for number in range(25):
            frame = np.full((160, 160, 3), 128, np.uint8)
            frame[:40] = rng.integers(60, 200, (40, 160, 1))
            if name == "defect":
                frame[60:, 20:140:2, 0], frame[60:, 21:140:2, 0] = 228, 28
                fade = np.hanning(120)[:, None]
                frame[60:, 20:140] = (128 + (frame[60:, 20:140] - 128.0) * fade).round()
            frame[:2, :2] = rng.integers(140, 180), 100, 100
            write(tmp_path / f"data/{name}/{number}.png", encode(Image.fromarray(frame), "PNG"))
    run = setup("finetune", tmp_path / "data").train(*GROWING)
    assert start_size_of(run) is None and "smaller images lost labels" in run.output


def test_the_last_evaluation_and_the_unknown_images_share_their_features(run, monkeypatch):
    from classifiers.modeling import ClassificationNet

    counts, features = [], ClassificationNet.features
    monkeypatch.setattr(
        ClassificationNet, "features", lambda self, x: counts.append(len(x)) or features(self, x)
    )
    run.config = "demo"
    keys = [key for key in SMALL_NETWORK if "store_known" not in key]
    swapped = ["dataloader.train.dataset.split=val", "dataloader.test.dataset.split=train"]
    scores = run.train(*keys, *swapped).scores
    assert scores["num_images"] == 160 and 160 < sum(counts) < 200
    rescored = run.train(*keys, *swapped, "--eval-only", "--resume").scores
    assert rescored["loss"] == pytest.approx(scores["loss"], rel=1e-5)
