"""`calibrate`, and that whatever predicts then follows it."""

import numpy as np
import pytest
import torch

import classifiers
from classifiers import Predictor
from tests.engine.test_multi_label import colours, finished  # noqa: F401
from tests.helpers import read_rows, refused, succeeds, write_photos


def probabilities_of(checkpoint, images):
    predictor = Predictor(checkpoint)
    rows = (dict(zip(r.classes, r.probabilities)) for r in predictor(images, top_k=99))
    return torch.tensor([[row[name] for name in predictor.classes] for row in rows])


def test_a_temperature_changes_the_probabilities_alone(trained, digits, tmp_path):
    final, images = trained.folder / "model_final.pth", digits / "val"
    before = final.read_bytes()
    result = classifiers.calibrate(final, digits, tmp_path / "a.pth")
    temperature = result.calibration.temperature
    assert final.read_bytes() == before and abs(temperature - 1) > 0.05
    expected = (probabilities_of(final, images).log() / temperature).softmax(1)
    assert torch.allclose(probabilities_of(result, images), expected, atol=1e-5)
    assert result.gain.before["loss"] == pytest.approx(trained.scores["loss"], rel=1e-4)
    assert torch.load(result.path)["format_version"] == 2  # release 0.1 would ignore it
    again = classifiers.calibrate(result, digits, tmp_path / "b.pth")
    assert again.calibration == result.calibration


def test_a_recall_for_one_class_in_predict_and_in_evaluation(trained, digits, run, tmp_path):
    rows = trained.scores["per_class"]
    name = min(rows, key=lambda name: rows[name]["recall"])
    assert rows[name]["recall"] < 1
    aim = ["--aim", "recall=1", "--class", name, "--output", file := tmp_path / "a.pth"]
    output = succeeds("calibrate", trained.folder / "model_final.pth", digits, *aim)
    assert "cross-validated" in output and "training images" not in output
    succeeds("predict", file, digits / "val", "--output", tmp_path / "a.csv")
    predicted = {row["path"]: row for row in read_rows(tmp_path / "a.csv")}
    assert {row["prediction"] for p, row in predicted.items() if f"/val/{name}/" in p} == {name}

    run.config = "demo"
    run.train("--eval-only", f"train.init_checkpoint={file}")
    assert run.scores["per_class"][name]["recall"] == 1
    assert "thresholds for recall=1" in (run.folder / "report.html").read_text()
    for row in run.predictions:
        ours = predicted[row["path"]]
        assert row["prediction"] == ours["prediction"]
        assert float(row["confidence"]) == pytest.approx(float(ours["confidence"]), abs=1e-5)
    run.train(
        "--overwrite",
        f"train.init_checkpoint={file}",
        "model.model.options.width=8",
        "train.max_iter=1",
    )
    assert "calibration" not in run.checkpoint()


def test_an_image_may_get_no_class(trained, digits, run, tmp_path):
    final = trained.folder / "model_final.pth"
    result = classifiers.calibrate(final, digits, tmp_path / "a.pth", aim="precision=1")
    content, limit = (
        torch.load(result.path),
        np.median(probabilities_of(result, digits / "val").amax(1)),
    )
    content["calibration"]["thresholds"] = [float(limit)] * 10
    torch.save(content, result.path)
    results = Predictor(result)(digits / "val")
    assert sum(not r.labels and r.prediction == "" for r in results) == 20
    run.config = "demo"
    run.train("--eval-only", f"train.init_checkpoint={result.path}")
    assert [row["prediction"] for row in run.predictions] == [r.prediction for r in results]
    assert "not finite" not in run.output
    # A probability is as good as before when its image is given no class.
    claimed = np.array([r.probabilities[0] for r in results])
    gaps = claimed - [f"/val/{r.classes[0]}/" in r.path for r in results]
    error = abs(np.bincount(np.ceil(15 * claimed).astype(int), gaps)).sum() / len(results)
    assert run.scores["calibration_error"] == pytest.approx(error, abs=1e-5)


def test_each_of_several_labels_gets_its_threshold(finished, colours, tmp_path):  # noqa: F811
    final, images = finished.folder / "model_final.pth", colours / "images"
    result = classifiers.calibrate(final, colours, tmp_path / "a.pth", aim="recall=1")
    logits = probabilities_of(final, images).double().logit() / result.calibration.temperature
    expected = (logits.sigmoid() >= torch.tensor(result.calibration.thresholds)).numpy()
    predictor = Predictor(result)
    found = [[name in r.labels for name in predictor.classes] for r in predictor(images, top_k=1)]
    assert np.array_equal(found, expected) and (expected != (logits > 0).numpy()).any()
    assert result.gain.before["exact match"] == finished.scores["exact_match"]


def test_what_is_warned_of_and_refused(trained, digits, tmp_path):
    arguments = ["calibrate", trained.folder / "model_final.pth", "--output", tmp_path / "a.pth"]
    assert "160 of the 160 images are training" in succeeds(*arguments, digits, "--split", "train")
    assert "160 of the 160 images are training" in succeeds(*arguments, digits / "train")
    assert "--class" in refused(*arguments, digits, "--aim", "recall=0.9")
    assert "--aim" in refused(*arguments, digits, "--class", "1")
    assert "no class 'x'" in refused(*arguments, digits, "--aim", "f1", "--class", "x")
    assert "at least 10" in refused(*arguments, write_photos(tmp_path / "few", ["0", "1"]))
    assert "cat" in refused(*arguments, write_photos(tmp_path / "other"))
    best = trained.folder / "model_best.pth"
    assert "did not write" in refused(*arguments[:2], digits, "--output", best)
