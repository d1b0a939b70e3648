from itertools import islice

import pytest
import torch
from torchvision import transforms as T

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from classifiers.errors import UserError
from tests.helpers import write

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
