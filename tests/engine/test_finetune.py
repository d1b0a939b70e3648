import math
import shutil

import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from sklearn.utils.class_weight import compute_sample_weight
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from classifiers.modeling import SmallResNet
from classifiers.modeling.networks import pretrained_classes
from tests.data.layouts import food101
from tests.engine.test_train import PLAIN
from tests.helpers import encode, write, write_photos
from tests.parts import tiny_net
from tests.reference import on_training_pass, plain_loss


@pytest.mark.parametrize("parts", [3, 5])
def test_accumulation_equals_the_larger_batch(run, parts):
    arguments = [*PLAIN, f"model.class_weights={[0.2, 2] * 5}", "train.clip_grad_norm=1"]
    expected = run.sibling("whole").train(*arguments)
    outputs = []
    with on_training_pass(outputs.append):
        run.train(*arguments, f"train.accumulate={parts}")
    assert max(map(len, outputs)) == math.ceil(12 / parts)
    torch.testing.assert_close(run.checkpoint()["model"], expected.checkpoint()["model"])
    assert run.metrics[0]["total_loss"] == pytest.approx(expected.metrics[0]["total_loss"])


def test_a_frozen_backbone_keeps_its_weights_and_statistics(run, tmp_path):
    torch.save(start := tiny_net().state_dict(), tmp_path / "start.pth")
    end = run.train(
        "model.freeze_backbone=true", f"train.init_checkpoint={tmp_path}/start.pth"
    ).checkpoint()["model"]
    assert [key for key in start if not torch.equal(start[key], end[f"model.{key}"])] == [
        "6.weight",
        "6.bias",
    ]


@pytest.mark.parametrize("change", ["same", "renamed", "fewer"])
def test_our_checkpoint_gets_a_new_head_for_new_classes(run, trained, own_digits, change):
    for split in ("train", "val"):
        if change == "renamed":
            (own_digits / split / "0").rename(own_digits / split / "zero")
        elif change == "fewer":
            shutil.rmtree(own_digits / split / "0")
    run.config, run.runs.data = "finetune", own_digits
    network = ["model.model.name=smallresnet", "model.model.options.width=8"]
    run.train(
        *network,
        "optimizer.lr=0",
        "train.max_iter=1",
        f"train.init_checkpoint={trained.folder}/model_final.pth",
    )
    before, after = trained.checkpoint(), run.checkpoint()
    same = {
        key: torch.equal(before["model"][key], weight) for key, weight in after["model"].items()
    }
    assert same["model.features.0.0.weight"] and same["model.classifier.weight"] == (
        change == "same"
    )
    assert ("head replaced" in run.output) == (change != "same")
    assert after["preprocessing"] == before["preprocessing"]


def test_early_stopping(run):
    arguments = ["optimizer.lr=0", *PLAIN, "train.eval_period=3", "train.patience=2"]
    assert run.train(*arguments).checkpoint()["iteration"] == 8
    assert run.checkpoint("model_best.pth")["iteration"] == 2
    assert "already finished" in run.train("--resume", *arguments).output


def test_the_ema_is_reported_beside_the_live_weights(run):
    live = run.sibling("live").train()
    scores = run.train("train.ema.enabled=true", "train.best_metric=ema_loss").scores
    assert (
        scores["loss"] == live.scores["loss"] != scores["ema_loss"] and "EMA weights" in run.output
    )
    assert run.train("--eval-only", "--resume").scores["ema_loss"] == scores["ema_loss"]


def test_the_ema_is_pytorchs_average_of_the_steps(run):
    """At this decay there is no warm-up, and ten steps leave nothing of the start."""
    every_step = ["train.checkpointer.period=1", "train.checkpointer.max_to_keep=10"]
    run.train(
        *PLAIN, *every_step, "train.max_iter=10", "train.ema.enabled=true", "train.ema.decay=0.1"
    )
    net = torch.nn.ModuleDict({"model": tiny_net(batch_norm=False)})
    expected = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.1))
    for name in [*(f"model_{step:07d}.pth" for step in range(9)), "model_final.pth"]:
        net.load_state_dict(run.checkpoint(name)["model"])
        expected.update_parameters(net)
    torch.testing.assert_close(run.checkpoint()["ema"], expected.module.state_dict())


def test_the_learning_rate_can_follow_the_batch(run):
    run.train("lr_multiplier=null", "train.lr_reference_batch=48", "train.max_iter=1")
    assert run.metrics[0]["lr"] == pytest.approx(0.0125)
    by_hand = run.sibling("by hand")
    by_hand.train("lr_multiplier=null", "optimizer.lr=0.0125", "train.max_iter=1")
    torch.testing.assert_close(run.checkpoint()["model"], by_hand.checkpoint()["model"])
    assert "lr: 0.05\n" in (run.folder / "config.yaml").read_text()


