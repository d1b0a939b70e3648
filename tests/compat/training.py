"""Short runs, and what it means for two of them to agree."""

import shutil
import signal

import pytest

from tests.compat import jobs
from tests.helpers import assert_same

# On `photos`: two epochs of six steps.
SHORT = [
    *("train.seed=3", "train.epochs=2", "train.log_period=4", "dataloader.image_size=32"),
    *("dataloader.train.total_batch_size=8", "dataloader.test.batch_size=5"),
]
EMA = ["train.ema.enabled=true", "train.ema.period=2"]
EVERYTHING = [
    *EMA,
    *("train.accumulate=2", "train.clip_grad_norm=1", "train.lr_reference_batch=16"),
    *("model.mixup=0.2", "model.cutmix=1", "model.erasing=0.5", "model.label_smoothing=0.1"),
    *("model.class_weights=[1,2,3,1,2,3]", "dataloader.train.repeats=2", "train.patience=9"),
    *("dataloader.train.balanced=true", "dataloader.train.dataset.transform.augment=rand"),
    "dataloader.train.dataset.transform.start_size=16",
]
_LOGGED = ("iteration", "total_loss", "lr", "accuracy", "val_loss", "ema_accuracy", "ema_val_loss")


def assert_resumes(release, today, runs, recipe, arguments, steps, in_evaluation=False):
    """Stops a run of the release, and lets today's code finish it, both from the recipe and from
    the run's config.yaml. Returns the release's uninterrupted run, which both must equal."""
    whole, run = release.train(runs.new("whole", recipe), *arguments), runs.new("run", recipe)
    code, output = release.call(
        jobs.stopped_command, ["train", *run.arguments(*arguments)], steps, in_evaluation
    )
    assert code == 128 + signal.SIGTERM, output
    saved = run.checkpoint((run.folder / "last_checkpoint").read_text())
    assert saved["status"] == ("hooks_pending" if in_evaluation else "running")

    copy = runs.new("copy", runs.folder / "copy/config.yaml")
    shutil.copytree(run.folder, copy.folder)
    today.train(copy, "--resume")
    today.train(run, "--resume", *arguments)
    for resumed in (copy, run):
        # Starting again from nothing would end in the same weights.
        assert f"at iteration {saved['iteration'] + 1}" in resumed.output
        assert_same_training(resumed, whole)
    return whole


def assert_same_training(actual, expected):
    """Bit for bit. How a checkpoint arranges the rest of its state is free to change."""
    for name in ("model_final.pth", "model_best.pth"):
        if name == "model_best.pth" and not (expected.folder / name).exists():
            continue  # A fold of a cross-validation keeps none.
        one, other = actual.checkpoint(name), expected.checkpoint(name)
        for key in ("model", "ema", "iteration"):
            assert_same(one[key], other[key], f"{name}: {key}")
    one, other = (
        [{k: line.get(k) for k in _LOGGED} for line in r.metrics] for r in (actual, expected)
    )
    assert_includes(one, other, "metrics.json")
    assert_same_scores(actual, expected)


def assert_same_scores(actual, expected):
    # `dataset` is a sentence, and releases did not count copies of training images as trained on.
    scores = {k: v for k, v in expected.scores.items() if k not in ("dataset", "num_trained_on")}
    assert_includes(actual.scores, scores, "eval.json")
    assert_includes(actual.predictions, expected.predictions, "predictions.csv")


def assert_includes(actual, expected, where):
    """Equal, but for keys that are new."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{where} has lost {key}"
            assert_includes(actual[key], value, f"{where}: {key}")
    elif isinstance(expected, list):
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_includes(one, other, f"{where}[{index}]")
    else:
        is_close = isinstance(expected, float) and actual == pytest.approx(expected, rel=1e-12)
        assert actual == expected or is_close, f"{where} is {actual!r}, and was {expected!r}"
