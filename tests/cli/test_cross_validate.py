"""Every image is scored by a model that never saw it, and folds of two kinds never mix."""

import json
import shutil
import signal
import statistics

import numpy as np
import pytest
from sklearn import metrics
from torch import nn

from classifiers import Predictor
from tests.helpers import (
    ROOT,
    Process,
    command,
    read_rows,
    refused,
    succeeds,
    wait_for,
    write,
    write_photos,
)

DATASET = "dataloader.train.dataset"
QUICK = ["--folds", 2, "train.max_iter=4", "dataloader.train.num_workers=0"]
RESULTS = ("cross_validation.json", "predictions.csv", "suspects.csv")


@pytest.fixture(autouse=True)
def _without_probing_the_machine(monkeypatch):
    monkeypatch.setattr("classifiers.engine.job.collect_env_info", str)


def cross_validate(run, *more, how=succeeds):
    return how("cross-validate", *run.arguments(*QUICK, *more))


def results(run):
    return [(run.folder / name).read_text() for name in RESULTS]


def test_each_image_is_scored_by_the_final_weights_of_its_own_fold(run, own_digits):
    run.config, run.runs.data = "demo", own_digits
    broken, relabelled, dropped = sorted(own_digits.glob("train/3/*"))[:3]
    broken.write_bytes(b"?")
    fixes = write(own_digits.parent / "fixes.csv", f"path,label\n{relabelled},8\n{dropped},\n")
    more = "model.model.options.width=8", "train.eval_period=1", f"{DATASET}.corrections={fixes}"
    cross_validate(run, *more, "train.seed=null", "dataloader.evaluator.probabilities=true")

    rows = {row["path"]: row for row in run.predictions}
    assert set(rows) == set(map(str, set(own_digits.glob("train/*/*")) - {broken, dropped}))
    assert rows[str(relabelled)]["label"] == "8" and len(run.predictions) == 158
    found, shares = json.loads(results(run)[0]), []
    for fold in (run.sibling("run/fold_0"), run.sibling("run/fold_1")):
        assert [file.name for file in fold.folder.glob("*.pth")] == ["model_final.pth"]
        assert fold.checkpoint()["seed"] == found["seed"] and fold.scores["num_trained_on"] == 0
        page = (fold.folder / "report.html").read_text()
        assert "known" not in fold.checkpoint() and "Look here" in page and "Heatmap" not in page
        own = [rows[row["path"]] for row in fold.predictions]
        predicted = Predictor(fold.folder / "model_final.pth")([row["path"] for row in own])
        assert [float(row["confidence"]) for row in own] == pytest.approx(
            [result.probabilities[0] for result in predicted], abs=1e-5
        )
        shares.append(statistics.mean(row["label"] == row["prediction"] for row in own))
    assert found["mean"]["accuracy"] == pytest.approx(statistics.mean(shares))
    assert found["std"]["accuracy"] == pytest.approx(statistics.stdev(shares))
    assert list(found["pooled"]["unreadable"]) == [str(broken)]
    lines = read_rows(run.folder / "probabilities.csv")
    assert [line["path"] for line in lines] == list(rows)
    table = np.array([list(line.values())[1:] for line in lines], float)
    expected = metrics.roc_auc_score(table[:, 0], table[:, 1:], multi_class="ovr")
    assert found["pooled"]["roc_auc"] == pytest.approx(expected, abs=1e-3)

    suspects = read_rows(run.folder / "suspects.csv")
    everything = [*rows, *map(str, own_digits.glob("val/*/*"))]
    assert sorted(row["path"] for row in suspects) == sorted(everything)
    assert {row["trained_on"] for row in suspects} == {"False"}
    wrong = [row for row in suspects if row["label"] != row["prediction"]]
    margins = [float(row["confidence"]) - float(row["label_probability"]) for row in wrong]
    assert wrong == suspects[: len(wrong)]
    assert margins == pytest.approx(sorted(margins, reverse=True), abs=1e-5)


