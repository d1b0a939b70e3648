"""`calibrate`, and that whatever predicts then follows it."""

import math

import numpy as np
import pytest
import torch

import classifiers
from classifiers import Predictor
from tests.engine.test_multi_label import colours, finished  # noqa: F401
from tests.helpers import read_rows, refused, succeeds, write, write_photos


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
    assert torch.load(result.path)["format_version"] >= 2  # release 0.1 would ignore it
    again = classifiers.calibrate(result, digits, tmp_path / "b.pth")
    assert again.calibration == result.calibration


def test_a_recall_for_one_class_in_predict_and_in_evaluation(trained, digits, run, tmp_path):
    rows = trained.scores["per_class"]
    name = min((n for n in rows if rows[n]["support"] >= 4), key=lambda n: rows[n]["recall"])
    size = rows[name]["support"]
    level = math.floor(100 * 0.1 ** (1 / size)) / 100  # the most that so few images can confirm
    assert rows[name]["recall"] < 1
    aim = ["--aim", f"recall={level}", "--class", name, "--output", file := tmp_path / "a.pth"]
    output = succeeds("calibrate", trained.folder / "model_final.pth", digits, *aim)
    assert f"recall={level} holds" in output and f"{size} of {size}, 100.0% (" in output
    assert "training images" not in output
    succeeds("predict", file, digits / "val", "--output", tmp_path / "a.csv")
    predicted = {row["path"]: row for row in read_rows(tmp_path / "a.csv")}
    assert {row["prediction"] for p, row in predicted.items() if f"/val/{name}/" in p} == {name}

    run.config = "demo"
    run.train("--eval-only", f"train.init_checkpoint={file}")
    assert run.scores["per_class"][name]["recall"] == 1
    page = (run.folder / "report.html").read_text()
    assert page.index(f"Aim: a recall of at least {level:.0%}") < page.index("top-1 accuracy")
    false_alarms = sum(r["prediction"] == name != r["label"] for r in run.predictions)
    assert "Misses: 0" in page and f"False alarms: {false_alarms}<" in page
    assert page.count('class="threshold"') == 4  # on both curves, with the aim and with all classes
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
    assert "calibration" not in run.checkpoint() and "is dropped" in run.output


def test_an_image_may_get_no_class(trained, digits, run, tmp_path):
    final = trained.folder / "model_final.pth"
    result = classifiers.calibrate(final, digits, tmp_path / "a.pth", aim="f1")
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
    result = classifiers.calibrate(final, colours, tmp_path / "a.pth", aim="recall=0.5")
    logits = probabilities_of(final, images).double().logit() / result.calibration.temperature
    expected = (logits.sigmoid() >= torch.tensor(result.calibration.thresholds)).numpy()
    predictor = Predictor(result)
    found = [[name in r.labels for name in predictor.classes] for r in predictor(images, top_k=1)]
    assert np.array_equal(found, expected) and (expected != (logits > 0).numpy()).any()
    assert result.gain.before["exact match"] == finished.scores["exact_match"]


def test_unknown_labels_are_left_out_of_their_class(finished, colours, tmp_path):  # noqa: F811
    rows = read_rows(colours / "val.csv")
    for row in rows[::3]:
        row["red"] = ""
    lines = [f"{colours / r['file']},{r['red']},{r['green']},{r['blue']}" for r in rows]
    table = write(tmp_path / "data/labels.csv", "\n".join(["file,red,green,blue", *lines]))
    final = finished.folder / "model_final.pth"
    result = classifiers.calibrate(final, table, tmp_path / "a.pth", aim="recall=0.5")
    for name, (_, precision, recall) in result.gain.promise.counts.items():
        known = [row for row in rows if row[name]]
        predicted = Predictor(result)([colours / row["file"] for row in known])
        cells = [row[name] for row, own in zip(known, predicted) if name in own.labels]
        assert precision == (cells.count("1"), len(cells))
        assert recall == (cells.count("1"), sum(row[name] == "1" for row in known))


def test_what_is_warned_of_and_refused(trained, digits, tmp_path):
    arguments = ["calibrate", trained.folder / "model_final.pth", "--output", tmp_path / "a.pth"]
    arguments += ["--overwrite"]
    assert "--class" in refused(*arguments, digits, "--aim", "recall=0.9")
    assert "100%" in refused(*arguments, digits, "--aim", "precision=1")
    assert "needs about" in refused(*arguments, digits, "--aim", "recall=0.9", "--class", "1")
    assert "cannot confirm" in refused(*arguments, digits, "--aim", "precision=0.95")
    assert not (tmp_path / "a.pth").exists()
    assert "--aim" in refused(*arguments, digits, "--class", "1")
    assert "no class 'x'" in refused(*arguments, digits, "--aim", "f1", "--class", "x")
    assert "at least 10" in refused(*arguments, write_photos(tmp_path / "few", ["0", "1"]))
    assert "cat" in refused(*arguments, write_photos(tmp_path / "other"))
    best = trained.folder / "model_best.pth"
    assert "--overwrite" in refused(*arguments[:2], digits, "--output", best)
