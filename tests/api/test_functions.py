"""`check`, `export` and `Predictor.embed`."""

import importlib
import json
import logging
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import classifiers
from classifiers import Predictor, UserError
from classifiers.utils.interrupts import sparing_imports
from tests.helpers import succeeds, write, write_photos


def test_check_finds_what_the_command_finds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = write_photos(tmp_path / "photos")
    shutil.copy(root / "cat/0.jpg", root / "dog/copy.jpg")
    write(root / "cat/bad.jpg", "no image")
    found = classifiers.check(root)
    assert found.faults == {"unreadable": 1, "conflicts": 1} and "bad.jpg" in found._repr_html_()
    assert repr(found) in succeeds("check", root, "--json", "output/check_dataset.json")
    written = json.loads((tmp_path / "output/check_dataset.json").read_text())
    assert json.loads(json.dumps(found.findings)) == written
    assert not classifiers.check(root, html="again.html", corrections=found.proposals).faults.get(
        "conflicts"
    )


def test_messages_name_arguments_rather_than_flags(trained, tmp_path):
    mine = write(tmp_path / "mine.pt2", "my notes")
    with pytest.raises(UserError, match="overwrite=True"):
        classifiers.export(trained.folder / "model_final.pth", mine)
    assert mine.read_text() == "my notes"


def test_an_export_gives_the_checkpoints_logits(trained, tmp_path):
    checkpoint = trained.folder / "model_final.pth"
    logging.disable(logging.DEBUG)
    try:
        exported = classifiers.export(checkpoint, tmp_path / "model.pt2")
        assert logging.root.manager.disable == logging.DEBUG
    finally:
        logging.disable(logging.NOTSET)
    images = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    expected = Predictor(checkpoint, device="cpu").model.logits(images)
    torch.testing.assert_close(torch.export.load(exported.path).module()(images), expected)


def test_embed_gives_the_input_of_the_head(trained, digits, tmp_path):
    predictor = Predictor(trained.folder / "model_final.pth", device="cpu", batch_size=3)
    files = sorted((digits / "val").glob("*/*.jpg"))[::-6]
    features = predictor.embed(files)
    assert features.dtype == np.float32 and len(features) == len(files) == 7
    head = [layer for layer in predictor.model.modules() if isinstance(layer, torch.nn.Linear)][-1]
    scores = head(torch.from_numpy(features)).softmax(1).amax(1).tolist()
    assert scores == pytest.approx([p.confidence for p in predictor.predict(files)], abs=1e-5)
    with Image.open(files[4]) as image:
        np.testing.assert_allclose(predictor.embed(image), features[4:5], atol=1e-4)
    with pytest.raises(UserError, match=r"Image 1 .*bad\.jpg"):
        predictor.embed([files[0], write(tmp_path / "bad.jpg", "no image")])


def test_an_interrupt_waits_for_an_import_to_end(tmp_path, monkeypatch):
    write(tmp_path / "heavy.py", "import signal\nsignal.raise_signal(signal.SIGINT)\nwhole = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), sparing_imports():
        importlib.import_module("heavy")
    assert sys.modules.pop("heavy").whole
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
