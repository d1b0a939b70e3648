"""Using a model with a number, a class and a 0/1 column, whose labels are partly unknown."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn import metrics

import classifiers
from classifiers import Predictor, UserError
from classifiers_runtime import Model
from tests.deploy.shades import known_rows, shades, train_on  # noqa: F401
from tests.helpers import read_rows, refused, succeeds, write
from tests.runtime.agreement import assert_same_results

# ruff: noqa: F811

KEYS = {"number_column": "weight", "label_column": ["kind", "spot"]}


@pytest.fixture(scope="module")
def model(shades, tmp_path_factory):
    keys = "number_column=weight", "label_column=[kind,spot]"
    return train_on(shades, tmp_path_factory.mktemp("several"), *keys)


@pytest.fixture(scope="module")
def calibrated(model, shades):
    return classifiers.calibrate(model, shades, aim="recall=0.7", classes=["kind=b", "spot"])


def pixels_of(paths):
    return np.stack([np.asarray(Image.open(path)).transpose(2, 0, 1) for path in paths])


def test_each_output_is_decoded_from_its_own_logits(model, shades):
    predictor, (paths, _) = Predictor(model), known_rows(shades, "kind")
    with torch.no_grad():
        logits = dict(
            zip(
                predictor.classes,
                predictor.model.logits(predictor.model.normalize(torch.tensor(pixels_of(paths)))).T,
            )
        )
    weights = np.array([row["weight"] or "nan" for row in read_rows(shades / "train.csv")], float)
    kinds = torch.stack([logits[f"kind={name}"] for name in "abc"], 1).softmax(1)
    for row, result in enumerate(predictor(paths)):
        weight, kind, spot = (result.outputs[name] for name in ("weight", "kind", "spot"))
        expected = float(logits["weight"][row]) * np.nanstd(weights) + np.nanmean(weights)
        assert weight.value == pytest.approx(expected, rel=1e-3)
        assert kind.prediction == "abc"[kinds[row].argmax()]
        assert kind.confidence == pytest.approx(float(kinds[row].max()), abs=1e-4)
        chance = float(logits["spot"][row].sigmoid())
        by_class = dict(zip(spot.classes, spot.probabilities))
        assert by_class == pytest.approx({"1": chance, "0": 1 - chance}, abs=1e-4)
        assert result.prediction["spot"] == str(int(chance > 0.5))
    (unreadable,) = predictor(b"cut")
    assert unreadable.error and unreadable.outputs == {} and unreadable.prediction is None


def test_each_output_is_calibrated_on_its_known_labels(calibrated, model, shades):
    gains, before, after = calibrated.gain, Predictor(model), Predictor(calibrated)
    assert {name: gain.num_images for name, gain in gains.items()} == dict.fromkeys(gains, 50)
    paths, cells = known_rows(shades, "weight")
    intervals = np.array([result.outputs["weight"].interval for result in after(paths)])
    errors = abs(intervals.mean(1) - np.array(cells, float))
    assert np.ptp(intervals, axis=1) == pytest.approx(2 * np.sort(errors)[45], rel=1e-4)
    for column, name, logit in (("kind", "b", "kind=b"), ("spot", "1", "spot")):
        paths, cells = known_rows(shades, column)
        plain, fitted = ([r.outputs[column] for r in each(paths)] for each in (before, after))
        hits = sum(r.prediction == name == cell for r, cell in zip(fitted, cells))
        assert gains[column].promise.counts[logit][2] == (hits, cells.count(name))
        temperature = calibrated.calibration.temperatures[after.classes.index(logit)]
        expected = (torch.tensor(plain[0].probabilities).log() / temperature).softmax(0)
        assert fitted[0].probabilities == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_output_with_few_labels_and_wrong_names(model, shades, tmp_path):
    rows = read_rows(shades / "val.csv")
    lines = [
        f"{shades / row['file']},{row['weight']},{row['kind']},{row['spot'] * (number < 6)}"
        for number, row in enumerate(rows)
    ]
    table = write(tmp_path / "data/labels.csv", "\n".join(["file,weight,kind,spot", *lines]))
    arguments = model, table, tmp_path / "a.pth"
    for options, message in (
        ({"aim": "f1"}, "at least 10 images whose spot is known, but there are 5"),
        ({"aim": "f1", "classes": "weight"}, "'weight' is a number"),
        ({"aim": "f1", "classes": "kind=d"}, "no class 'kind=d'"),
        ({"aim": "recall=0.7"}, "one of kind=a"),
    ):
        with pytest.raises(UserError, match=message):
            classifiers.calibrate(*arguments, **options, **KEYS)
    assert set(classifiers.calibrate(*arguments, **KEYS).gain) == {"weight", "kind"}


def test_the_table_csv_and_json(calibrated, shades, tmp_path):
    image = shades / "images/val1.png"
    arguments = "predict", calibrated.path, image
    outputs = Predictor(calibrated)(image)[0].outputs
    assert f"weight: {outputs['weight'].value:.0f} (" in succeeds(*arguments)
    succeeds(*arguments, "--output", tmp_path / "a.csv", "--probabilities", "--reject-unknown")
    succeeds(*arguments, "--output", tmp_path / "a.json")
    (row,), (item,) = read_rows(tmp_path / "a.csv"), json.loads((tmp_path / "a.json").read_text())
    assert float(row["weight_high"]) == pytest.approx(outputs["weight"].interval[1], abs=1e-3)
    assert item["outputs"]["weight"]["value"] == outputs["weight"].value and "unknown" in row
    for column in ("kind", "spot"):
        own = outputs[column]
        assert (
            row[f"{column}_prediction"] == item["outputs"][column]["prediction"] == own.prediction
        )
        cells = [float(row[f"{column}_probability_{name}"]) for name in own.classes]
        assert cells == pytest.approx(own.probabilities, abs=1e-6)


def test_a_heatmap_is_for_a_chosen_output(model, shades, tmp_path):
    predictor, image = Predictor(model), shades / "images/val1.png"
    kind = predictor(image)[0].prediction["kind"]
    maps = {name: predictor.explain(image, name) for name in predictor.classes}
    heat = predictor.explain(image, "kind")
    assert [name for name in maps if np.array_equal(maps[name], heat)] == [f"kind={kind}"]
    arguments = "predict", model, image, "--explain", tmp_path / "maps"
    assert "several outputs" in refused(*arguments)
    assert "no output 'wait'" in refused(*arguments, "--explain-target", "wait")
    succeeds(*arguments, "--explain-target", "kind")
    assert (tmp_path / "maps/val1_heatmap.jpg").exists()


def test_int8_scores_each_output_and_the_file_describes_them(calibrated, shades, tmp_path):
    exported = classifiers.export(calibrated, tmp_path / "a.onnx", int8=shades, max_loss=100)
    session = onnxruntime.InferenceSession(exported.path)
    meta = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert {target["name"] for target in meta["targets"]} == {"weight", "kind", "spot"}

    def run(column, names):
        paths, cells = known_rows(shades, column)
        outputs = session.run(["outputs", "predicted"], {"images": pixels_of(paths)})
        columns = list(map(meta["class_names"].index, names))
        return np.array(cells), *(output[:, columns].squeeze() for output in outputs)

    weights, values, _ = run("weight", ["weight"])
    kinds, _, mask = run("kind", ["kind=a", "kind=b", "kind=c"])
    spots, _, is_set = run("spot", ["spot"])
    margin = meta["calibration"]["margins"][meta["class_names"].index("weight")]
    expected = {
        "weight: R²": metrics.r2_score(weights.astype(float), values),
        "weight: interval coverage": np.mean(abs(weights.astype(float) - values) <= margin),
        "kind: accuracy": np.mean(kinds == np.array(list("abc"))[mask.argmax(1)]),
        "spot: micro F1": metrics.f1_score(spots == "1", is_set),
    }
    rows = exported.int8.comparisons
    assert {row.metric: row.int8 for row in rows} == pytest.approx(expected, abs=1e-4)
    assert exported.int8.loss == max(row.loss for row in rows) and expected["weight: R²"] > 0.5


def test_the_runtime_gives_the_same_fields(calibrated, shades, tmp_path):
    inputs = [shades / "images", b"unreadable"]
    model = Model(classifiers.export(calibrated, tmp_path / "a.onnx"), reject_unknown=True)
    assert_same_results(model(inputs), Predictor(calibrated, reject_unknown=True)(inputs))
