"""`export --format native`, loaded by the lines of its own model card."""

import re

import pytest
import torch

import classifiers
from classifiers import Predictor
from tests.deploy.shades import DATASET, shades  # noqa: F401
from tests.helpers import photo, refused, succeeds, write, write_hf_model

RANDOM = "model.model.pretrained=false", "train.max_iter=3", "train.store_known_images=false"


def scores_by_the_card(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    photo(150, 100).save("photo.jpg", "PNG")
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code.replace("FOLDER", str(folder)), names := {})
    return names["model"], names["scores"][0].detach()


@pytest.mark.parametrize("family, squash", [("timm/test_vit", False), ("vit", True)])
def test_classes_and_a_temperature(family, squash, run, tmp_path, monkeypatch):
    name = family if "/" in family else write_hf_model(tmp_path / "private", family)
    run.config = "finetune"
    geometry = "dataloader.image_size=48", f"dataloader.squash={squash}"
    run.train(f"model.model.name={name}", *RANDOM, *geometry)
    calibration = {"temperature": 0.5, "thresholds": [0.05, *[None] * 9], "aim": "recall"}
    torch.save(run.checkpoint() | {"calibration": calibration}, file := tmp_path / "a.pth")
    export = "export", file, "--output", (folder := tmp_path / "native"), "--format", "native"
    assert "must apply the model's thresholds" in succeeds(*export)
    model, logits = scores_by_the_card(folder, monkeypatch)
    labels = model.config.id2label.values() if squash else model.pretrained_cfg["label_names"]
    (expected,) = Predictor(file)("photo.jpg", top_k=10)
    assert dict(zip(labels, logits.softmax(0).tolist())) == pytest.approx(
        dict(zip(expected.classes, expected.probabilities)), abs=1e-3
    )
    assert not any(b"private" in each.read_bytes() for each in folder.iterdir())
    (folder / "model.safetensors").unlink()
    write(folder / "README.md", "mine")
    assert "--overwrite" in refused(*export) and (folder / "README.md").read_text() == "mine"


def test_a_number_is_in_its_units(run, shades, tmp_path, monkeypatch):  # noqa: F811
    run.config, run.runs.data = "finetune", shades
    keys = f"{DATASET}.number_column=weight", "dataloader.image_size=32"
    run.train("model.model.name=timm/test_convnext", *RANDOM, *keys)
    file = run.folder / "model_final.pth"
    exported = classifiers.export(file, tmp_path / "native", format="native")
    _, value = scores_by_the_card(exported.path, monkeypatch)
    assert float(value) == pytest.approx(Predictor(file)("photo.jpg")[0].value, abs=1)
    assert float(value) > 3000


def test_what_has_no_native_form(trained, tmp_path):
    export = "export", trained.folder / "model_final.pth", "--format", "native", "--output"
    assert "timm/ or hf/" in refused(*export, tmp_path / "folder")
    assert "is a folder" in refused(*export, tmp_path / "a.onnx")