def test_balanced_class_weights_give_scikit_learns_loss(run, tmp_path):
    labels, run.runs.data = "aaaaaabb", tmp_path / "data"
    for number, label in enumerate(labels):  # of one colour each, so that any crop is the same
        image = Image.new("RGB", (16, 16), (255 * (label == "a"), 30 * number, 0))
        write(tmp_path / f"data/train/{label}/{number}.png", encode(image, "PNG"))
    write_photos(tmp_path / "data/val", ["a", "b"])
    one_still_step = ["optimizer.lr=0", "train.max_iter=1", "dataloader.train.total_batch_size=8"]
    run.train(*PLAIN, *one_still_step, "model.class_weights=balanced")
    unweighted, weighted = (
        plain_loss(run.checkpoint()["model"], tmp_path / "data/train", weights, batch_norm=False)
        for weights in (None, compute_sample_weight("balanced", list(labels)))
    )
    assert run.metrics[0]["total_loss"] == pytest.approx(weighted, rel=1e-5)
    assert weighted != pytest.approx(unweighted, rel=1e-3)


@pytest.mark.slow
def test_food101_from_a_local_file_with_either_preprocessing(run, digits, tmp_path):
    save_file(torchvision.models.resnet50().state_dict(), tmp_path / "v2.safetensors")
    run.config, run.runs.data = "food101_r50", food101(digits, tmp_path / "food-101")
    short = [
        f"train.init_checkpoint={tmp_path}/v2.safetensors",
        "train.max_iter=1",
        "dataloader.train.total_batch_size=2",
    ]
    short += ["dataloader.image_size=32"]
    assert "head replaced by a new one of size 10" in run.train(*short).output
    assert run.checkpoint()["preprocessing"]["crop_ratio"] == 224 / 232
    plain = ["dataloader.squash=true", "model.mean=0.5", "model.std=0.5"]
    plain += [
        f"dataloader.train.dataset.transform.{setting}" for setting in ("scale=null", "flip=0")
    ]
    preprocessing = run.train("--overwrite", *short, *plain).checkpoint()["preprocessing"]
    assert preprocessing["squash"] and preprocessing["mean"] == preprocessing["std"] == [0.5] * 3
    shutil.rmtree(run.folder)


def test_food101_is_downloaded_only_on_request(run, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(
        torchvision.datasets,
        "Food101",
        lambda root, download: food101(digits, tmp_path / "food-101"),
    )
    run.config, run.runs.data = "food101_r50", tmp_path / "food-101"
    short = [
        "model.model.name=smallresnet",
        "model.model.pretrained=false",
        "dataloader.image_size=16",
        "train.max_iter=1",
    ]
    assert "download=true" in run.refused(*short)
    assert run.train(*short, "dataloader.train.dataset.download=true").scores["num_images"] == 40


def test_imagenet_weights_score_whichever_wnids_are_present(run, tmp_path):
    wnids, net = pretrained_classes("resnet50", True), SmallResNet(1000)
    net.classifier.bias.data[700] = 1000
    torch.save(net.state_dict(), tmp_path / "plain.pth")
    run.config = "demo"
    arguments = ["--eval-only", f"train.init_checkpoint={tmp_path}/plain.pth"]
    assert "1000 outputs and no class names" in run.refused(*arguments)
    run.train(
        *arguments,
        f"dataloader.test.dataset.root={write_photos(tmp_path / 'few', [wnids[3], wnids[700]])}",
    )
    assert run.scores["accuracy"] == 0.5
    assert {row["prediction"] for row in run.predictions} == {wnids[700]}
    assert f"{wnids[700]} paper towel" in (run.folder / "report.html").read_text()


@pytest.mark.hub
@pytest.mark.parametrize("name, top1, top5", [("resnet50", 190, 198), ("resnet18", 156, 190)])
def test_pretrained_accuracy_is_timms(run, real_data, name, top1, top5):
    run.config = "finetune"
    run.train(
        "--eval-only",
        f"model.model.name=timm/{name}.a1_in1k",
        f"dataloader.test.dataset.root={real_data}/imagenet-photos",
    )
    assert (200 * run.scores["accuracy"], 200 * run.scores["top5_accuracy"]) == pytest.approx(
        (top1, top5), abs=1.01
    )


@pytest.mark.hub
def test_fine_tuning_beats_a_plain_script(run, real_data):
    run.config, run.runs.data = "finetune", real_data / "food-101"
    run.train(
        "model.model.name=timm/resnet18.a1_in1k",
        "train.epochs=5",
        "train.seed=0",
        "train.eval_period=0",
    )
    assert 120 * run.scores["accuracy"] > 100
