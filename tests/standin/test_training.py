"""Training on the stand-in: nothing mixes devices or races, and an ordinary step never waits."""

import dataclasses

import pytest
import torch

from classifiers import Predictor
from classifiers.config.load import RECIPES
from tests.engine.test_cropping import RECIPE
from tests.engine.test_multi_label import colours  # noqa: F401
from tests.engine.test_outputs_training import FLAGS, MIX, NUMBER, bars  # noqa: F401
from tests.engine.test_resume import stop
from tests.helpers import ROOT, Runs, succeeds, write, write_hf_model
from tests.standin import log

pytestmark = pytest.mark.standin

SHORT = [
    "train.device=standin",
    "train.max_iter=6",
    "train.log_period=100",
    "train.eval_period=0",
    "train.checkpointer.period=0",
    "train.ema.period=1",
]
SMALL = [
    "dataloader.image_size=32",
    "dataloader.train_image_size=32",
    "dataloader.train.num_workers=1",
    "dataloader.train.total_batch_size=8",
    "dataloader.test.num_workers=1",
]
EVERYTHING = [
    "train.ema.enabled=true",
    "train.accumulate=2",
    "train.clip_grad_norm=1",
    "model.erasing=0.5",
    "model.mixup=0.2",
    "model.cutmix=1",
    "model.label_smoothing=0.1",
    "model.class_weights=balanced",
]
WITH_A_SMALL_NETWORK = """
from classifiers import get_config

globals().update(get_config({name!r}).items())
model.model = get_config("demo").model.model
model.model.options = dict(width=8)
"""
CALLS_VIEW = """
from detectron2.config import LazyCall as L
from torch import nn
from classifiers import get_config

class Network(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 4, 8, stride=8), nn.Linear(64, num_classes)

    def forward(self, images):
        features = self.body(images)
        return self.head(features.view(features.size(0), -1))

globals().update(get_config("demo").items())
model.model = L(Network)(num_classes=None)
"""


def assert_no_waits(steps):
    """The first step sets things up, and the last one saves."""
    assert {step: steps[step] for step in range(1, 5)} == {1: {}, 2: {}, 3: {}, 4: {}}


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.py")))
def test_every_recipe(name, run, trained, steps, tmp_path):
    run.config = write(tmp_path / "small.py", WITH_A_SMALL_NETWORK.format(name=name))
    weights = f"train.init_checkpoint={trained.folder / 'model_final.pth'}"  # as if pretrained
    grows = "dataloader.train.dataset.transform.start_size=16"
    teacher = f"model.teacher={trained.folder / 'model_final.pth'}"
    run.train(
        *SHORT, *SMALL, weights, *{"imagenet_r50_fast": [grows], "distill": [teacher]}.get(name, [])
    )
    assert_no_waits(steps)


@pytest.mark.parametrize(
    "network",
    ["shufflenet_v2_x0_5", "timm/test_vit", "timm/test_efficientnet", "hf/vit", "hf/resnet"],
)
def test_the_providers_networks(network, run, steps, tmp_path):
    if network.startswith("hf/"):
        network = write_hf_model(tmp_path / "hf", network.removeprefix("hf/"))
    run.config = "finetune"
    run.train(*SHORT, *SMALL, f"model.model.name={network}", "model.model.pretrained=false")
    assert_no_waits(steps)


@pytest.mark.parametrize(
    "recipe, precision",
    [
        ("demo", "enabled=false"),
        ("demo", "dtype=bfloat16"),
        ("demo", "dtype=float16"),
        ("finetune", "dtype=float16"),  # AdamW
    ],
)
def test_each_precision_resumes_exactly(recipe, precision, run, steps, tmp_path):
    faults = "from tests.parts import Faults\ntrain.hooks = [dict(_target_=Faults)]\n"
    run.config = write(tmp_path / "small.py", WITH_A_SMALL_NETWORK.format(name=recipe) + faults)
    arguments = *SHORT, *SMALL, *EVERYTHING, f"train.amp.{precision}", "train.seed=0"
    whole = run.sibling("whole").train(*arguments)
    assert_no_waits(steps)
    saved = whole.checkpoint()["trainer"]
    assert saved["optimizer"]["param_groups"][0]["fused"]
    assert bool(saved["grad_scaler"]) == (precision == "dtype=float16")

    steps.clear()
    stop(run, *arguments, STOP_AT=1).train("--resume", *arguments)
    assert steps[3] == steps[4] == {}
    run.assert_equals(whole)


def test_a_run_moves_between_the_cpu_and_the_device(run):
    arguments = *SHORT, "train.amp.enabled=false", "train.ema.enabled=true"
    stop(run, *arguments, "train.device=cpu", STOP_AT=1)
    stop(run, "--resume", *arguments, STOP_AT=3).train("--resume", *arguments, "train.device=cpu")
    whole = run.sibling("whole").train(*arguments, "train.device=cpu")
    losses = [each.metrics[-1]["total_loss"] for each in (run, whole)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)  # dropout draws otherwise


def test_several_labels(colours, steps, tmp_path):  # noqa: F811
    run = Runs(colours, tmp_path).new("run", "demo")
    run.train(*SHORT, *SMALL, *EVERYTHING, "model.model.options.width=8")
    assert_no_waits(steps)
    assert "mean_average_precision" in run.scores
    assert_predicts_as_the_cpu(run, colours / "images")


