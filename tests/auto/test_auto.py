"""`classifiers auto` from start to finish, with tiny networks. No test depends on a speed."""

import dataclasses
import json
import shutil
import signal

import pytest
import torch

import classifiers
from classifiers import Predictor
from classifiers.auto import candidate, planning, ranking, search
from classifiers.auto.pacing import Pacing
from classifiers.checkpoint import open_checkpoint
from tests.auto.conftest import TASK_KEYS, write_patches
from tests.helpers import Process, assert_same, command, read_rows, refused, succeeds, write
from tests.marks import slow_except

pytestmark = pytest.mark.usefixtures("brief")


def arguments(root, folder, networks, *more):
    options = ["--minutes", 30, "--output-dir", folder, "--networks", ",".join(networks)]
    return ["auto", root, *options, "train.device=cpu", "dataloader.image_size=32", *more]


def read(folder, name):
    return json.loads((folder / name).read_text())


def weights(folder):
    return torch.load(folder / "model_final.pth", weights_only=True)["model"]


def rerun(folder):
    again = folder.with_name("again")
    succeeds("train", "--config-file", folder / "config.yaml", f"train.output_dir={again}")
    return again


def test_the_winner_is_an_ordinary_run_that_its_config_repeats(
    digits, networks, tmp_path, monkeypatch
):
    monkeypatch.setattr(Pacing, "_must_skip", lambda self: self.trainer.iter % 5 == 4)
    out, listed = tmp_path / "out", [*networks, "hf/no such/network"]
    output = succeeds(*arguments(digits, out, listed))
    winner, *others, skipped = read(out, "leaderboard.json")
    assert winner["network"] == networks[1] and "Plan:       fine-tune" in output
    assert winner["score"] == read(out, "eval.json")["accuracy"] and winner["num_images"] == 40
    assert [row["scored_on"] for row in others] == ["training"] * 2
    assert skipped["status"] == "skipped" and "Skipped:    hf/no such/network" in output
    assert (out / "log.txt").read_text().count("Evaluation: ") == 1
    assert "<h2>Leaderboard</h2>" in (out / "report.html").read_text()
    assert not list((out / "search").rglob("*.pth"))

    assert "skipped_steps:\n  - 4\n  - 9\n" in (out / "config.yaml").read_text()
    assert_same(weights(rerun(out)), weights(out))
    assert "Nothing to do" in succeeds(*arguments(digits, out, listed))
    assert "other arguments or data" in refused(*arguments(digits, out, networks))
    succeeds("train", "--config-file", out / "config.yaml", "--eval-only", "--resume")
    assert read(out, "eval.json")["accuracy"] == winner["score"]


@pytest.mark.drill
def test_no_choice_depends_on_the_validation_labels(own_digits, networks, tmp_path):
    succeeds(*arguments(own_digits, tmp_path / "first", networks))
    (own_digits / "val/1").rename(own_digits / "val/x")
    (own_digits / "val/2").rename(own_digits / "val/1")
    (own_digits / "val/x").rename(own_digits / "val/2")
    succeeds(*arguments(own_digits, tmp_path / "second", networks))
    assert_same(weights(tmp_path / "first"), weights(tmp_path / "second"))


@pytest.mark.parametrize("task", slow_except(list(TASK_KEYS), "multi_output"))
def test_a_small_dataset_is_cross_validated_and_then_used_whole(
    task, networks, tmp_path, monkeypatch
):
    # Fine-tuning is planned even for good features, so that the folds decide.
    monkeypatch.setattr(planning, "_NEARLY_PERFECT", 2)
    root, out = write_patches(tmp_path / "data", 48), tmp_path / "out"
    output = succeeds(*arguments(root, out, networks[1:], *TASK_KEYS[task]))
    scores, saved = read(out, "eval.json"), open_checkpoint(out / "model_final.pth")
    assert "by cross-validation" in output and "fold 3 of 3" in output
    assert (scores["task"], scores["num_images"], saved.run.dataset.size) == (task, 48, 48)
    assert scores["num_folds"] in (3, 5) and len(read_rows(out / "predictions.csv")) == 48
    assert "-fold cross-validation" in (out / "report.html").read_text()
    skill = {
        "single_label": "accuracy",
        "multi_label": "mean_average_precision",
        "regression": "r2",
    }
    assert scores[skill.get(task, "mean_skill")] > 0.6


def test_cross_validation_of_random_labels_gives_chance(networks, tmp_path):
    images = write_patches(tmp_path / "patches", 60) / "images"
    for number, file in enumerate(sorted(images.iterdir())):
        write(tmp_path / f"data/{'abcd'[number % 4]}/{file.name}", file.read_bytes())
    run = classifiers.auto(
        tmp_path / "data",
        30,
        output_dir=tmp_path / "out",
        networks=networks,
        overrides={"train.device": "cpu"},
    )
    assert run.metrics["accuracy"] < 0.45 and run.leaderboard[0]["scored_on"] == "cross-validation"
    assert run.predictor.predict(file)[0].prediction in "abcd"


