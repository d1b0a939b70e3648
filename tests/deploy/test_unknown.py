"""What a run keeps of its training images, and the images that it then rejects."""

import signal
import threading

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from classifiers import Predictor, UserError
from classifiers.checkpoint import OODFeatures, open_checkpoint
from classifiers.device import Device
from classifiers.engine.hooks import ood_features as hook
from classifiers.utils.errors import Stopped
from tests.helpers import TINY, assert_same, read_rows, succeeds, write_photos

WORST = ["train.best_metric=val_loss", "train.lower_is_better=false", "train.eval_period=5"]


def assert_own_features(predictor, digits):
    expected = torch.nn.functional.normalize(torch.tensor(predictor.embed(digits / "train")))
    assert torch.allclose(predictor.restored.ood_features.features.float(), expected, atol=1e-3)


def test_a_twentieth_of_further_known_images_is_rejected():
    torch.manual_seed(0)
    further = torch.randn(2000, 8) + 2
    for held_out in (0, 39):
        draws = ((torch.randn(200, 8) + 2, torch.randn(held_out, 8) + 2) for _ in range(100))
        shares = [
            float(OODFeatures.fit(*draw).is_unknown(further).float().mean()) for draw in draws
        ]
        assert np.mean(shares) == pytest.approx(0.05, abs=0.012)


def test_the_distance_is_that_to_the_nearest_training_image(trained, digits):
    predictor = Predictor(trained.folder / "model_final.pth", reject_unknown=True)
    training, held_out = predictor.embed(digits / "train"), predictor.embed(digits / "val")
    search = NearestNeighbors(n_neighbors=1, metric="cosine").fit(training)
    distances, known = search.kneighbors(held_out)[0][:, 0], predictor.restored.ood_features
    assert 0 < known.threshold - np.sort(distances)[-2] < 1.5e-3
    results = predictor(digits / "val")
    assert [result.unknown for result in results] == list(distances == distances.max())
    plain = Predictor(trained.folder / "model_final.pth")(digits / "val")
    assert {result.unknown for result in plain} == {None}
    assert [r.confidence for r in results] == pytest.approx([r.confidence for r in plain], abs=1e-5)


def test_the_column(trained, digits, tmp_path):
    inputs = [digits / "train/0", write_photos(tmp_path / "photos")]
    arguments = [trained.folder / "model_best.pth", *inputs, "--output", tmp_path / "a.csv"]
    for _ in range(2):
        assert "8 unknown" in succeeds("predict", *arguments, "--reject-unknown")
    rows = read_rows(tmp_path / "a.csv")
    assert [row["unknown"] for row in rows] == ["false"] * (len(rows) - 8) + ["true"] * 8


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.drill)])
def test_each_set_of_weights_has_its_own(run, digits, processes):
    arguments = [*WORST, "train.ema.enabled=true", "train.ema.decay=0.9", "--num-gpus", processes]
    (run.train if processes == 1 else run.spawn)(*arguments)
    assert run.checkpoint("model_best.pth")["iteration"] < run.checkpoint()["iteration"]
    for name in ("model_best.pth", "model_final.pth"):
        for ema in (False, True):
            assert_own_features(Predictor(run.folder / name, TINY, ema=ema), digits)


def test_its_size_is_bounded_and_shared_among_the_classes(run, digits, monkeypatch):
    monkeypatch.setattr(hook, "_MOST", 20)
    final = run.train().folder / "model_final.pth"
    everything = torch.nn.functional.normalize(
        torch.tensor(Predictor(final, TINY).embed(digits / "train"))
    )
    rows = torch.cdist(open_checkpoint(final).ood_features.features.float(), everything).argmin(1)
    labels = [file.parent.name for file in sorted((digits / "train").glob("*/*"))]
    assert sorted(labels[row] for row in rows) == sorted("0123456789" * 2)


def test_a_checkpoint_without_them_says_so(run):
    run.train("train.store_known_images=false", "train.max_iter=1")
    with pytest.raises(UserError, match="store_known_images"):
        Predictor(run.folder / "model_final.pth", TINY, reject_unknown=True)


def test_what_training_does_to_the_network_plays_no_part(run, digits, monkeypatch):
    """Compiling binds a network to its own weights, and SyncBatchNorm's group cannot be copied."""

    def compile_(device, network):
        network.forward = lambda images, forward=network.forward: forward(images)
        network.group = threading.Lock()

    monkeypatch.setattr(Device, "compile", compile_)
    run.train(*WORST, "train.compile=true")
    assert run.checkpoint("model_best.pth")["iteration"] < run.checkpoint()["iteration"]
    for name in ("model_best.pth", "model_final.pth"):
        assert_own_features(Predictor(run.folder / name, TINY), digits)


def test_a_stop_while_they_are_stored_changes_nothing(run, monkeypatch):
    def stop(*arguments):
        raise Stopped(signal.SIGTERM)

    arguments = [*WORST, "train.patience=1"]
    whole = run.sibling("whole").train(*arguments)
    with monkeypatch.context() as patch:
        patch.setattr(hook, "features_of", stop)
        assert run.attempt(*arguments).code == 128 + signal.SIGTERM
    run.train(*arguments, "--resume").assert_equals(whole)
    for name in ("model_best.pth", "model_final.pth"):
        assert_same(run.checkpoint(name)["known"], whole.checkpoint(name)["known"])
