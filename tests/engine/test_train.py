import os
import pty
import shutil
import subprocess
import sys
import termios
from itertools import islice

import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms import v2

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from classifiers.engine.trainer import Trainer
from tests.helpers import ROOT, write
from tests.parts import tiny_net

PLAIN = ["model.model.batch_norm=false", "model.model.dropout=0"]


def test_a_run_learns_and_fills_its_folder(trained):
    assert trained.scores["accuracy"] > 0.8
    assert trained.metrics[-1]["total_loss"] < trained.metrics[0]["total_loss"] / 2
    names = {file.name.partition(".tfevents")[0] for file in trained.folder.iterdir()}
    assert names >= {"config.yaml", "log.txt", "events.out", "last_checkpoint", "model_best.pth"}
    rows = trained.predictions
    assert list(rows[0]) == ["path", "label", "prediction", "confidence"]
    assert len({row["path"] for row in rows}) == trained.scores["num_images"] == 40
    assert all(row["path"].split("/")[-2] == row["label"] for row in rows)
    assert sum(row["label"] == row["prediction"] for row in rows) / 40 == trained.scores["accuracy"]
    assert "PyTorch" in (trained.folder / "log.txt").read_text()
    assert "PyTorch" not in trained.output and "\r" not in trained.output


def test_the_step_gives_the_losses_of_a_plain_loop(run, digits):
    run.train("train.log_period=1", "model.model.dropout=0", "lr_multiplier=null")
    torch.manual_seed(0)
    net, losses = tiny_net(dropout=0), []
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    dataset = ImageDataset(digits, "train", TrainTransform(16, scale=(0.8, 1), flip=0))
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    for images, labels in islice(build_data_loader(dataset, 12, seed=0), 30):
        loss = F.cross_entropy(net(normalize(images / 255)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert [line["total_loss"] for line in run.metrics] == pytest.approx(losses, rel=1e-3)


def test_two_processes_give_the_weights_of_one(run):
    two = run.sibling("two").spawn("--num-gpus", "2", *PLAIN)
    run.train(*PLAIN)
    assert "2 CPU processes over gloo" in two.output
    torch.testing.assert_close(two.checkpoint()["model"], run.checkpoint()["model"])
    assert [m["total_loss"] for m in two.metrics] == pytest.approx(
        [m["total_loss"] for m in run.metrics], rel=1e-4
    )
    assert [row["path"] for row in two.predictions] == [row["path"] for row in run.predictions]


def test_losses_are_read_only_when_they_are_logged(run, monkeypatch):
    reads, original = set(), Trainer.check_losses
    monkeypatch.setattr(
        Trainer, "check_losses", lambda self: (reads.add(self.iter), original(self))
    )
    run.train("train.log_period=10", "train.eval_period=0", "train.checkpointer.period=0")
    assert reads == {9, 19, 29}


def test_config_yaml_holds_only_inputs_and_runs_again(run):
    run.train("train.max_iter=null", "train.epochs=1")
    assert run.metrics[-1]["iteration"] + 1 == 160 // 12
    again = run.sibling("again")
    again.config = run.folder / "config.yaml"
    assert again.train("train.epochs=2").metrics[-1]["iteration"] + 1 == 2 * 160 // 12


def test_an_unset_seed_is_drawn_and_kept(run):
    seed = run.train("train.seed=null").checkpoint()["seed"]
    run.assert_equals(run.sibling("again").train(f"train.seed={seed}"))


def test_a_stock_config_runs_unchanged(run):
    run.config = ROOT / "tests/configs/stock.py"
    run.spawn("--num-gpus", "2")
    assert run.scores["counts"] == {"seen": 40, "local": 2}
    assert run.metrics[-1]["loss_class"] == run.metrics[-1]["total_loss"]
    assert "data order starts again" in run.train("--resume", "train.max_iter=3").output
    shutil.rmtree(run.folder)


@pytest.mark.parametrize("config", ["tiny", "ordinary"])
def test_validation_labels_map_by_name(run, own_digits, config):
    run.config, run.runs.data = ROOT / f"tests/configs/{config}.py", own_digits
    shutil.rmtree(own_digits / "val/0")
    rows = run.train().predictions
    assert all(row["path"].split("/")[-2] == row["label"] for row in rows)
    (own_digits / "val/4").rename(own_digits / "val/four")
    assert "'four'" in run.refused("--overwrite")
    assert (run.folder / "model_final.pth").exists()  # the refusal came before the overwriting


@pytest.mark.parametrize(
    "override, message",
    [
        ("dataloader.train.dataset.root=/nowhere", "no dataset at /nowhere"),
        ("train.device=tpu", "Unknown device"),
        ("train.max_iter=0", "must be positive"),
        ("optimizer.lr=-1", "learning rate"),
        ("model.model.num_classes=3", "3 outputs, but there are 10 classes"),
        ("dataloader.image_size=2", "does not take images of 2 x 2"),
        ("train.init_checkpoint=/nowhere.pth", "no checkpoint at"),
    ],
)
def test_mistakes_end_before_training(run, override, message):
    assert message in run.refused(override)
    run.train("train.max_iter=1")  # and leave no run behind


def test_a_batch_must_divide_among_the_processes(run):
    result = run.start("--num-gpus", "2", "dataloader.train.total_batch_size=5").wait()
    assert result.code == 1 and "Traceback" not in result.output
    assert result.output.count("does not divide among 2 processes") == 1


def test_flags_and_overrides_come_in_any_order(run):
    write(run.folder / "metrics.json", '{"iteration": 0}\n')
    assert len(run.train("train.max_iter=2", "--overwrite", "train.log_period=1").metrics) == 2


def test_a_terminal_gets_a_progress_bar(run):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    arguments = [sys.executable, ROOT / "tools/lazyconfig_train_net.py", *run.arguments()]
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # how a closed terminal ends
            while True:
                screen += os.read(ours, 65536)
    os.close(ours)
    assert process.returncode == 0
    bar = [line for line in screen.decode().split("\r") if "|" in line][-1]
    for part in ("epoch 3/3", " loss ", "val loss", "top-1", "top-5", "images/s", "left"):
        assert part in bar


@pytest.mark.parametrize(
    "error, advice",
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "train.accumulate"),
        (ValueError("Expected more than 1 value per channel"), "BatchNorm"),
    ],
)
def test_a_batch_of_the_wrong_size_is_explained(run, monkeypatch, error, advice):
    def fail(trainer):
        raise error

    monkeypatch.setattr(Trainer, "run_step", fail)
    assert advice in run.refused()