@pytest.mark.drill
def test_a_stop_leaves_a_model_and_the_same_call_continues(digits, networks, tmp_path, monkeypatch):
    succeeds(*arguments(digits, tmp_path / "whole", networks))
    out, score = tmp_path / "out", ranking.Ranking._score

    def stop_after_scoring(self, candidate):
        score(self, candidate)
        signal.raise_signal(signal.SIGTERM)

    def stop_in_training(self):
        return self.trainer.iter == 7 and signal.raise_signal(signal.SIGTERM)

    for patch in (
        (ranking.Ranking, "_score", stop_after_scoring),
        (Pacing, "_must_skip", stop_in_training),
    ):
        with monkeypatch.context() as context:
            context.setattr(*patch)
            result = command(*arguments(digits, out, networks))
        assert result.code == 128 + signal.SIGTERM and "best model so far is" in result.output
        assert Predictor(out / "model_final.pth").predict(digits / "val/3")[0].prediction
        assert not (out / "eval.json").exists()
    succeeds(*arguments(digits, out, networks))
    assert "Resuming from" in (out / "log.txt").read_text()
    assert_same(weights(out), weights(tmp_path / "whole"))


def test_a_limit_on_latency_leads_to_distillation(networks, tmp_path, monkeypatch):
    def latency(model, shape):
        return 50.0 if "Dinov2" in type(model.model).__name__ else 2.0

    monkeypatch.setattr(candidate, "latency_ms", latency)
    monkeypatch.setattr(planning, "_BEST_GAIN", 0.01)
    root, pool = write_patches(tmp_path / "data", 60), write_patches(tmp_path / "pool", 100, seed=1)
    shutil.copytree(root / "images", pool / "copies")
    keys = ["label_column=hue", "holdout=0.3", "--unlabelled", pool]
    succeeds(*arguments(root, out := tmp_path / "out", networks, *keys, "--max-ms", 5))
    winner, *others = read(out, "leaderboard.json")
    assert (winner["network"], winner["method"]) == (networks[0], "distilled")
    assert [row["network"] for row in others if row["status"] == "teacher"] == networks[1:]
    assert "100 of 160 images are added" in (out / "log.txt").read_text()
    assert_same(weights(rerun(out)), weights(out))
    message = refused(*arguments(root, tmp_path / "none", networks, *keys, "--max-ms", 1))
    assert "No network takes under 1.0 ms" in message and networks[0] in message


def test_samples_are_used_where_all_images_would_take_too_long(
    digits, networks, tmp_path, monkeypatch
):
    best_plan = planning.best_plan
    monkeypatch.setattr(
        search,
        "best_plan",
        lambda *given: dataclasses.replace(best_plan(*given), images=100, scored=25),
    )
    succeeds(*arguments(digits, out := tmp_path / "out", networks[1:]))
    scores = read(out, "eval.json")
    assert scores["num_images"] == 25 and "a sample of its 40 images" in scores["dataset"]
    assert open_checkpoint(out / "model_final.pth").run.dataset.size == 100
    assert "by 60 unused training images" in (out / "log.txt").read_text()


def test_mistakes_are_refused_and_nothing_is_lost(digits, networks, trained, tmp_path):
    out = tmp_path / "out"
    assert "positive number" in refused("auto", digits, "--minutes", 0)
    assert "train.epochs" in refused(*arguments(digits, out, networks, "train.epochs=3"))
    assert "does not exist" in refused(*arguments(digits, out, networks, "--unlabelled", "nowhere"))
    assert "None of the networks" in refused(*arguments(digits, out, ["timm/no_such_net"]))
    names = "leaderboard.json search/state.json eval.json report.html config.yaml model_final.pth"
    for number, name in enumerate([*names.split(), "log.txt", "metrics.json"]):
        notes = write(tmp_path / f"mine{number}" / name, "my notes")
        assert "did not write it" in refused(
            *arguments(digits, tmp_path / f"mine{number}", networks)
        )
        assert notes.read_text() == "my notes"
    copy = shutil.copytree(trained.folder, tmp_path / "copy")
    assert "already holds a run" in refused(*arguments(digits, copy, networks))


@pytest.mark.drill
def test_two_processes(digits, networks, tmp_path):
    words = arguments(digits, out := tmp_path / "out", networks, "--num-gpus", 2, "--minutes", 0.6)
    process = Process(["-m", "classifiers", *words], tmp_path / "log")
    try:
        assert process.wait().code == 0, process.output
    finally:
        process.close()
    assert read(out, "eval.json")["num_images"] == 40
    assert "2 CPU processes" in (out / "log.txt").read_text()
