from itertools import islice

import pytest
import torch
from torchvision import transforms as T

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from classifiers.utils.errors import UserError
from tests.helpers import command, read_rows, refused, succeeds, write

REASONS = ["empty", "truncated", "HTML", "No such file"]


def spoil(files):
    write(files[0], b"")
    write(files[1], files[1].read_bytes()[:-60])
    write(files[2], "<!DOCTYPE html><title>404</title>")
    files[3].unlink()
    files[3].symlink_to("gone.jpg")
    return files[:4]


@pytest.mark.parametrize("transform", [TrainTransform(16), T.ToTensor()])
def test_training_replaces_them_deterministically_and_names_each_once(
    own_digits, transform, caplog
):
    dataset = ImageDataset(own_digits, "train", transform)
    files = spoil(sorted(own_digits.glob("train/*/*"))[::9])
    batches = list(islice(build_data_loader(dataset, 16, 0, seed=0), 30))
    for file, reason in zip(files, REASONS):
        (line,) = [line for line in caplog.messages if str(file) in line]
        assert reason in line
    for batch, again in zip(batches, build_data_loader(dataset, 16, 2, seed=0)):
        assert len(batch[0]) == 16 and torch.equal(batch[0], again[0])
        assert [path.split("/")[-2] for path in batch.paths] == list(map(str, batch[1].tolist()))


@pytest.mark.parametrize("step", [1, 5])
def test_training_stops_when_too_many_are_bad(own_digits, step):
    dataset = ImageDataset(own_digits)
    for file in sorted(own_digits.glob("train/*/*"))[::step]:
        file.unlink()  # in the middle of a run
    with pytest.raises(UserError, match="limit of 10%"):
        list(islice(build_data_loader(dataset, 16, 1), 11))


@pytest.mark.parametrize("batch", [1, 7])
def test_evaluation_leaves_them_out_and_counts_them(run, own_digits, batch):
    run.runs.data, files = own_digits, spoil(sorted(own_digits.glob("val/*/*"))[::9])
    run.train(f"dataloader.test.batch_size={batch}")
    assert (run.scores["num_images"], run.scores["num_unreadable"]) == (36, 4)
    assert {row["path"] for row in run.predictions} == set(
        map(str, {*own_digits.glob("val/*/*")} - {*files})
    )
    assert [run.output.count(str(file)) for file in files] == [1] * 4  # over three evaluations


def empty(files):
    for file in files:
        write(file, b"")


def test_a_bad_validation_set_stops_training_before_its_first_step(run, own_digits):
    run.runs.data = own_digits
    empty(sorted(own_digits.glob("val/*/*"))[::8])
    message = run.refused()
    assert "5 of 40 images are unreadable" in message and "test.max_unreadable" in message
    assert not run.metrics
    run.train("dataloader.train.max_unreadable=0.2", "train.max_iter=1")
    assert (run.scores["num_images"], run.scores["num_unreadable"]) == (35, 5)


@pytest.mark.parametrize("split, verb", [("train", "learnt"), ("val", "scored")])
def test_a_wholly_unreadable_class_stops_training(run, own_digits, monkeypatch, split, verb):
    monkeypatch.setattr("classifiers.data.loading.readability._SAMPLE_SIZE", 1)
    run.runs.data = own_digits
    empty(own_digits.glob(f"{split}/3/*"))
    limit = f"dataloader.{'test' if split == 'val' else split}.max_unreadable"
    assert f"class 3 is unreadable, so it cannot be {verb}" in run.refused(f"{limit}=0.5")
    assert not run.metrics
    run.train(f"{limit}=1", "train.max_iter=1")


def test_scoring_calibrating_and_predicting_have_the_limit(trained, run, own_digits, tmp_path):
    run.runs.data, run.config, weights = own_digits, "demo", trained.folder / "model_final.pth"
    empty(sorted(own_digits.glob("val/*/*"))[::2])
    assert "20 of 40" in run.refused("--eval-only", f"train.init_checkpoint={weights}")
    assert not (run.folder / "eval.json").exists()
    assert "20 of 40" in refused("calibrate", weights, own_digits, "--output", tmp_path / "c.pth")
    predict = "predict", weights, own_digits / "val", "--output", tmp_path / "p.csv"
    assert command(*predict).code == 1
    assert sum(bool(row["prediction"]) for row in read_rows(tmp_path / "p.csv")) == 20
    succeeds(*predict, "--max-unreadable", 0.5, "--overwrite")


@pytest.mark.slow
def test_the_console_names_what_any_process_found(run, own_digits):
    run.runs.data = own_digits
    files = [
        file
        for split in ("train", "val")
        for file in spoil(sorted(own_digits.glob(f"{split}/*/*"))[::9])
    ]
    run.spawn("--num-gpus", "2")
    assert [run.output.count(str(file)) for file in files] == [1] * 8
    assert (run.scores["num_images"], run.scores["num_unreadable"]) == (36, 4)