def test_several_labels_groups_and_a_rare_class(run, tmp_path):
    root = write_photos(tmp_path / "data", ["a"], 24, width=20, height=20)
    labels = ["x;rare", *["x", "y", "x;y"] * 8]
    lines = "".join(f"a/{n}.jpg,{labels[n]},{n // 3}\n" for n in range(24))
    run.runs.data = write(root / "labels.csv", f"path,label,patient\n{lines}")
    keys = f"{DATASET}.group_column=patient", f"{DATASET}.label_separator=;"
    assert "All images of rare are in one fold" in cross_validate(run, *keys)
    folds = [read_rows(run.folder / f"fold_{n}/predictions.csv") for n in range(2)]
    one, other = ({int(r["path"].split("/")[-1][:-4]) // 3 for r in rows} for rows in folds)
    assert one.isdisjoint(other) and len(one | other) == 8
    assert sorted(run.predictions, key=str) == sorted(folds[0] + folds[1], key=str)
    each = [run.sibling(f"run/fold_{n}").scores["mean_average_precision"] for n in range(2)]
    assert json.loads(results(run)[0])["mean"]["mean_average_precision"] == sum(each) / 2


def test_it_resumes_as_if_unbroken_and_never_mixes_folds(run, own_digits, monkeypatch):
    run.runs.data = own_digits
    cross_validate(unbroken := run.sibling("unbroken"))
    cross_validate(run, "optimizer.lr=0.5")
    assert "--resume" in cross_validate(run, how=refused)
    assert "optimizer.lr: 0.5" in cross_validate(run, "--resume", how=refused)

    monkeypatch.setenv("STOP_AT", "1")
    stopped = 128 + signal.SIGTERM
    assert cross_validate(run, "--overwrite", how=command).code == stopped  # the old fold_1 stays
    second = cross_validate(run, "--resume", how=command)
    assert second.code == stopped and "saved " + str(run.folder / "fold_1") in second.output
    assert not (run.folder / RESULTS[0]).exists()
    assert "folds: 2 -> 3" in cross_validate(run, "--resume", "--folds", 3, how=refused)
    shutil.move(image := next(own_digits.glob("train/3/*")), away := own_digits.parent / "away")
    assert "on other data" in cross_validate(run, "--resume", how=refused)
    shutil.move(away, image)

    output = cross_validate(run, "--resume")
    assert "fold_0 (1 of 2), which is trained already" in output and "at iteration 2" in output
    assert results(run) == results(unbroken)


def test_data_that_changes_between_folds_ends_it(run, own_digits, monkeypatch):
    run.runs.data = own_digits
    remove = lambda hook: next(own_digits.glob("train/3/*")).unlink()  # noqa: E731
    monkeypatch.setattr("tests.parts.Faults.after_train", remove)
    assert "changed while the folds ran" in cross_validate(run, how=refused)


def test_what_cannot_be_cross_validated(run, trained, own_digits):
    for wrong, cause in [
        (["--folds", 1], "2 or more"),
        (["--folds", 999], "too few"),
        ([f"{DATASET}.split=all"], "Leave out"),
        ([f"dataloader.test.dataset.root={own_digits}"], "leave out"),
        (["--resume", "--overwrite"], "does not go with"),
        ([f"train.output_dir={trained.folder}", "--overwrite"], "holds a run"),
    ]:
        assert cause in cross_validate(run, *wrong, how=refused)


def test_fewshot_passes_each_image_once(run, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    seen, call = [], nn.Conv2d._conv_forward

    def count(layer, images, *rest):
        seen.append(len(images) if images.shape[1] == 3 and not images.is_meta else 0)
        return call(layer, images, *rest)

    monkeypatch.setattr(nn.Conv2d, "_conv_forward", count)
    run.config = "fewshot"
    start = f"train.init_checkpoint={trained.folder}/model_final.pth"
    anyway, stated_crop = "train.score_training_images=true", "dataloader.squash=false"
    output = succeeds("cross-validate", *run.arguments(start, anyway, stated_crop, "--folds", 3))
    assert 200 <= sum(seen) < 200 + 3 * 40  # each fold also probes the network, and takes a step
    assert "Trained on: 160 of the images" in output
    for row in read_rows(run.folder / "suspects.csv"):
        assert row["trained_on"] == str("/train/" in row["path"])


@pytest.mark.drill
def test_two_processes_go_on_after_kill_9(run, tmp_path, monkeypatch):
    more = "--num-gpus", 2, "train.checkpointer.period=1", "train.max_iter=8"
    arguments = [ROOT / "tools/cross_validate.py", *run.arguments(*QUICK, *more), "--resume"]
    monkeypatch.setenv("STEP_SECONDS", "0.1")
    run.runs.processes.append(first := Process(arguments, tmp_path / "first.log"))
    wait_for(lambda: (run.folder / "fold_1/last_checkpoint").exists() or first.popen.poll())
    first.close()
    run.runs.processes.append(second := Process(arguments, tmp_path / "second.log"))
    assert second.wait().code == 0 and "trained already" in second.output, second.output
    folds = [row for n in range(2) for row in run.sibling(f"run/fold_{n}").predictions]
    assert sorted(run.predictions, key=str) == sorted(folds, key=str) and len(folds) == 160
