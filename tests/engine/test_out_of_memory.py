import re

import pytest
import torch
from torch import nn

from classifiers.device import CPU, Precision
from classifiers.engine.memory import advising
from classifiers.engine.trainer import Trainer
from classifiers.utils.errors import UserError
from tests.helpers import ROOT


@pytest.fixture
def run(run):
    run.config = ROOT / "tests/configs/small_device.py"
    return run


def advice_in(message):
    return re.search(r"Set ([\w.]+=\d+)", message)[1]


@pytest.mark.parametrize("holds, given, advised", [(5, 1, 4), (2, 3, 6), (1, 8, 12)])
def test_the_advised_accumulation_trains(run, monkeypatch, holds, given, advised):
    monkeypatch.setenv("HOLDS_TRAINING", str(holds))
    advice = advice_in(run.refused(f"train.accumulate={given}"))
    assert advice == f"train.accumulate={advised}" and not list(run.folder.glob("*.pth"))
    run.train(advice)


def test_the_advice_allows_for_images_that_grow_and_keeps_what_was_saved(run, monkeypatch):
    monkeypatch.setenv("HOLDS_TRAINING", "12")
    keys = "dataloader.image_size=48 dataloader.train.dataset.transform.start_size=16"
    keys = [*keys.split(), "train.checkpointer.period=1"]
    message = run.refused(*keys)
    assert "at iteration 2" in message and advice_in(message) == "train.accumulate=4"
    assert max(file.name for file in run.folder.glob("*.pth")) == "model_0000001.pth"
    run.train(*keys, advice_in(message), "--resume")


def test_it_says_so_if_no_image_fits(run, monkeypatch):
    monkeypatch.setenv("HOLDS_TRAINING", "0")
    message = run.refused()
    assert "Not even one image" in message and "train.gradient_checkpointing=true" in message


@pytest.mark.slow
def test_evaluation_names_its_batch_and_loses_no_training(run, monkeypatch):
    monkeypatch.setenv("HOLDS_EVALUATION", "3")
    advice = advice_in(run.refused())
    assert advice == "dataloader.test.batch_size=2"
    assert run.train(advice, "--resume").scores["num_images"] == 40
    assert advice_in(run.refused("--eval-only", "--resume")) == advice
    monkeypatch.setenv("HOLDS_EVALUATION", "0")
    assert "Not even one image" in run.refused("--eval-only", "--resume")


def test_the_failed_step_is_freed_and_a_list_of_dicts_gets_a_batch():
    held = []

    class Activation:
        def __del__(self):
            held.clear()

    class Net(nn.Linear):
        def forward(self, records):
            _activation = Activation()
            held.extend(records)
            if len(held) > 3:
                raise torch.OutOfMemoryError("full")
            return {"loss": self.weight.sum()}

    net = Net(1, 1)
    trainer = Trainer(net, [[{}] * 8], torch.optim.SGD(net.parameters()), Precision(CPU), 0)
    with pytest.raises(UserError, match="to 2 in all"), advising(trainer, False):
        trainer.train(0, 1)


@pytest.mark.drill
def test_one_rank_of_two_ends_the_job_with_its_advice(run, monkeypatch):
    monkeypatch.setenv("HOLDS_TRAINING", "2")
    process = run.start("--num-gpus", "2")
    result = process.wait()
    assert result.code == 1 and "Traceback" not in result.output and not process.family()
    run.spawn("--num-gpus", "2", advice_in(result.output))
