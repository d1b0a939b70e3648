"""12-bit data in 16-bit files, from training to prediction."""

import numpy as np
import pytest
import torch
from PIL import Image

import classifiers
from classifiers import Predictor, UserError
from tests.helpers import Runs, read_rows, refused, succeeds

SMALL = ["model.model.options.width=8", "dataloader.train.batch_size=16", "train.max_iter=2"]


def converted(digits, root, convert):
    for file in digits.rglob("*.jpg"):
        target = root / file.relative_to(digits).with_suffix(".png")
        target.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(convert(np.asarray(Image.open(file).convert("L")))).save(target)
    return root


def in_12_bits(grey):
    return np.rint(grey * (4095 / 255)).astype(np.uint16)


@pytest.fixture(scope="module")
def twelve(digits, tmp_path_factory):
    return converted(digits, tmp_path_factory.mktemp("twelve"), in_12_bits)


@pytest.fixture(scope="module")
def twelve_run(twelve, tmp_path_factory):
    return (
        Runs(twelve, tmp_path_factory.mktemp("runs"))
        .new("run", config="demo")
        .train(*SMALL, "train.seed=1")
    )


def range_of(run):
    return run.checkpoint()["preprocessing"].get("intensity_range")


def test_training_sees_what_8_bits_would_give(twelve_run, digits, run, tmp_path):
    assert twelve_run.output.count("from 0 (black) to 4095 (white)") == 1
    assert list(range_of(twelve_run)) == [0, 4095]
    run.runs.data, run.config = converted(digits, tmp_path / "eight", np.asarray), "demo"
    run.train(*SMALL, "train.seed=1")
    assert range_of(run) is None and "Intensity" not in run.output
    assert run.scores["loss"] == pytest.approx(twelve_run.scores["loss"])


@pytest.mark.parametrize("recorded", [None, (0.0, 5000.0)])
def test_a_resumed_run_keeps_its_range(twelve, run, recorded):
    """An earlier release recorded none."""
    run.runs.data, run.config = twelve, "demo"
    run.train(*SMALL)
    for file in run.folder.glob("*.pth"):
        content = torch.load(file)
        content["preprocessing"]["intensity_range"] = recorded
        torch.save(content, file)
    run.train("--resume", *SMALL[:2], "train.max_iter=3")
    assert range_of(run) == recorded and "Intensity" not in run.output


def test_an_8_bit_model_stops_until_it_is_told_the_range(trained, twelve, run, tmp_path):
    model, images = trained.folder / "model_final.pth", twelve / "val"
    values = np.asarray(Image.open(file := next(images.rglob("*.png"))))
    eight = np.rint(values / (4095 / 255)).astype(np.uint8)
    predictor, told = Predictor(model), Predictor(model, intensity_range=[0, 4095])
    (expected,) = predictor(eight)
    for image in (file, Image.open(file), values, values.astype(np.float32), values // 4):
        with pytest.raises(UserError, match=r"intensity_range=\[LOW,HIGH\]"):
            predictor(image)
    for result in (*told([file, values]), *predictor([eight / 255, eight * np.uint16(257)])):
        assert result.probabilities == pytest.approx(expected.probabilities, abs=1e-5)

    output = ["--output", tmp_path / "a.csv"]
    assert "--intensity-range" in refused("predict", model, images, *output)
    succeeds("predict", model, file, *output, "--intensity-range", "0,4095")
    assert read_rows(output[1])[0]["prediction"] == expected.prediction

    run.runs.data, run.config = twelve, "demo"
    scoring = ["--eval-only", f"train.init_checkpoint={model}"]
    assert "dataloader.intensity_range=[LOW,HIGH]" in run.refused(*scoring)
    run.train(*scoring, "dataloader.intensity_range=[0,4095]")
    assert run.scores["accuracy"] == pytest.approx(trained.scores["accuracy"], abs=0.06)

    with pytest.raises(UserError, match="intensity_range"):
        classifiers.calibrate(model, twelve, tmp_path / "a.pth")
    result = classifiers.calibrate(model, twelve, tmp_path / "a.pth", intensity_range=[0, 4095])
    assert Predictor(result)(file)[0].prediction == expected.prediction


def test_a_12_bit_model_stops_at_another_scale(twelve_run):
    predictor, ramp = Predictor(twelve_run.folder / "model_final.pth"), np.linspace(0, 1, 64)
    image = ramp.reshape(8, 8)
    assert predictor((image * 90).astype(np.uint16))[0].error is None  # merely dark
    for other in (image, (image * 65535).astype(np.uint16)):
        with pytest.raises(UserError, match="trained on values from 0 to 4095"):
            predictor(other)
