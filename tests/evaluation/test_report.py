import re

import pytest
import torch
from torch import nn

from classifiers import ClassificationAcc, ClassificationNet, build_data_loader, evaluate
from classifiers.data import EvalTransform, ImageDataset
from classifiers.reporting.report import write_report
from classifiers.utils.files import read_csv
from tests.helpers import assert_same, read_rows, succeeds, write_photos


def test_the_page_is_whole_and_self_contained(trained):
    page = (trained.folder / "report.html").read_text()
    for title in (
        "Loss",
        "Validation accuracy",
        "Learning rate",
        "Confusion matrix",
        "Reliability",
        "F1",
        "false positive rate",
        "Precision-recall",
    ):
        assert title in page
    assert f"{trained.scores['accuracy']:.1%}" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="(.*?)"', page))
    assert page.count("<figure title=") == round(40 * (1 - trained.scores["accuracy"]))


def report_of(network, root, folder):
    model, evaluator = ClassificationNet(network), ClassificationAcc()
    dataset = ImageDataset(root, "all", EvalTransform(16))
    results = evaluate(model, build_data_loader(dataset, 8, 0, training=False), evaluator)
    found = evaluator.predictions
    before = {name: value.clone() for name, value in model.state_dict().items()}
    state = torch.get_rng_state()
    page = write_report(folder, results | found.details(), [], found, dataset, model=model)
    assert_same(before, dict(model.state_dict()))
    assert torch.equal(state, torch.get_rng_state()) and network.training
    assert all(weight.grad is None for weight in model.parameters())
    return page.read_text()


@pytest.mark.parametrize("classes", [3, 12])
def test_heatmaps_and_curves_where_they_can_be_had(tmp_path, classes):
    root = write_photos(tmp_path / "data", [f"c{n}" for n in range(classes)], 24 // classes)
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Dropout()]
    head = [nn.Flatten(), nn.Linear(768, classes)]
    page = report_of(nn.Sequential(*body, *head), root, tmp_path)
    assert page.count('class="heatmap"') == 6
    assert ("Precision-recall" in page, "more classes" in page) == (classes == 3, classes == 12)
    page = report_of(nn.Sequential(*head), root, tmp_path)  # which has no feature map
    assert 'class="heatmap"' not in page and page.count("<figure title=") > 6


def test_a_wrong_label_tops_the_suspects(run, trained, own_digits):
    sure = max(
        trained.predictions, key=lambda row: (row["label"] == row["prediction"], row["confidence"])
    )
    name, wrong = sure["path"].split("/")[-1], str((int(sure["label"]) + 1) % 10)
    moved = (own_digits / "val" / sure["label"] / name).rename(own_digits / "val" / wrong / name)
    run.config, run.runs.data = "demo", own_digits
    run.train(
        "--eval-only",
        "model.model.options.width=8",
        f"train.init_checkpoint={trained.folder}/model_final.pth",
    )
    suspects = read_rows(run.folder / "suspects.csv")
    assert len(suspects) == 40 and suspects[0]["path"] == str(moved)
    page = (run.folder / "report.html").read_text()
    assert re.search(r"<figure title=.*\n.*data:image/jpeg", page)
    assert 'class="heatmap"' in page
    assert "Learning rate" in page  # the curves of the weights' run


def test_it_says_when_the_model_was_trained_on_the_images(run, digits):
    assert run.train().scores["num_trained_on"] == 0
    for override, count in [
        ("split=all", 160),
        ("split=train", 160),
        (f"root={digits}/train", 160),
        (f"root={digits}/val", 0),
    ]:
        anyway = "train.score_training_images=true"
        run.train("--eval-only", "--resume", f"dataloader.test.dataset.{override}", anyway)
        assert run.scores["num_trained_on"] == count
        assert (
            ("Trained on:" in run.output)
            == ("was trained on" in (run.folder / "report.html").read_text())
            == bool(count)
        )
        assert all(
            (row["trained_on"] == "True") == ("/train/" in row["path"])
            for row in read_rows(run.folder / "suspects.csv")
        )


def test_names_stay_text(run, tmp_path):
    classes = ["-1", "<img src=x onerror=alert(1)>", "=HYPERLINK(1)", '@a"b,c', "'+x"]
    write_photos(tmp_path / "data/train", classes)
    write_photos(tmp_path / "data/val", classes)
    run.config, run.runs.data = "demo", tmp_path / "data"
    run.train("train.max_iter=1")
    assert "<img src=x" not in (run.folder / "report.html").read_text()
    succeeds(
        "predict",
        run.folder / "model_final.pth",
        tmp_path / "data/val",
        "-k",
        5,
        "--output",
        run.folder / "own.csv",
    )
    for name in ("predictions.csv", "suspects.csv", "own.csv"):
        cells = {cell for row in read_rows(run.folder / name) for cell in row.values()}
        assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} == {"-1"}
    assert {row["label"] for row in read_csv(run.folder / "predictions.csv")} == set(classes)