@pytest.mark.parametrize("pipeline", ["cpu", "gpu"])
@pytest.mark.parametrize("columns", [NUMBER, MIX, FLAGS], ids=["number", "outputs", "unknown"])
def test_numbers_several_outputs_and_unknown_labels(columns, pipeline, bars, steps, tmp_path):  # noqa: F811
    options = [key for key in EVERYTHING if columns is not NUMBER or "class_weights" not in key]
    options += [*columns, f"dataloader.pipeline={pipeline}", "model.model.options.width=8"]
    run = Runs(bars, tmp_path).new("run", "demo").train(*SHORT, *SMALL, *options)
    assert_no_waits(steps)
    weights = f"train.init_checkpoint={run.folder / 'model_final.pth'}"
    on_cpu = run.sibling("cpu").train("--eval-only", weights, *columns, "train.amp.enabled=false")
    assert run.scores["loss"] == pytest.approx(on_cpu.scores["loss"], rel=1e-3)
    assert_predicts_as_the_cpu(run, bars / "images")


@pytest.mark.parametrize("columns", [NUMBER, MIX, FLAGS], ids=["number", "outputs", "unknown"])
def test_their_heads_are_fitted_as_on_the_cpu(columns, bars, tmp_path):  # noqa: F811
    config = write(tmp_path / "fewshot.py", RECIPE.format(recipe="fewshot"))
    run, keys = Runs(bars, tmp_path).new("run", config), [*columns, "train.amp.enabled=false"]
    expected = run.sibling("cpu").train(*keys).scores["loss"]
    assert run.train(*keys, "train.device=standin").scores["loss"] == pytest.approx(expected, 1e-3)


def test_a_network_that_calls_view_trains_scores_and_predicts(run, digits, tmp_path):
    run.config = write(tmp_path / "own.py", CALLS_VIEW)
    final = run.train(*SHORT, *SMALL).folder / "model_final.pth"
    run.sibling("score").train("--eval-only", f"train.init_checkpoint={final}", *SHORT, *SMALL)
    assert len(Predictor(final, run.config)(digits / "val")) == 40


@pytest.mark.parametrize("setting, expected", [("null", True), ("false", False)])
def test_prediction_keeps_the_runs_memory_format(setting, expected, run):
    run.config = "demo"
    run.train(*SHORT, *SMALL, "model.model.options.width=8", f"train.channels_last={setting}")
    weight = next(Predictor(run.folder / "model_final.pth").model.parameters())
    assert weight.device.type == "standin"
    assert weight.is_contiguous(memory_format=torch.channels_last) == expected


def test_the_hybrid_pipeline(run, steps):
    run.train(*SHORT, "dataloader.pipeline=gpu")
    assert_no_waits(steps)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_ordinary_dataset(workers, run, steps):
    run.config = ROOT / "tests/configs/ordinary.py"
    run.train(*SHORT, f"dataloader.train.num_workers={workers}", "dataloader.test.num_workers=0")
    assert_no_waits(steps)


def test_batches_that_come_on_the_host(run, digits, steps):
    arguments = run.arguments(*SHORT, f"train.data={digits}")
    arguments[1:3] = [ROOT / "tests/configs/iterable.py"]
    succeeds("train", *arguments)
    assert_no_waits(steps)


def test_a_wait_in_a_step_is_noticed(run, steps, monkeypatch):
    monkeypatch.setattr("classifiers.engine.trainer._MAX_UNCHECKED_STEPS", 1)
    run.train(*SHORT)
    (line,) = steps[2]
    assert line.startswith("classifiers/engine/trainer.py:")


def test_eval_only_scores_as_the_cpu_and_never_waits_for_a_batch(trained, run):
    run.config, waits = "demo", []
    arguments = "--eval-only", f"train.init_checkpoint={trained.folder / 'model_final.pth'}"
    arguments += "train.device=standin", "train.amp.enabled=false", "model.model.options.width=8"
    for batch_size in (40, 5):
        log.waits.clear()
        run.train(*arguments, f"dataloader.test.batch_size={batch_size}", "--overwrite")
        waits.append(dict(log.waits))
        assert run.scores["loss"] == pytest.approx(trained.scores["loss"], rel=1e-4)
    assert waits[0] == waits[1] != {}


def assert_predicts_as_the_cpu(run, images):
    checkpoint = run.folder / "model_final.pth"
    expected = Predictor(checkpoint, device="cpu")(images)
    predictor = Predictor(checkpoint, batch_size=8)
    log.waits.clear()
    predictions = predictor(images)
    assert list(log.waits.values()) == [len(expected) / 8]  # for each batch's results
    for ours, theirs in zip(predictions, expected, strict=True):
        assert_close(dataclasses.asdict(ours), dataclasses.asdict(theirs))


def assert_close(ours, theirs):
    if isinstance(ours, dict):
        for key in ours.keys() | theirs.keys():
            assert_close(ours[key], theirs[key])
    elif ours != theirs:
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4)


def test_predictor(trained, digits):
    assert_predicts_as_the_cpu(trained, digits / "val")
