import json
import shutil
import sys

import onnxruntime
import pytest
import torch

from classifiers import Predictor, build_data_loader
from classifiers.data import EvalTransform, ImageDataset
from classifiers.deploy import export
from classifiers_runtime import Model
from tests.helpers import refused, succeeds
from tests.runtime.agreement import assert_same_results


@pytest.fixture(scope="module")
def exported(trained, onnx_file, tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("exported"), trained.folder / "model_final.pth"
    shutil.copy(onnx_file, folder)
    assert "Checked with" in succeeds("export", weights, "--output", folder / "model.pt2")
    return folder


def test_both_files_agree_with_evaluation(exported, trained, digits):
    ((images, _),) = build_data_loader(
        ImageDataset(digits, "val", EvalTransform(32, crop_ratio=1)), training=False
    )
    session = onnxruntime.InferenceSession(exported / "model.onnx")
    metadata = {
        key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()
    }
    assert metadata.pop("unknown") and [each.name for each in session.get_outputs()] == ["logits"]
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
        assert_same_results(Model(out)(digits / "val"), Predictor(file)(digits / "val"))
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
