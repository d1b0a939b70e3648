"""Predicting a number: values, intervals, heatmaps and exports."""

import json

import numpy as np
import pytest
import torch

import classifiers
from classifiers import Predictor, UserError, build_data_loader
from classifiers.data import EvalTransform, ImageDataset
from classifiers_runtime import Model
from tests.deploy.shades import known_rows, shades, train_on  # noqa: F401
from tests.helpers import read_rows, refused, succeeds, write
from tests.runtime.agreement import assert_same_results

# ruff: noqa: F811


@pytest.fixture(scope="module")
def model(shades, tmp_path_factory):
    return train_on(shades, tmp_path_factory.mktemp("number"), "number_column=weight")


@pytest.fixture(scope="module")
def calibrated(model, shades):
    return classifiers.calibrate(model, shades, coverage="80%")


def errors_of(model, root):
    paths, cells = known_rows(root, "weight")
    return abs(np.array([r.value for r in Predictor(model)(paths)]) - np.array(cells, float))


def test_values_are_in_the_users_units_and_agree_with_evaluation(model, shades):
    errors = errors_of(model, shades)
    scores = json.loads((model.parent / "eval.json").read_text())
    assert errors.mean() == pytest.approx(scores["mae"], rel=1e-4) and errors.mean() < 150
    good, bad = Predictor(model, reject_unknown=True)([shades / "images/val0.png", b"cut"])
    assert good.prediction == good.value and good.interval is None and good.unknown is not None
    assert bad.error and bad.value is None and bad.interval is None


def test_the_interval_is_conformal_and_evaluation_scores_it(calibrated, model, shades, run):
    errors = np.sort(errors_of(model, shades))
    margin = errors[40]  # the 41st of 50, since 0.8 * 51 = 40.8
    (result,) = Predictor(calibrated)(shades / "images/val1.png")
    assert result.interval == pytest.approx((result.value - margin, result.value + margin))
    assert "On 50 images, the 80% prediction interval" in repr(calibrated)
    assert str(calibrated.calibration) == "80% prediction intervals"
    run.config, run.runs.data = "demo", shades
    run.train("--eval-only", f"train.init_checkpoint={calibrated.path}", "dataloader.image_size=16")
    assert run.scores["interval_coverage"] == pytest.approx(41 / 50)
    assert run.scores["interval_width"] == pytest.approx(2 * margin, rel=1e-4)


def test_the_table_csv_and_json(calibrated, shades, tmp_path):
    image = shades / "images/val1.png"
    (result,) = Predictor(calibrated)(image)
    numbers = [result.value, *result.interval]
    assert "{:.0f} ({:.0f} to {:.0f})".format(*numbers) in succeeds(
        "predict", calibrated.path, image
    )
    for name in ("a.csv", "a.json"):
        succeeds("predict", calibrated.path, image, "--output", tmp_path / name)
    (row,), (item,) = read_rows(tmp_path / "a.csv"), json.loads((tmp_path / "a.json").read_text())
    assert list(row) == ["path", "value", "low", "high"]
    assert [float(row[key]) for key in list(row)[1:]] == pytest.approx(numbers, abs=1e-3)
    assert [item["value"], *item["interval"]] == numbers and "classes" not in item
    assert "only numbers" in refused("predict", calibrated.path, image, "--probabilities")


def test_intervals_are_refused_on_too_few_images_or_on_training_images(model, shades, tmp_path):
    arguments = ["calibrate", model, "--output", tmp_path / "a.pth", shades]
    message = refused(*arguments, "--coverage", "0.99")
    assert "at least 99 images whose weight is known, but there are 50" in message
    assert "lower --coverage to 0.98" in message
    assert "too narrow" in refused(*arguments, "--split", "train")
    assert "too narrow" in refused(*arguments, "score_training_images=true", "--split", "all")
    assert "only numbers" in refused(*arguments, "--aim", "f1")
    assert not list(tmp_path.iterdir())
    assert "On 50 images, the 90%" in succeeds(*arguments, "--split", "all")


def test_a_group_counts_once(model, shades, tmp_path):
    rows = [f"{p},{cell},{n % 8}" for n, (p, cell) in enumerate(zip(*known_rows(shades, "weight")))]
    table = write(tmp_path / "data/labels.csv", "\n".join(["path,weight,farm", *rows]))
    keys = {"number_column": "weight", "group_column": "farm"}
    with pytest.raises(UserError, match="at least 9 groups of images"):
        classifiers.calibrate(model, table, tmp_path / "a.pth", **keys)
    result = classifiers.calibrate(model, table, tmp_path / "a.pth", coverage=0.8, **keys)
    assert (result.gain.num_images, result.gain.num_independent) == (50, 8)


def test_classes_and_numbers_are_not_taken_for_each_other(trained, model, digits, tmp_path):
    assert "weight" in refused("calibrate", model, digits, "--output", tmp_path / "a.pth")
    with pytest.raises(UserError, match="only classes"):
        classifiers.calibrate(trained.folder / "model_final.pth", digits, coverage=0.9)


def test_a_heatmap_needs_no_target(model, shades, tmp_path):
    predictor, image = Predictor(model), shades / "images/val1.png"
    heat = predictor.explain(image)
    assert heat.max() == 1 and np.array_equal(heat, predictor.explain(image, "weight"))
    succeeds("predict", model, image, "--explain", tmp_path / "maps")
    assert (tmp_path / "maps/val1_heatmap.jpg").exists()


def test_exports_give_the_same_values(calibrated, shades, tmp_path):
    dataset = ImageDataset(shades, "val", EvalTransform(16, crop_ratio=1), number_column="weight")
    ((images, _),) = build_data_loader(dataset, training=False)
    paths = list(map(dataset.path, range(len(dataset))))
    expected = Predictor(calibrated)(paths)
    exported = classifiers.export(calibrated, tmp_path / "a.pt2")
    values = torch.export.load(exported.path).module()(images)
    assert exported.outputs == ("values",)
    assert values[:, 0].tolist() == pytest.approx([result.value for result in expected], abs=0.01)
    assert Predictor(classifiers.export(calibrated, tmp_path / "a.safetensors"))(paths) == expected


@pytest.mark.parametrize(
    "change", [{"margins": [1.0, 2.0]}, {"margins": [-1.0]}, {"margins": None}, {"coverage": 2}]
)
def test_a_damaged_interval_is_refused(calibrated, change, tmp_path):
    content = torch.load(calibrated.path)
    torch.save(content | {"calibration": content["calibration"] | change}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="is damaged: calibration"):
        Predictor(tmp_path / "a.pth")


def test_the_runtime_gives_the_same_fields(calibrated, shades, tmp_path):
    inputs = [shades / "images", b"unreadable"]
    model = Model(classifiers.export(calibrated, tmp_path / "a.onnx"), reject_unknown=True)
    assert_same_results(model(inputs), Predictor(calibrated, reject_unknown=True)(inputs))
