"""Short runs, and what it means for two of them to agree."""

import pytest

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


def assert_same_training(ours, theirs):
    """Bit for bit. How a checkpoint arranges the rest of its state is free to change."""
    for name in ("model_final.pth", "model_best.pth"):
        one, other = ours.checkpoint(name), theirs.checkpoint(name)
        for key in ("model", "ema", "iteration"):
            assert_same(one[key], other[key], f"{name}: {key}")
    one, other = ([{k: line.get(k) for k in _LOGGED} for line in r.metrics] for r in (ours, theirs))
    assert_includes(one, other, "metrics.json")
    assert_same_scores(ours, theirs)


def assert_same_scores(ours, theirs):
    scores = {key: value for key, value in theirs.scores.items() if key != "dataset"}  # a sentence
    assert_includes(ours.scores, scores, "eval.json")
    assert_includes(ours.predictions, theirs.predictions, "predictions.csv")


def assert_includes(ours, theirs, where):
    """Equal, but for keys that are new."""
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            assert key in ours, f"{where} has lost {key}"
            assert_includes(ours[key], value, f"{where}: {key}")
    elif isinstance(theirs, list):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_includes(one, other, f"{where}[{index}]")
    else:
        is_close = isinstance(theirs, float) and ours == pytest.approx(theirs, rel=1e-12)
        assert ours == theirs or is_close, f"{where} is {ours!r}, and was {theirs!r}"
