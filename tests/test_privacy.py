"""Files that are made to be handed on hold nothing of the machine that made them."""

import getpass
import io
import os
import shutil
import socket
import sys
import zipfile

import pytest
import torch

import classifiers
from classifiers.data import ImageDataset
from classifiers.deploy.export import _onnx, _pt2, quiet
from classifiers.runtime.images import general
from tests.helpers import (
    ROOT,
    Runs,
    encode,
    photo,
    refused,
    succeeds,
    write,
    write_hf_model,
    write_photos,
)

SECRET = b"-----BEGIN PRIVATE KEY----- 0123456789abcdef"
MACHINE = [str(ROOT), sys.prefix, "site-packages", f"/{getpass.getuser()}/", '.py", line']
MACHINE += [socket.gethostname()] if len(socket.gethostname()) > 7 else []


def leaks(data, *more):
    """Which private words are in the bytes, or in the names and members of a zip."""
    parts = [data]
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts += map(archive.read, archive.namelist())
    words = [*MACHINE, *map(str, more)]
    return [word for word in words if any(os.fsencode(word) in part for part in parts)]


def bytes_in(folder):
    return b"".join(file.read_bytes() for file in sorted(folder.iterdir()))


@pytest.mark.parametrize("options", [[], ["--raw"], ["--short-side", 16]])
@pytest.mark.parametrize("named_by", ["link", "row"])
def test_a_pack_holds_only_images(named_by, options, tmp_path):
    root = write_photos(tmp_path / "data")
    starts = [b"", b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"P1 1"]
    outside = [write(tmp_path / f"home/{n}.png", start + SECRET) for n, start in enumerate(starts)]
    outside.append(write(tmp_path / "home/real.png", encode(photo(), "PNG")))
    if named_by == "link":
        for file in outside:
            (root / "cat" / file.name).symlink_to(file)
    else:
        rows = [f"{file},{file.parent.name}" for file in root.glob("*/*")]
        rows += [f"{file},cat" for file in outside]
        root = write(root / "labels.csv", "\n".join(["path,label", *rows]))
    output = succeeds("pack", root, tmp_path / "pack", *options)
    assert output.count("does not hold its content") == len(starts)
    assert not leaks(bytes_in(tmp_path / "pack"), SECRET.decode(), tmp_path.name)
    pack = ImageDataset(tmp_path / "pack", "all")
    stored = {os.path.basename(pack.path(index)): index for index in range(len(pack))}
    assert len(pack) == 13 and pack.read(stored["0.png"]) == b""
    assert pack.open(stored["real.png"]).size == ((21, 16) if 16 in options else (96, 72))


def test_a_pack_keeps_an_image_whose_decoder_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(general, "_formats", lambda: ("JPEG",))
    heic = write(write_photos(tmp_path / "data") / "cat/a.heic", b"\0\0\0\x18ftypheic" + bytes(99))
    succeeds("pack", tmp_path / "data", tmp_path / "pack")
    assert heic.read_bytes() in bytes_in(tmp_path / "pack")


@pytest.mark.parametrize("form", ["absolute", "relative"])
def test_a_pack_has_the_original_paths_only_where_it_was_made(form, tmp_path, monkeypatch):
    images = sorted(write_photos(tmp_path / "private", count=10).glob("*/*"))
    up = "../" * len(tmp_path.parts) if form == "relative" else "/"
    rows = [f"{up}{str(file)[1:]},{file.parent.name}" for file in images]
    table = write(tmp_path / "table/labels.csv", "\n".join(["path,label", *rows]))
    succeeds("pack", table, pack := tmp_path / "pack")
    assert not leaks(bytes_in(pack), tmp_path.name, "private")
    source, here = ImageDataset(table, "val"), ImageDataset(pack, "val")
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "another machine"))
    elsewhere = ImageDataset(pack, "val")
    assert len(source) == len(here) == len(elsewhere) > 0
    for index in range(len(source)):
        assert here.path(index) == source.path(index)
        assert elsewhere.path(index).startswith(f"{pack}/outside/")
        assert elsewhere.read(index) == source.read(index)


