"""No score on images that the model was trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

from classifiers.checkpoint import open_checkpoint
from classifiers.data import ImageDataset, ImageSource, build_data_loader
from classifiers.data.datasets.training_images import History
from classifiers.data.splits import open_validation
from tests.helpers import Runs, encode, photo, refused, succeeds, write, write_photos

TRAIN, TEST = "dataloader.train.dataset.", "dataloader.test.dataset."
SHORT, ANYWAY = "train.max_iter=1", "train.score_training_images=true"
TOTAL = 100


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run on an unsplit root, which is gone from where it was trained."""
    folder = tmp_path_factory.mktemp("first")
    root = write_photos(folder / "then", count=TOTAL // 2, width=32, height=24)
    run = Runs(root, folder).new("run").train(SHORT)
    run.held_out = {Path(row["path"]).read_bytes() for row in run.predictions}
    run.root, run.weights = root.rename(folder / "now"), run.folder / "model_final.pth"
    run.num_trained = TOTAL - len(run.held_out)
    return run


@pytest.fixture
def root(first, run, tmp_path):
    run.runs.data = shutil.copytree(first.root, tmp_path / "copy")
    return run.runs.data


def score(run, weights, root, *more):
    arguments = f"train.init_checkpoint={weights}", f"{TEST}root={root}", *more
    return run.train("--eval-only", "--overwrite", *arguments).scores


def scored_files(run):
    return {Path(row["path"]).read_bytes() for row in run.predictions}


def delete_a_training_image(root, first):
    files = sorted(root.glob("*/*.jpg"))
    next(file for file in files if file.read_bytes() not in first.held_out).unlink()


def rename_all(root):
    for file in list(root.glob("*/*.jpg")):
        file.rename(file.with_name(f"renamed_{file.name}"))


def as_of_release(weights, number, file):
    """The record of release 0.1 or 0.2 has no digests, and that of 0.1 no samples either."""
    content = torch.load(weights) | {"format_version": number, "defaults": number}
    absent = ["digests", "names", *(["samples"] if number == 1 else [])]
    content["dataset"] = {k: v for k, v in content["dataset"].items() if k not in absent}
    torch.save(content, file)
    return file


@pytest.mark.parametrize(
    ("form", "is_renamed"), [("folder", False), ("folder", True), ("zip", True), ("pack", True)]
)
def test_a_changed_root_is_scored_on_its_unseen_images(first, run, root, form, is_renamed):
    delete_a_training_image(root, first)
    if is_renamed:
        rename_all(root)
    if form == "zip":
        root = shutil.make_archive(root, "zip", root)
    elif form == "pack":
        succeeds("pack", root, root := run.runs.folder / "pack")
    scores = score(run, first.weights, root)
    assert (scores["num_images"], scores["num_trained_on"]) == (len(first.held_out), 0)
    assert scores["loss"] == pytest.approx(first.scores["loss"], rel=1e-4)
    if is_renamed:
        assert scores["num_left_out"] == first.num_trained - 1 and "Left out:" in run.output


@pytest.mark.parametrize("size", [(32, 24), (64, 48)])
def test_resized_and_re_encoded_copies_are_known(first, run, root, size):
    delete_a_training_image(root, first)
    for file in root.glob("*/*.jpg"):
        Image.open(file).resize(size).save(file, quality=95)
    scores = score(run, first.weights, root, f"{TEST}split=all")
    assert scores["num_images"] == len(first.held_out)


def test_other_images_with_the_same_names_are_all_scored(first, run, root):
    for number, file in enumerate(root.glob("*/*.jpg")):
        file.write_bytes(encode(photo(32, 24, seed=1000 + number)))
    scores = score(run, first.weights, root, f"{TEST}split=all")
    assert (scores["num_images"], scores["num_left_out"]) == (TOTAL, 0)


def test_last_months_folder_after_training_on_a_larger_copy(first, run, root):
    for number in range(20):
        write(root / f"cat/new_{number}.jpg", encode(photo(32, 24, seed=1000 + number)))
    weights = run.train(SHORT).folder / "model_final.pth"
    scores = score(other := run.sibling("scores"), weights, first.root)
    assert scored_files(other) == first.held_out and scores["num_left_out"] == first.num_trained


def test_training_images_are_scored_only_on_request(first, run, root):
    scores = score(run, first.weights, root, f"{TEST}split=train")
    assert scores["num_trained_on"] == scores["num_images"] == first.num_trained
    for file in list(root.glob("*/*.jpg")):
        if file.read_bytes() in first.held_out:
            file.unlink()
    arguments = "--eval-only", "--overwrite", f"train.init_checkpoint={first.weights}"
    assert ANYWAY in run.refused(*arguments, f"{TEST}split=all")
    scores = score(run, first.weights, root, f"{TEST}split=all", ANYWAY)
    assert (scores["num_trained_on"], scores["num_left_out"]) == (first.num_trained, 0)


def test_descendants_and_shared_files_know_the_images_of_their_ancestors(first, run, root):
    run.runs.data = run.runs.folder / "other"
    for number in range(20):
        file = run.runs.data / ("cat", "dog")[number % 2] / f"other_{number}.jpg"
        write(file, encode(photo(32, 24, seed=1000 + number)))
    weights = run.train(SHORT, f"train.init_checkpoint={first.weights}").folder / "model_final.pth"
    rename_all(root)
    config = "--config-file", run.config
    calibrated, exported = (run.runs.folder / name for name in ("a.pth", "a.safetensors"))
    output = succeeds("calibrate", weights, root, "--output", calibrated, *config)
    assert f"Left out:   {first.num_trained} more" in output
    succeeds("export", calibrated, "--output", exported, *config)
    for file in (weights, calibrated, exported):
        score(other := run.sibling("scores"), file, root)
        assert scored_files(other) == first.held_out


def test_cross_validation_leaves_out_what_the_initial_weights_saw(first, run, root):
    start = f"train.init_checkpoint={first.weights}", SHORT
    assert ANYWAY in refused("cross-validate", *run.arguments(*start), "--folds", 5)
    for number in range(40):
        file = root / ("cat", "dog")[number % 2] / f"new_{number}.jpg"
        write(file, encode(photo(32, 24, seed=1000 + number)))
    run = run.sibling("more")
    succeeds("cross-validate", *run.arguments(*start), "--folds", 2)
    results = json.loads((run.folder / "cross_validation.json").read_text())
    assert results["num_left_out"] == first.num_trained
    assert results["pooled"]["num_images"] == 40 + len(first.held_out)


def test_other_images_of_a_patient_that_was_trained_on_are_left_out(first, run, root):
    files = sorted(root.glob("*/*.jpg"), key=lambda file: file.read_bytes() not in first.held_out)
    patients = [*range(len(first.held_out)), *[0] * first.num_trained]
    rows = [f"{file},{file.parent.name},p{n}\n" for file, n in zip(files, patients)]
    table = write(run.runs.folder / "table.csv", "path,label,patient\n" + "".join(rows))
    score(run, first.weights, table, f"{TEST}group_column=patient", f"{TEST}split=all")
    assert scored_files(run) == first.held_out - {files[0].read_bytes()}


def test_a_plain_data_loader_leaves_them_out(first):
    loader = DataLoader(ImageFolder(first.root, PILToTensor()), batch_size=8)
    saved = open_checkpoint(first.weights)
    split = open_validation(loader, None, None, saved.run.dataset, History.of(saved))
    assert split.num_left_out == first.num_trained
    assert sum(len(images) for images, _ in split.loader) == len(first.held_out)


class OwnSource(ImageSource):
    def __init__(self, root):
        self.files, self.classes = sorted(root.glob("*/*.jpg")), ["cat", "dog"]
        self.labels = np.array([self.classes.index(file.parent.name) for file in self.files])

    def read(self, index):
        return self.files[index].read_bytes()

    def path(self, index):
        return str(self.files[index])


def test_a_source_of_ones_own_leaves_them_out(first):
    loader = build_data_loader(OwnSource(first.root), training=False)
    split = open_validation(loader, None, None, open_checkpoint(first.weights).run.dataset)
    paths = [path for batch in split.loader for path in batch.paths]
    assert {Path(path).read_bytes() for path in paths} == first.held_out


def test_weights_without_digests(first, run, root, tmp_path):
    oldest, older = (as_of_release(first.weights, n, tmp_path / f"{n}.pth") for n in (1, 2))
    assert score(run, oldest, root)["num_images"] == len(first.held_out)
    delete_a_training_image(root, first)
    assert score(run, older, root, f"{TEST}split=all")["num_left_out"] == first.num_trained - 1
    assert scored_files(run) == first.held_out
    arguments = "--eval-only", "--overwrite"
    assert ANYWAY in run.refused(*arguments, f"train.init_checkpoint={oldest}")
    rename_all(root)
    assert ANYWAY in run.refused(*arguments, f"train.init_checkpoint={older}")


def test_the_advice_for_int8_on_a_root_without_a_hold_out_can_be_followed(first, run, root):
    from classifiers.deploy.labelled import open_splits
    from classifiers.deploy.restore import restore

    val = run.runs.folder / "val"
    for number in range(20):
        file = val / ("cat", "dog")[number % 2] / f"other_{number}.jpg"
        write(file, encode(photo(32, 24, seed=1000 + number)))
    weights = run.train(SHORT, f"{TEST}root={val}").folder / "model_final.pth"
    command = "export", weights, "--config-file", run.config, "--output", val.parent / "a.onnx"
    message = refused(*command, "--int8", root)
    assert "validated on" in message and "dataloader." not in message
    restored = restore(weights, run.config)
    to_quantise, to_score = open_splits(restored, str(val), {})
    assert len(to_score) == len(ImageDataset(val, "val")) == 20 - len(to_quantise)
    assert len(open_splits(restored, str(root), {"score_training_images": True})[1]) > 0
