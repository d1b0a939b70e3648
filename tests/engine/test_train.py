import os
import pty
import re
import shutil
import subprocess
import sys
import termios
from itertools import islice

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from tests.helpers import ROOT, write
from tests.parts import tiny_net
from tests.reference import on_training_pass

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


def test_the_host_waits_for_the_device_only_to_log(run):
    """On a GPU, each of these calls waits for all the work that is queued."""
    reads = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__float__", "__int__"}
    steps, read_after = [], set()

    class NoteReads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if steps and function.__name__ in reads and args[0].dtype != torch.uint8:  # no pixels
                read_after.add(len(steps))
            return function(*args, **(kwargs or {}))

    with on_training_pass(steps.append), NoteReads():
        run.train("train.log_period=10", "train.eval_period=0", "train.checkpointer.period=0")
    assert read_after == {10, 20, 30}


def test_config_yaml_holds_only_inputs_and_runs_again(run):
    run.train("train.max_iter=null", "train.epochs=1")
    assert run.metrics[-1]["iteration"] + 1 == 160 // 12
    again = run.sibling("again")
    again.config = run.folder / "config.yaml"
    assert again.train("train.epochs=2").metrics[-1]["iteration"] + 1 == 2 * 160 // 12


def test_an_unset_seed_is_drawn_and_kept(run):
    seed = run.train("train.seed=null").checkpoint()["seed"]
    run.assert_equals(run.sibling("again").train(f"train.seed={seed}"))
    other = run.sibling("other").train("train.seed=null")
    assert other.metrics[0]["total_loss"] != run.metrics[0]["total_loss"]


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_batch_must_divide_among_the_processes(run):
    result = run.start("--num-gpus", "2", "dataloader.train.total_batch_size=5").wait()
    assert result.code == 1 and "Traceback" not in result.output
    assert result.output.count("does not divide among 2 processes") == 1


def test_flags_and_overrides_come_in_any_order(run):
    write(run.folder / "metrics.json", '{"iteration": 0}\n')
    assert len(run.train("train.max_iter=2", "--overwrite", "train.log_period=1").metrics) == 2


@pytest.mark.slow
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


def test_the_advice_for_a_full_device_helps(run):
    def hold_at_most_six_images(output):
        if len(output) > 6:
            raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")

    with on_training_pass(hold_at_most_six_images):
        message = run.refused()
        assert "out of memory" in message and "2.00 GiB" in message
        run.train(re.search(r"train\.\w+=\d+", message)[0])


def test_a_batch_too_small_for_batch_norm_is_explained(run):
    one_pixel_maps = ["dataloader.image_size=3", "train.max_iter=1"]
    message = run.refused(*one_pixel_maps, "dataloader.train.total_batch_size=1")
    assert "BatchNorm" in message and "total_batch_size" in message
    run.train(*one_pixel_maps, "dataloader.train.total_batch_size=2")
