import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from classifiers import Predictor, get_config
from classifiers.checkpoint import open_checkpoint
from classifiers.config import load_config
from classifiers.engine.hooks.advice import troubles
from classifiers.engine.setup.resolve import resolve
from classifiers.modeling import ClassificationNet
from tests.engine.test_multi_label import colours  # noqa: F401
from tests.engine.test_resume import stop
from tests.helpers import write

SMALL = ["dataloader.image_size=32", "train.seed=0", "model.model.pretrained=false"]
VIT = "model.model.name=timm/test_vit"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """The keys for a ViT whose weights, though random, count as pretrained."""
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("vit") / "vit.pth"
    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), file)
    stated_crop = "dataloader.squash=false"  # so that no image passes through it to test the crop
    return [*SMALL, VIT, stated_crop, f"train.init_checkpoint={file}"]


@pytest.fixture
def passes(monkeypatch):
    """The number of digits in each call for features. They are grey, unlike a trial's noise."""
    counts, features = [], ClassificationNet.features

    def counting(self, images):
        if torch.equal(images[:, 0], images[:, 1]):
            counts.append(len(images))
        return features(self, images)

    monkeypatch.setattr(ClassificationNet, "features", counting)
    return counts


def test_fewshot_leaves_an_ordinary_run(run, backbone, digits, passes):
    run.config = "fewshot"
    assert run.train(*backbone).scores["accuracy"] > 0.7 and sum(passes) == 200
    start = torch.load(backbone[-1].partition("=")[2])
    for name in ("model_final.pth", "model_best.pth"):
        end = run.checkpoint(name)["model"]
        changed = [key for key in start if not torch.equal(start[key], end[f"model.{key}"])]
        assert changed == ["head.weight", "head.bias"]
    results = Predictor(run.folder / "model_final.pth")(digits / "val")
    assert [r.prediction for r in results] == [row["prediction"] for row in run.predictions]
    confidences = [float(row["confidence"]) for row in run.predictions]
    assert [r.confidence for r in results] == pytest.approx(confidences, abs=1e-3)
    assert (run.folder / "report.html").exists() and "warning" not in run.output
    assert "already finished" in run.train(*backbone, "--resume").output


def test_a_second_run_computes_only_what_is_new(run, backbone, own_digits, passes, tmp_path):
    run.config, run.runs.data = "fewshot", own_digits
    for split in ("train", "val"):
        shutil.move(own_digits / split / "9", tmp_path / split)
    run.train(*backbone)
    first = sum(passes)

    for split in ("train", "val"):  # a new class
        shutil.move(tmp_path / split, own_digits / split / "nine")
    moved, edited = sorted((own_digits / "train/0").iterdir())[:2]
    moved.rename(own_digits / "train/1/relabelled.jpg")
    Image.open(edited).rotate(90).save(edited)
    warm = run.sibling("warm").train(*backbone)
    assert sum(passes) - first == 200 - first + 1

    shutil.rmtree(tmp_path / "cache")
    assert run.sibling("cold").train(*backbone).scores["loss"] == pytest.approx(
        warm.scores["loss"], rel=1e-3
    )


def test_other_weights_or_preprocessing_miss_the_cache(run, backbone, passes, monkeypatch):
    monkeypatch.setattr("classifiers.tasks.single_label._MAX_LOGISTIC", 0)  # only to be quick
    run.config = "fewshot"
    changes = (
        [],
        ["dataloader.crop_ratio=0.5"],
        ["model.mean=0.1"],
        ["train.init_checkpoint=", "train.seed=1"],
    )
    for change in changes:
        passes.clear()
        run.train(*backbone, *change, "--overwrite")
        assert sum(passes) == 200, change


@pytest.mark.slow
def test_the_head_may_also_see_a_crop_of_each_image(run, backbone, digits, passes):
    run.config = "fewshot"
    run.train(*backbone)
    plain, passes[:] = run.checkpoint()["model"]["model.head.weight"], []
    run.train(*backbone, "train.head_crops=true", "--overwrite")
    count = len(list((digits / "train").rglob("*.png")))
    assert 0.5 * count < sum(passes) < 1.5 * count  # the images themselves are cached
    assert not torch.allclose(run.checkpoint()["model"]["model.head.weight"], plain, atol=1e-3)


def test_a_damaged_cache_only_costs_time(run, backbone, tmp_path):
    run.config = "fewshot"
    expected = run.train(*backbone).scores
    (file,) = tmp_path.glob("cache/features/*")
    file.write_bytes(b"damaged" * 100)
    assert run.train(*backbone, "--overwrite").scores == expected
    assert f"not cached in {file}" in run.output


def test_fewshot_with_several_labels(run, backbone, colours):  # noqa: F811
    run.config, run.runs.data = "fewshot", colours
    assert run.train(*backbone).scores["mean_average_precision"] > 0.9


@pytest.mark.drill
def test_two_processes_fit_the_same_head(run, backbone, tmp_path):
    run.config = "fewshot"
    expected = run.sibling("one").train(*backbone)
    shutil.rmtree(tmp_path / "cache")
    run.spawn(*backbone, "--num-gpus", "2")
    torch.testing.assert_close(run.checkpoint()["model"], expected.checkpoint()["model"])


