import json
import re
import shutil
import subprocess
import sys

import onnxruntime
import pytest
import torch

from classifiers import build_data_loader
from classifiers.data import EvalTransform, ImageDataset
from classifiers.deploy import export
from tests.helpers import ROOT, refused, succeeds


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
    (code,) = re.findall(
        r"```python\n(import json\n.*?)```", (ROOT / "docs/exporting.md").read_text(), re.DOTALL
    )
    row = trained.predictions[7]
    shutil.copy(row["path"], exported / "photo.jpg")
    script = f"import sys; sys.modules['torch'] = None\n{code}"
    name, confidence = subprocess.check_output(
        [sys.executable, "-c", script], cwd=exported, text=True
    ).split()
    assert name == row["prediction"] and float(confidence) == pytest.approx(
        float(row["confidence"]), abs=0.01
    )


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
