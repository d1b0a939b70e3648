"""A dataset's keys are said once, and a checkpoint remembers them."""

import shutil

import pytest
from detectron2.config import instantiate

from classifiers.config import load_config
from classifiers.data import ImageDataset
from classifiers.data.datasets import index_cache
from classifiers.engine.setup.resolve import resolve
from tests.helpers import encode, photo, succeeds, write, write_photos
from tests.test_stored_formats import CONFIG

TRAIN, TEST = "dataloader.train.dataset.", "dataloader.test.dataset."
SHORT = "train.max_iter=1"
ANYWAY = "train.score_training_images=true"


def labels_in(dataset):
    return {dataset.path(n): dataset.classes[label] for n, label in enumerate(dataset.labels)}


def scored(run):
    return {row["path"]: row["label"] for row in run.predictions}


@pytest.fixture
def clinic(run, tmp_path):
    """Twelve patients, with a table whose second column is not the label."""
    rows = ["path,label,kind,patient\n"]
    for n in range(48):
        write(tmp_path / f"clinic/images/p{n // 4}_{n}.jpg", encode(photo(24, 24, n)))
        rows.append(f"images/p{n // 4}_{n}.jpg,{'xyz'[n % 3]},{'ab'[n % 2]},p{n // 4}\n")
    run.runs.data = write(tmp_path / "clinic/labels.csv", "".join(rows)).parent
    return run.runs.data


@pytest.mark.parametrize("grouping", ["group_column=patient", r"group_pattern=(p\d+)_"])
def test_validation_and_scoring_follow(run, clinic, tmp_path, monkeypatch, grouping):
    lines = [f"{clinic}/images/p{n}_{4 * n}.jpg,{'b' * (n % 2)}\n" for n in range(12)]
    file = write(tmp_path / "fix.csv", "".join(lines))
    keys = dict([grouping.split("=")], label_column="kind", folds=3, fold=1, corrections=file)
    said = [f"{TRAIN}{key}={value}" for key, value in keys.items()]
    expected = labels_in(ImageDataset(clinic, "val", **keys))
    assert scored(run.train(SHORT, *said)) == expected and run.scores["num_trained_on"] == 0
    assert f"{TRAIN}path_column=path" in run.output

    scans, scan = [], index_cache.scan
    monkeypatch.setattr(index_cache, "scan", lambda *given: scans.append(given) or scan(*given))
    cfg = resolve(load_config(run.config, run.arguments(*said)[2:])).cfg
    assert len(scans) == 1 and labels_in(instantiate(cfg.dataloader.test.dataset)) == expected

    bare = [text.removeprefix(TRAIN) for text in said]
    pack = tmp_path / "pack"
    assert "does not hold folds" in succeeds("pack", clinic, pack, *bare)
    copy = shutil.copytree(clinic, tmp_path / "copy")
    in_copy = {path.replace(str(clinic), str(copy)): label for path, label in expected.items()}
    other = run.sibling("other").train(SHORT, *said, f"{TEST}root={copy}")
    assert scored(other) == in_copy

    file.unlink()
    for root, images in ((clinic, expected), (copy, in_copy), (pack, expected)):
        scans.clear()
        assert scored(run.train("--eval-only", "--resume", f"{TEST}root={root}")) == images
        assert run.scores["num_trained_on"] == 0 and (root == pack or len(scans) == 1)
    run.train("--eval-only", "--resume", f"{TRAIN}fold=0", ANYWAY)
    assert run.scores["num_trained_on"] == run.scores["num_images"]


def test_a_config_of_the_first_release_follows_too(digits, tmp_path):
    test = """  evaluator: {_target_: classifiers.evaluation.ClassificationAcc}
  test:
    _target_: classifiers.build_data_loader
    batch_size: 4
    training: false
    dataset:
      _target_: classifiers.data.ImageDataset
      root: ${...train.dataset.root}
      split: null
      transform: {_target_: classifiers.data.EvalTransform, size: 16}
"""
    file = write(tmp_path / "config.yaml", CONFIG.replace("  train:\n", f"{test}  train:\n", 1))
    found = resolve(load_config(file, [f"{TRAIN}root={digits}", f"{TRAIN}folds=2"]))
    assert found.train.size == found.test.size == 80 and not found.test.trained_on.any()


def test_another_root_takes_the_keys_that_fit_and_its_own_corrections(run, clinic, tmp_path):
    lines = (clinic / "labels.csv").read_text().splitlines(True)
    run.runs.data = write(clinic / "a.csv", "".join(lines[:41]))
    val = write(
        clinic / "b.csv", "".join(s.rpartition(",")[0] + "\n" for s in lines[:1] + lines[41:])
    )
    file = write(tmp_path / "fix.csv", "images/p0_0.jpg,\nimages/p11_47.jpg,a\n")
    said = [
        f"{TRAIN}label_column=kind",
        f"{TRAIN}group_column=patient",
        f"{TRAIN}corrections={file}",
    ]
    run.train(SHORT, *said, f"{TEST}root={val}")
    assert sorted(scored(run).values()) == list("aaaaabbb") and run.scores["num_trained_on"] == 0
    assert run.checkpoint()["dataset"]["size"] == 39

    folders = write_photos(tmp_path / "folders", "ab", 2)
    assert (
        run.train("--eval-only", "--resume", *said, f"{TEST}root={folders}").scores["num_images"]
        == 4
    )
    write(file, "images/nowhere.jpg,\n")
    assert "line 1" in run.refused("--overwrite", *said, f"{TEST}root={val}")


def test_a_namesake_is_not_corrected(run, tmp_path):
    run.runs.data = write_photos(tmp_path / "one", count=8)
    other, file = write_photos(tmp_path / "other", count=2), tmp_path / "fix.csv"
    write(file, f"cat/0.jpg,dog\n{other}/dog/1.jpg,\n")
    run.train(SHORT, f"{TRAIN}corrections={file}", f"{TEST}root={other}", ANYWAY)
    assert sorted(scored(run).values()) == ["cat", "cat", "dog"]


def test_folds_that_have_moved_are_known_for_it(run, own_digits):
    run.runs.data = root = own_digits / "train"
    trained = set(labels_in(ImageDataset(root, "train", folds=2)))
    run.train(SHORT, f"{TRAIN}folds=2")
    for n in range(10):
        write(root / f"{n}/new.jpg", encode(photo(seed=n)))
    run.train("--eval-only", "--resume")
    assert run.scores["num_left_out"] == len(trained) and not trained & set(scored(run))


def test_resuming(run):
    fold = f"{TRAIN}folds=4", f"{TRAIN}fold=2"
    run.train(SHORT, *fold).train("--resume", "train.max_iter=2", *fold)
    longer = "--resume", "train.max_iter=3", f"{TRAIN}folds=4", f"{TRAIN}fold=3"
    assert f"differs in {TRAIN}fold." in run.refused(*longer)
    assert ANYWAY in run.refused(*longer, "train.allow_changed_data=true")
    run.train(*longer, "train.allow_changed_data=true", ANYWAY)
    assert run.scores["num_trained_on"] == run.scores["num_images"] == 40
