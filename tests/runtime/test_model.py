"""The runtime's `Model` gives what `Predictor` gives."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from classifiers import Predictor
from classifiers.data import EvalTransform
from classifiers.data.datasets.unlabelled import LooseImages
from classifiers_runtime import Model, UserError
from classifiers_runtime.model import _READER
from tests.helpers import encode, error_between, photo, write
from tests.runtime.agreement import assert_same_results
from tests.test_manual import python_in


@pytest.fixture(scope="module")
def predictor(trained):
    return Predictor(trained.folder / "model_final.pth", reject_unknown=True)


def with_metadata(file, **changes):
    """The file's content with other metadata. None removes a key."""
    model = onnx.load(file)
    texts = {p.key: p.value for p in model.metadata_props} | {
        key: value if value is None else json.dumps(value) for key, value in changes.items()
    }
    onnx.helper.set_model_props(model, {key: text for key, text in texts.items() if text})
    return model.SerializeToString()


@pytest.mark.parametrize("provider", ["cpu", "CPUExecutionProvider", "openvino"])
def test_every_kind_of_input(provider, onnx_file, predictor, digits, tmp_path):
    file = next(digits.glob("val/3/*"))
    for name in ("b/2.jpg", "a.jpg", "b/no suffix", ".hidden.jpg", "__MACOSX/1.jpg", "raw.dng"):
        write(tmp_path / "folder" / name, file.read_bytes())
    write(tmp_path / "folder/cut.jpg", file.read_bytes()[:200])
    (tmp_path / "folder/b/up").symlink_to(tmp_path)
    (tmp_path / "empty").mkdir()

    def inputs():
        grey, colours = np.asarray(Image.open(file).convert("L")), np.asarray(photo(32, 32))
        paths = [digits / "val", tmp_path / "folder", tmp_path / "empty", tmp_path / "absent.jpg"]
        others = [file.read_bytes(), Image.open(file), grey, grey / 255, colours, colours[None]]
        return [*paths, *others, b"<html>", 7, grey.astype(bool)]

    results = Model(onnx_file, reject_unknown=True, provider=provider)(inputs(), top_k=2)
    assert_same_results(results, predictor(inputs(), top_k=2))
    assert {result.unknown for result in results} == {True, False, None}
    assert not sys.modules.get("openvino_telemetry") and os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_flip_averaging_and_an_intensity_range(onnx_file, trained, digits):
    deep = np.asarray(Image.open(next(digits.glob("val/2/*"))).convert("L"), np.uint16) * 16
    with pytest.raises(UserError, match="intensity_range"):
        Model(onnx_file)(deep)
    options = {"flip_averaging": True, "intensity_range": [0, 4095]}
    expected = Predictor(trained.folder / "model_final.pth", **options)(deep)
    assert_same_results(Model(onnx_file, **options)(deep), expected)


GEOMETRIES = [
    dict(interpolation="bicubic", crop_ratio=0.9),
    dict(interpolation="bilinear", squash=True, squash_crop_ratio=0.8),
    dict(interpolation="lanczos", crop_ratio=1.3),
    dict(interpolation="nearest", pad=True),
]


def pixel_errors(onnx_file, images, size, geometry):
    """The largest and the mean difference for each image that training can read."""
    transform = EvalTransform(size, **geometry, intensity_range="image")
    keys = {key: getattr(transform, key) for key in ("resize", "interpolation", "squash", "pad")}
    model = Model(with_metadata(onnx_file, image_size=size, intensity_range="image", **keys))
    loose, errors = LooseImages(images), []
    items = _READER.items(images)
    assert [name for name, _ in items] == list(map(loose.path, range(len(loose))))
    for index, (name, open_image) in enumerate(items):
        ours, theirs = np.empty((2, 3, *size), np.uint8)
        transform.draw(loose.open(index), 0, ours)
        model.draw(model.ranged(name, open_image()), theirs)
        errors.append((error_between(ours, theirs).max(), error_between(ours, theirs).mean()))
    return np.array(errors)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_pixels_of_large_and_turned_images(onnx_file, geometry):
    images = []
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        images.append(encode(photo(403, 301), exif=exif, subsampling=orientation % 3))
    (transparent := photo(301, 403)).putalpha(photo(301, 403, seed=1).convert("L"))
    images.append(encode(transparent, "PNG", exif=exif))
    largest, mean = pixel_errors(onnx_file, images, [24, 32], geometry).max(0)
    assert largest <= 1 and mean < 0.03


@pytest.mark.parametrize("folder", ["formats", "imagenet-photos"])
def test_the_pixels_of_real_files(onnx_file, real_data, folder):
    errors = pixel_errors(onnx_file, real_data / folder, [64, 64], GEOMETRIES[0])
    assert len(errors) > 50 and errors[:, 0].max() <= 2 and errors[:, 1].mean() < 0.02


@pytest.mark.parametrize(
    "changes, options, message",
    [
        ({"format_version": 4}, {}, "later release"),
        ({"format_version": None}, {}, "classifiers export"),
        ({"resize": "wide"}, {}, "damaged"),
        ({"task": "ranking"}, {}, "built-in tasks"),
        ({"unknown": None}, {"reject_unknown": True}, "Export it again"),
        ({}, {"provider": "tpu"}, "Choose one of cpu"),
    ],
)
def test_what_cannot_be_run_is_refused(onnx_file, changes, options, message):
    with pytest.raises(UserError, match=message):
        Model(with_metadata(onnx_file, **changes), **options)


def test_other_files_are_refused(trained):
    with pytest.raises(UserError, match="not an ONNX file"):
        Model(trained.folder / "model_final.pth")
    with pytest.raises(UserError, match="No such file"):
        Model("absent.onnx")


def test_the_manuals_lines_need_neither_pytorch_nor_linux(onnx_file, trained, tmp_path):
    row = trained.predictions[7]
    (tmp_path / "model.onnx").symlink_to(onnx_file)
    (tmp_path / "a.jpg").symlink_to(row["path"])
    absent = ["torch", "classifiers", "onnx", "fcntl", "resource"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{python_in('runtime.md')}"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    name, confidence, _ = output.split()
    assert name == row["prediction"]
    assert float(confidence) == pytest.approx(float(row["confidence"]), abs=1e-4)
