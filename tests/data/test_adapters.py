import json

import pytest
import torch

from classifiers.data import PipelineLoader
from classifiers.utils.errors import UserError
from tests.helpers import ROOT, refused, succeeds


@pytest.fixture
def arguments(run, digits):
    def make(config, *more):
        places = f"train.data={digits}", f"train.output_dir={run.folder}"
        return ["train", "--config-file", ROOT / f"tests/configs/{config}.py", *places, *more]

    return make


def test_any_iterable_of_batches_trains(run, arguments):
    succeeds(*arguments("iterable", "train.max_iter=null", "train.epochs=3"))
    assert run.checkpoint()["iteration"] == 14
    assert {row["prediction"] for row in run.predictions} == {"1"}


def test_one_without_a_length_needs_max_iter(arguments):
    once = ["iterable", "dataloader.train.kind=iterator"]
    assert "Set train.max_iter" in refused(*arguments(*once, "train.max_iter=null"))
    assert "no batches left at iteration 5" in refused(*arguments(*once, "train.max_iter=6"))
    succeeds(*arguments(*once, "train.max_iter=5", "--overwrite"))


class LikeRocal:
    """As its source has it: the same tensors every time, and a reset at the end of an epoch."""

    def __init__(self):
        self.images, self.labels, self.step = torch.zeros(2, 3, 4, 4), torch.zeros(2).long(), 0

    def __next__(self):
        self.step = (self.step + 1) % 3
        if not self.step:
            raise StopIteration
        return [self.images.fill_(self.step)], self.labels.fill_(self.step)


@pytest.mark.parametrize("reported", [100, 12], ids=["older", "newer"])
def test_rocals_length_is_in_batches(reported):
    members = {"iterator_length": 100, "batch_size": 8, "__len__": lambda _: reported}
    assert len(PipelineLoader(type("Iterator", (), members)())) == 12


def test_batches_in_rocals_form_stay_valid():
    loader = PipelineLoader(LikeRocal())
    assert [(int(x.max()), y.tolist()) for x, y in [*iter(loader), *iter(loader)]] == [
        (1, [1, 1]),
        (2, [2, 2]),
    ] * 2


def labels_through_dali(labels):
    batch = [{"data": torch.zeros(2, 3, 4, 4), "label": torch.tensor(labels)}]
    return next(iter(PipelineLoader(iter([batch]))))[1]


@pytest.mark.parametrize(
    "labels, expected",
    [
        ([[3], [0]], [3, 0]),
        ([3.0, 0.0], [3, 0]),
        ([[0, 1, 1], [1, 0, 0]], [[0.0, 1, 1], [1, 0, 0]]),
        ([[0.25, 0.75], [1, 0]], [[0.25, 0.75], [1, 0]]),
    ],
)
def test_class_numbers_and_rows_keep_their_values(labels, expected):
    torch.testing.assert_close(labels_through_dali(labels), torch.tensor(expected))


@pytest.mark.parametrize(
    "labels", [[0.7, 1], [torch.nan, 1], [[0, 5100.5], [1, 0]], [[0, torch.nan], [1, 0]]]
)
def test_numbers_and_unknown_labels_are_refused(labels):
    with pytest.raises(UserError, match="use the built-in loader"):
        labels_through_dali(labels)


@pytest.mark.dali
@pytest.mark.parametrize("auto_reset", ["true", "false"])
def test_real_dali_trains(run, arguments, auto_reset):
    succeeds(
        *arguments(
            "dali", f"dataloader.train.iterator.auto_reset={auto_reset}", "train.max_iter=null"
        )
    )
    assert run.checkpoint()["iteration"] + 1 == 8 * 10 and run.scores["accuracy"] > 0.6


@pytest.mark.dali
def test_real_dali_takes_part_in_the_benchmark(digits, tmp_path):
    succeeds(
        "benchmark-loader",
        "--data",
        digits,
        "-b",
        4,
        "--rounds",
        1,
        "--seconds",
        0,
        "--json",
        tmp_path / "a.json",
    )
    assert json.loads((tmp_path / "a.json").read_text())["dali"]["images_per_second"] > 0
