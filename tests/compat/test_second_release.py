"""What release 0.2 added, and the data that today's code splits differently than it did."""

import shutil

import pytest

from tests.compat import jobs
from tests.compat.releases import OLD_DEFAULTS, OLD_SPLIT
from tests.compat.training import (
    SHORT,
    assert_includes,
    assert_resumes,
    assert_same_scores,
    assert_same_training,
)
from tests.helpers import write, write_hf_model, write_photos

pytestmark = [pytest.mark.compat, pytest.mark.parametrize("release", ["f1a6b38"], indirect=True)]

BY_PATIENT = ["dataloader.train.dataset.group_column=patient_id"]
ONE_FOLD = ["dataloader.train.dataset.folds=3", "dataloader.train.dataset.fold=1"]


def write_table(photos, root, header, cells):
    """Copies the photos, and lists them in a table. `cells(number, name)` ends each row."""
    shutil.copytree(photos, root / "images")
    files = sorted(root.glob("images/*/*.jpg"))
    rows = [f"{f.relative_to(root)},{cells(n, f.parent.name)}" for n, f in enumerate(files)]
    return write(root / "labels.csv", "\n".join([f"path,{header}", *rows]) + "\n")


def with_patients(photos, root):
    return write_table(photos, root, "label,patient_id", lambda n, name: f"{name},p{n // 2}")


def with_several_labels(photos, root):
    return write_table(photos, root, "labels", lambda n, name: name + ";odd" * (n % 2))


def with_identical_files(photos, root):
    shutil.copytree(photos, root)
    for file in list(root.glob("*/[0-4].jpg")):
        shutil.copy(file, file.with_stem(f"copy{file.stem}"))
    return root


def with_copies_of_validation(photos, root):
    shutil.copytree(photos, root / "train")
    shutil.copytree(photos, root / "val", ignore=shutil.ignore_patterns("[2-9].jpg"))
    return root


DATA = {  # how to write it, the user's overrides, and those that restore the release's split
    "patients": (with_patients, [], OLD_SPLIT),
    "identical files": (with_identical_files, [], OLD_SPLIT[:1]),
    "copies of validation": (with_copies_of_validation, [], OLD_SPLIT[:1]),
    "several labels": (with_several_labels, ["dataloader.train.dataset.multi_label=true"], []),
    "groups and folds": (with_patients, [*BY_PATIENT, *ONE_FOLD], []),
}


@pytest.mark.parametrize("write_data, overrides, old_split", DATA.values(), ids=DATA)
def test_a_run_on_such_data(release, today, runs, photos, write_data, overrides, old_split):
    """It resumes unaided. Given the old split, a new run and an evaluation repeat it."""
    runs.data, arguments = write_data(photos, runs.folder / "data"), [*SHORT, *overrides]
    old = assert_resumes(release, today, runs, "demo", arguments, steps=2)
    arguments += [*old_split, *(["train.score_training_images=true"] if old_split else [])]
    assert_same_training(today.train(runs.new("new", "demo"), *arguments), old)
    weights = f"train.init_checkpoint={old.folder / 'model_final.pth'}"
    scored = today.train(runs.new("scored", "demo"), "--eval-only", weights, *arguments)
    assert_includes(scored.predictions, old.predictions, "predictions.csv")


@pytest.mark.parametrize("recipe", ["finetune", "fewshot"])
def test_a_hugging_face_network(release, today, runs, photos, recipe):
    # Today's head differs on purpose unless all classes are equally large, in every fold too.
    runs.data = runs.folder / "balanced"
    for split, count in (("train", 10), ("val", 2)):
        write_photos(runs.data / split, "abcdef", count, width=200, height=120)
    network = f"model.model.name={write_hf_model(runs.folder / 'network')}"
    if recipe == "finetune":
        arguments = [*SHORT, network]
        old = assert_resumes(release, today, runs, recipe, arguments, steps=2)
    else:
        arguments = ["train.seed=3", network]
        old = release.train(runs.new("old", recipe), *arguments)
    new = today.train(runs.new("new", recipe), *OLD_DEFAULTS[release.name, recipe], *arguments)
    assert_same_training(new, old)
    repeated = today.train(runs.new("repeated", old.folder / "config.yaml"))
    assert_same_training(repeated, old)

    job = jobs.predict, old.folder / "model_final.pth", photos
    assert today.call(*job) == pytest.approx(release.call(*job), abs=1e-6)


def test_calibrated_and_safetensors_files(release, today, runs, photos):
    old = release.train(runs.new("old", "demo"), *SHORT, "dataloader.pad=true")
    calibrated, weights = runs.folder / "calibrated.pth", runs.folder / "model.safetensors"
    calibrate = ["calibrate", old.folder / "model_final.pth", photos, "--output"]
    release.succeeds(*calibrate, calibrated)
    release.succeeds("export", calibrated, "--output", weights)
    for file in (calibrated, weights):
        job = jobs.predict, file, photos
        assert today.call(*job) == pytest.approx(release.call(*job), abs=1e-6)
        job = jobs.unknown_images, file, photos
        assert today.call(*job) == release.call(*job)

    arguments = ["--eval-only", f"train.init_checkpoint={calibrated}", *SHORT]
    assert_same_scores(*(v.train(runs.new(v.name, "demo"), *arguments) for v in (today, release)))

    today.succeeds(*calibrate, runs.folder / "new.pth")
    today.succeeds("export", calibrated, "--output", runs.folder / "new.safetensors")
    for name in ("new.pth", "new.safetensors"):
        probabilities = today.call(jobs.predict, runs.folder / name, photos)
        assert probabilities == pytest.approx(release.call(jobs.predict, weights, photos), abs=1e-6)
        with pytest.raises(ValueError, match="from a later release"):
            release.call(jobs.predict, runs.folder / name, photos)


def test_a_stopped_cross_validation_resumes(release, today, runs, photos):
    runs.data = with_patients(photos, runs.folder / "data")
    whole, stopped = runs.new("whole", "demo"), runs.new("stopped", "demo")
    arguments = ["--folds", 2, *SHORT]
    release.succeeds("cross-validate", *whole.arguments(*arguments))
    command = ["cross-validate", *stopped.arguments(*arguments)]
    code, output = release.call(jobs.stopped_command, command, 3, False)
    assert code > 128, output
    today.succeeds("cross-validate", *stopped.arguments("--resume", *arguments))
    for fold in ("fold_0", "fold_1"):
        assert_same_training(runs.new(f"stopped/{fold}"), runs.new(f"whole/{fold}"))
    assert_includes(stopped.predictions, whole.predictions, "predictions.csv")


@pytest.mark.parametrize(
    "write_data, keys",
    [(with_patients, {"group_column": "patient_id"}), (with_several_labels, {"multi_label": True})],
    ids=["groups", "several labels"],
)
def test_a_pack_of_a_table(release, today, photos, tmp_path, write_data, keys):
    overrides = [f"{key}={value}" for key, value in keys.items()]
    release.succeeds("pack", write_data(photos, tmp_path / "data"), tmp_path / "pack", *overrides)
    for split in ("train", "val"):
        job = jobs.read_dataset, tmp_path / "pack", split
        expected = release.call(*job)
        assert expected and today.call(*job) == expected
