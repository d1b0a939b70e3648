"""Weights and card alone."""

import dataclasses
import json
import shutil

import pytest
import safetensors.torch
import torch

from classifiers import Predictor
from classifiers.checkpoint import OODFeatures, open_checkpoint
from classifiers.checkpoint.card import Calibration
from classifiers.checkpoint.format import write_weights
from tests.helpers import assert_same, refused, succeeds, write, write_hf_model


def export(checkpoint, file, *flags):
    succeeds("export", checkpoint, "--output", file, *flags)
    return file


@pytest.fixture(scope="module")
def small(trained, tmp_path_factory):
    return export(
        trained.folder / "model_final.pth", tmp_path_factory.mktemp("a") / "a.safetensors"
    )


def test_it_is_a_plain_state_dict_that_predicts_as_the_checkpoint(small, trained, digits):
    assert_same(safetensors.torch.load_file(small), dict(trained.checkpoint()["model"]))
    whole = trained.folder / "model_final.pth"
    assert Predictor(small)(digits / "val") == Predictor(whole)(digits / "val")


def test_it_is_scored_and_trained_from_but_not_resumed(small, trained, run):
    run.config, start = "demo", f"train.init_checkpoint={small}"
    assert "no record" not in run.train("--eval-only", start).output
    assert run.scores["accuracy"] == trained.scores["accuracy"]
    tuned = run.sibling("tuned")
    tuned.train(start, "model.model.options.width=8", "train.max_iter=1", "optimizer.lr=1e-12")
    name, before = next(item for item in trained.checkpoint()["model"].items() if item[1].dim() > 1)
    torch.testing.assert_close(tuned.checkpoint()["model"][name], before)
    shutil.copy(small, tuned.folder / "model_final.pth")
    assert "only weights and their card" in tuned.refused("--resume")


def test_it_is_not_scored_on_images_that_it_was_or_may_have_been_trained_on(small, digits, run):
    run.config, run.runs.data = "demo", digits / "train"
    assert "cannot be scored" in run.refused("--eval-only", f"train.init_checkpoint={small}")
    saved, unrecorded = open_checkpoint(small), run.runs.folder / "unrecorded.safetensors"
    write_weights(unrecorded, saved.model, saved.card, None)
    arguments = "--eval-only", "--overwrite", f"train.init_checkpoint={unrecorded}"
    assert "train.score_training_images=true" in run.refused(*arguments)
    assert "num_trained_on" not in run.train(*arguments, "train.score_training_images=true").scores


def test_the_ema_weights_of_a_hugging_face_network(run, digits, tmp_path):
    run.config, name = "demo", write_hf_model(tmp_path / "hf")
    network = f"model.model.name={name}", "model.model.options=null"
    run.train(*network, "train.max_iter=2", "train.ema.enabled=true")
    file = export(whole := run.folder / "model_final.pth", tmp_path / "a.safetensors", "--ema")
    shutil.rmtree(tmp_path / "hf")
    assert_same(safetensors.torch.load_file(file), dict(run.checkpoint()["ema"]))
    assert Predictor(file)(digits / "val/0") == Predictor(whole, ema=True)(digits / "val/0")


def test_shared_and_channels_last_tensors_a_calibration_and_known_images(small, tmp_path):
    card = dataclasses.replace(
        open_checkpoint(small).card, calibration=Calibration(2, [0.3, None] * 5)
    )
    tied, kernel = torch.randn(3, 4), torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    weights = {"a": tied, "b": tied, "row": tied[1], "kernel": kernel}
    write_weights(file := tmp_path / "a.safetensors", weights, card, OODFeatures(tied.half(), 0.25))
    saved = open_checkpoint(file)
    assert_same(saved.model, weights)
    assert saved.card == card and not saved.run and not saved.progress
    assert (
        torch.equal(saved.ood_features.features, tied.half())
        and saved.ood_features.threshold == 0.25
    )


@pytest.mark.parametrize(
    "card, message",
    [("{", "damaged"), ('{"format_version": 1}', "damaged"), ('{"format_version": 9}', "Upgrade")],
)
def test_a_card_that_cannot_be_read(card, message, digits, tmp_path):
    data = safetensors.torch.save({"a": torch.ones(1)}, {"classifiers.card": card})
    assert message in refused("predict", write(tmp_path / "a.safetensors", data), digits / "val/0")


def test_no_weights_are_replaced_without_overwrite(small, tmp_path):
    export(small, file := tmp_path / "model.safetensors")
    assert "--overwrite" in refused("export", small, "--output", file)
    export(small, file, "--overwrite")
    with safetensors.safe_open(file, "pt") as opened:
        assert json.loads(opened.metadata()["classifiers.card"])["class_names"] == list(
            "0123456789"
        )
    safetensors.torch.save_file({"a": torch.ones(1)}, file, {"format": "pt"})
    assert "--overwrite" in refused("export", small, "--output", file)