def test_a_head_that_is_not_linear_is_refused(run, tmp_path):
    own = "from classifiers import get_config\n"
    own += "import torch\nfrom tests.parts import tiny_net\n"
    own += "globals().update(get_config('fewshot').items())\n"
    own += "model.model = torch.nn.Sequential(tiny_net(), torch.nn.LogSoftmax(1))\n"
    run.config = write(tmp_path / "own.py", own)
    assert "train.fit_head=false" in run.refused("dataloader.image_size=16")


def test_the_start_is_a_candidate_for_the_best_model(run, backbone):
    run.config = "fewshot"
    fitted = run.sibling("fitted").train(*backbone)
    run.config = "finetune"
    wrecking = ["train.max_iter=9", "optimizer.lr=1", "train.log_period=1", "train.eval_period=0"]
    run.train(*backbone, *wrecking)
    assert run.metrics[0]["accuracy"] == fitted.scores["accuracy"] > run.scores["accuracy"]
    torch.testing.assert_close(
        run.checkpoint("model_best.pth")["model"], fitted.checkpoint()["model"]
    )
    assert "near chance" in run.output and "tenth of optimizer.lr" in run.output

    # Its checkpoint names the network, and keeps its head.
    later = run.sibling("later")
    later.train(f"train.init_checkpoint={fitted.folder}/model_final.pth", "train.max_iter=2")
    assert later.metrics[0]["accuracy"] == fitted.scores["accuracy"] and "Head:" not in later.output


@pytest.mark.parametrize("at", [pytest.param(0, marks=pytest.mark.slow), 3])
def test_finetune_resumes_exactly(run, backbone, tmp_path, at):
    own = "from classifiers import get_config\nfrom tests.parts import Faults\n"
    own += "globals().update(get_config('finetune').items())\n"
    own += "train.hooks = [{'_target_': Faults}]\n"
    run.config = write(tmp_path / "own.py", own)
    arguments = [*backbone, "train.max_iter=6", "train.ema.enabled=true"]
    expected = run.sibling("whole").train(*arguments)
    stop(run, *arguments, STOP_AT=at)
    run.train("--resume", *arguments).assert_equals(expected)


def rates(digits, *overrides, weights=None):
    given = load_config("finetune", [f"dataloader.train.dataset.root={digits}", *overrides])
    cfg = resolve(given, weights and open_checkpoint(weights)).cfg
    return cfg.optimizer.lr, cfg.optimizer.params.layer_decay, cfg.train.fit_head


def test_the_rates_follow_the_family_unless_they_are_set(digits):
    assert get_config("finetune").optimizer.lr == 0.01
    assert rates(digits)[:2] == (0.01, 1)
    assert rates(digits, "model.model.name=mobilenet_v2") == (0.001, 1, True)
    lr, decay, fit_head = rates(digits, VIT)
    assert lr < 0.002 and decay < 1 and fit_head
    assert rates(digits, "model.model.name=convnext_tiny") == (lr, decay, True)
    assert rates(digits, VIT, "optimizer.lr=0.01", "train.fit_head=false") == (0.01, decay, False)
    assert rates(digits, VIT, "model.model.pretrained=false") == (0.001, 1, False)


@pytest.mark.parametrize(
    "keys, betas, limit",
    [
        ([], [0.9, 0.999], None),
        ([VIT], [0.7, 0.95], 1),
        ([VIT, "model.model.pretrained=false"], [0.9, 0.999], None),
        ([VIT, "optimizer.betas=[0.8,0.9]", "train.clip_grad_norm=null"], [0.8, 0.9], None),
    ],
)
def test_betas_and_clipping_follow_the_family(digits, keys, betas, limit):
    cfg = resolve(load_config("finetune", [f"dataloader.train.dataset.root={digits}", *keys])).cfg
    assert (cfg.optimizer.betas, cfg.train.clip_grad_norm) == (betas, limit)


def test_the_logged_rates_can_be_pasted(digits, monkeypatch):
    monkeypatch.setattr("classifiers.engine.setup.suggestions.logger.info", (lines := []).append)
    rates(digits, VIT)
    keys = lines.pop().split()[1:]
    assert {"optimizer.betas=[0.7,0.95]", "train.clip_grad_norm=1.0"} < set(keys)
    assert rates(digits, VIT, *keys) == (0.0005, 0.85, True) and not lines


def test_a_transformer_that_is_wrapped_by_hand_gets_its_rates(digits):
    cfg = load_config("finetune", [f"dataloader.train.dataset.root={digits}"])
    vit = timm.create_model("test_vit", img_size=32, num_classes=10)
    torch.nn.init.normal_(vit.norm.weight)  # as training leaves it
    cfg.model.model, cfg.dataloader.image_size = torch.nn.Sequential(vit), 32
    assert resolve(cfg).cfg.optimizer.lr == rates(digits, VIT)[0]


@pytest.mark.parametrize(
    "key, losses, words",
    [
        ("total_loss", np.linspace(1, 2, 9), "training loss rose"),
        ("total_loss", [2, 1.9, 1, 1, 1.8, 2], "training loss rose"),
        ("val_loss", [1, 0.6, 0.5, 0.5, 0.9, 1.2], "overfits"),
        ("total_loss", [2, 1, 0.6, 0.7, 0.6, 0.75], None),
        ("total_loss", [0.01, 0.001, 0.02], None),
    ],
)
def test_a_rising_loss_is_named(key, losses, words):
    said = list(troubles([{key: loss, "lr": 0.1} for loss in losses], None))
    assert [words in text for text in said] == [True] * bool(words)