@pytest.fixture(scope="module")
def private_run(digits, tmp_path_factory):
    """On an unsplit dataset with corrections, from a Hugging Face network in a folder."""
    home = tmp_path_factory.mktemp("home") / "confidential"
    for file in digits.glob("train/*/*"):
        write(home / "data" / file.parent.name / f"patient_{file.name}", file.read_bytes())
    held_out = ImageDataset(home / "data", "val", holdout=0.3)
    rows = [f"{held_out.path(0)},9", f"{held_out.path(1)},"]
    run = Runs(home / "data", home).new("run", config="demo")
    return run.train(
        f"model.model.name={write_hf_model(home / 'network', 'resnet')}",
        "model.model.options=null",
        "train.max_iter=2",
        "dataloader.train.dataset.holdout=0.3",
        f"dataloader.train.dataset.corrections={write(home / 'fixes.csv', chr(10).join(rows))}",
    )


@pytest.fixture(scope="module")
def calibrated(private_run):
    weights = private_run.folder / "model_final.pth"
    return classifiers.calibrate(weights, private_run.runs.data).path


@pytest.mark.parametrize("name", ["a.onnx", "int8.onnx", "a.pt2", "a.safetensors", "a.pth"])
def test_a_model_file_holds_no_path_or_name(name, private_run, tmp_path):
    weights, data = private_run.folder / "model_final.pth", private_run.runs.data
    private = ["confidential", "patient_", tmp_path.name]
    assert {"confidential", "patient_"} <= set(leaks(weights.read_bytes(), *private))
    file = tmp_path / name
    if name == "a.pth":
        classifiers.calibrate(weights, data, file)
        assert not any(colours for *_, colours in torch.load(file)["dataset"]["samples"])
    else:
        options = {"int8": data, "max_loss": 100} if name == "int8.onnx" else {}
        classifiers.export(weights, file, **options)
    assert not leaks(file.read_bytes(), *private)
    if file.suffix in (".pth", ".safetensors"):
        ours, theirs = (classifiers.Predictor(model)(data / "3") for model in (file, weights))
        assert [row.classes for row in ours] == [row.classes for row in theirs]


@pytest.mark.parametrize("write_file", [_onnx, _pt2])
def test_the_branches_of_a_graph_hold_no_stack_traces(write_file):
    class Branching(torch.nn.Module):
        outputs, ood_features = ("logits",), None

        def forward(self, images):
            values = images.float()
            return torch.cond(values.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (values,))

    with quiet():
        data, run = write_file(Branching().eval(), torch.ones(2, 3), {})
    assert not leaks(data)
    assert torch.allclose(run(torch.ones(4, 3))[0], torch.ones(4, 3).sin())


@pytest.mark.parametrize("copy", ["in place", "moved", "resized"])
def test_a_calibrated_checkpoint_finds_its_hold_out(copy, private_run, calibrated, run, tmp_path):
    root = private_run.runs.data
    if copy == "moved":
        root = shutil.copytree(root, tmp_path / "moved")
    elif copy == "resized":
        succeeds("pack", root, root := tmp_path / "pack", "--short-side", 24)
    run.config, run.runs.data = "demo", root
    run.train("--eval-only", f"train.init_checkpoint={calibrated}")

    def scored(run):
        return [(row["path"].split("/")[-2:], row["label"]) for row in run.predictions]

    assert scored(run) == scored(private_run) and run.scores["num_trained_on"] == 0


def test_a_calibrated_checkpoint_knows_a_part_of_its_training_data(trained, digits, tmp_path):
    result = classifiers.calibrate(trained.folder / "model_final.pth", digits, tmp_path / "a.pth")
    output = refused("calibrate", result.path, digits / "train")
    assert "160 of the 160 images cannot be scored" in output
    output = succeeds("calibrate", result.path, digits / "train", "score_training_images=true")
    assert "Trained on: 160" in output


def test_training_starts_from_a_file_whose_network_was_in_a_folder(private_run, calibrated, run):
    run.config = "finetune"
    run.train(f"train.init_checkpoint={calibrated}", "train.max_iter=1")
    assert run.checkpoint()["network"]["name"] == "hf/local-resnet"
