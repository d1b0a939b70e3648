"""The real IPEX, in the environment that `make test-ipex` builds."""

import signal
import subprocess
import sys

import pytest
import torch

from classifiers.device import ipex
from classifiers.engine.hooks import LearningRate
from tests.engine.test_resume import stop

pytestmark = pytest.mark.ipex
PRECISIONS = {"fp32": [], "bf16": ["train.amp.enabled=true", "train.amp.dtype=bfloat16"]}
TOLERANCE = {"fp32": 1e-4, "bf16": 0.05}
COMMON = ["model.model.dropout=0", "train.ema.enabled=true", "train.clip_grad_norm=2"]
in_each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def assert_close(run, expected, tolerance):
    for key in ("model", "ema"):
        torch.testing.assert_close(
            run.checkpoint()[key], expected.checkpoint()[key], atol=tolerance, rtol=tolerance
        )
    assert [line["lr"] for line in run.metrics] == [line["lr"] for line in expected.metrics]
    assert run.scores["loss"] == pytest.approx(expected.scores["loss"], rel=tolerance)


@in_each_precision
def test_it_trains_as_plain_pytorch_does(run, precision, monkeypatch):
    optimized, original = [], ipex._optimize
    monkeypatch.setattr(
        ipex, "_optimize", lambda *a, **k: optimized.append(original(*a, **k)) or optimized[-1]
    )
    run.train("train.ipex=true", *COMMON, *PRECISIONS[precision])
    ((model, optimizer),) = optimized
    assert hasattr(optimizer, "params_attr")  # IPEX's mark
    assert model.model[0].weight.dtype == (torch.bfloat16 if precision == "bf16" else torch.float32)
    assert_close(run, run.sibling("plain").train(*COMMON), TOLERANCE[precision])


@in_each_precision
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_resuming_is_exact(run, precision, optimizer):
    arguments = ["train.ipex=true", *PRECISIONS[precision], "train.ema.enabled=true"]
    if optimizer == "AdamW":
        run.config = "finetune"
        arguments += [
            "model.model.name=smallresnet",
            "model.model.pretrained=false",
            "train.seed=0",
        ]
        arguments += [
            "model.model.options.width=4",
            "dataloader.image_size=16",
            "train.max_iter=12",
        ]
    expected = run.sibling("whole").train(*arguments)
    with pytest.MonkeyPatch.context() as patch:

        def stop_early(hook):
            if hook.trainer.iter == 6:
                signal.raise_signal(signal.SIGTERM)

        patch.setattr(LearningRate, "after_step", stop_early)
        stop(run, *arguments)
    run.train("--resume", *arguments).assert_equals(expected)


@in_each_precision
def test_a_run_moves_between_ipex_and_plain_pytorch(run, precision):
    with_ipex = ["train.ipex=true", *PRECISIONS[precision]]
    stop(run, *COMMON, *with_ipex, STOP_AT=8)
    stop(run, "--resume", *COMMON, STOP_AT=17)
    run.train("--resume", *COMMON, *with_ipex)
    assert_close(run, run.sibling("plain").train(*COMMON), TOLERANCE[precision])
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=True); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, run.folder / "model_final.pth"])
    assert b"intel_extension" not in loaded


@in_each_precision
def test_two_processes_equal_one(run, precision):
    arguments = ["train.ipex=true", "model.model.batch_norm=false", *COMMON, *PRECISIONS[precision]]
    assert_close(
        run.spawn("--num-gpus", "2", *arguments),
        run.sibling("one").train(*arguments),
        TOLERANCE[precision],
    )


@in_each_precision
def test_evaluation(run, precision):
    expected = run.train(*COMMON).scores
    run.train("--eval-only", "--resume", "train.ipex=true", *PRECISIONS[precision])
    for key in ("loss", "ema_loss"):
        assert run.scores[key] == pytest.approx(expected[key], rel=TOLERANCE[precision])
