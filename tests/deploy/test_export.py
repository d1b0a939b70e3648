import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from classifiers import build_data_loader
from classifiers.data import EvalTransform, ImageDataset
from classifiers.data.images import open_picture
from classifiers.deploy import export
from tests.helpers import error_between, photo, refused, succeeds
from tests.test_manual import python_in


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for name in ("model.onnx", "model.pt2"):
        assert "Checked with" in succeeds(
            "export", trained.folder / "model_final.pth", "--output", folder / name
        )
    return folder


def test_both_files_agree_with_evaluation(exported, trained, digits):
    ((images, _),) = build_data_loader(
        ImageDataset(digits, "val", EvalTransform(32, crop_ratio=1)), training=False
    )
    session = onnxruntime.InferenceSession(exported / "model.onnx")
    metadata = {
        key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()
    }
    program = torch.export.load(
        exported / "model.pt2", extra_files=(extra := {"metadata.json": ""})
    )
    assert json.loads(extra["metadata.json"]) == metadata and metadata["resize"] == 32
    for logits in (
        torch.tensor(session.run(None, {"images": images.numpy()})[0]),
        program.module()(images),
    ):
        confidence, labels = logits.softmax(1).max(1)
        assert [metadata["class_names"][n] for n in labels] == [
            row["prediction"] for row in trained.predictions
        ]
        assert confidence.tolist() == pytest.approx(
            [float(row["confidence"]) for row in trained.predictions], abs=1e-4
        )


def test_the_manuals_lines_run_without_pytorch(exported, trained):
    row = trained.predictions[7]
    shutil.copy(row["path"], exported / "photo.jpg")
    script = f"import sys; sys.modules['torch'] = None\n{python_in('exporting.md')}"
    name, confidence = subprocess.check_output(
        [sys.executable, "-c", script], cwd=exported, text=True
    ).split()
    assert name == row["prediction"] and float(confidence) == pytest.approx(
        float(row["confidence"]), abs=0.01
    )


@pytest.mark.parametrize(
    "form, orientation, subsampling",
    [*(("JPEG", n, n % 3) for n in range(1, 9)), ("PNG", 6, 0), ("TIFF", 6, 0)],
)
def test_the_manuals_pixels_are_ours_for_a_large_image(
    exported, form, orientation, subsampling, monkeypatch
):
    monkeypatch.chdir(exported)
    (exif := Image.Exif())[274] = orientation
    image = photo(403, 301)
    if form == "PNG":
        image.putalpha(photo(403, 301, seed=1).convert("L"))
    image.save("photo.jpg", form, exif=exif, subsampling=subsampling)
    exec(python_in("exporting.md"), theirs := {})
    picture, ours = open_picture((exported / "photo.jpg").read_bytes()), np.empty((3, 32, 32), "u1")
    EvalTransform(32, theirs["meta"]["interpolation"], crop_ratio=1).draw(picture, 0, ours)
    errors = error_between(theirs["pixels"], ours)
    assert errors.max() <= 1 and errors.mean() < (0.02 if form == "JPEG" else 0.2)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_calibration_is_applied(suffix, exported, trained, digits, tmp_path):
    calibration = {"temperature": 4.0, "thresholds": [0.05, *[None] * 9], "aim": "recall"}
    torch.save(trained.checkpoint() | {"calibration": calibration}, file := tmp_path / "a.pth")
    out = tmp_path / f"a{suffix}"
    assert "and predicted" in succeeds("export", file, "--output", out)
    dataset = ImageDataset(digits, "val", EvalTransform(32, crop_ratio=1))
    ((images, _),) = build_data_loader(dataset, training=False)
    if suffix == ".onnx":
        session = onnxruntime.InferenceSession(out)
        assert json.loads(session.get_modelmeta().custom_metadata_map["calibration"]) == calibration
        outputs = session.run(["logits", "predicted"], {"images": images.numpy()})
        logits, predicted = map(torch.tensor, outputs)
    else:
        logits, predicted = torch.export.load(out).module()(images)
    plain = torch.export.load(exported / "model.pt2").module()(images)
    torch.testing.assert_close(logits, plain / 4, atol=1e-4, rtol=0)
    expected = torch.where(logits.softmax(1)[:, 0] >= 0.05, 0, 1 + logits[:, 1:].argmax(1))
    assert predicted.nonzero()[:, 1].tolist() == expected.tolist() != plain.argmax(1).tolist()


def test_a_file_that_differs_is_not_written(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(
        export._Standalone, "forward", lambda self, images: self.net.model(images / 255)
    )
    assert "differ" in refused(
        "export", trained.folder / "model_final.pth", "--output", tmp_path / "a.pt2"
    )
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_names_its_install_command(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install '.[export]'" in refused(
        "export", trained.folder / "model_final.pth", "--output", tmp_path / "a.onnx"
    )
