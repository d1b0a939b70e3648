import shutil

import pytest
import torch

from tests.helpers import write_photos


@pytest.fixture
def scoring(run, trained):
    """A folder of its own, and the arguments that score the trained weights there."""
    run.config = "demo"
    weights = f"train.init_checkpoint={trained.folder}/model_final.pth"
    return run, ["--eval-only", "model.model.options.width=8", weights]


@pytest.mark.parametrize("processes", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_it_repeats_the_runs_result(scoring, trained, processes):
    run, arguments = scoring
    # With one batch in all, two of the three processes have nothing to score.
    run.spawn("--num-gpus", "3", *arguments) if processes > 1 else run.train(*arguments)
    assert run.predictions == trained.predictions
    for key in ("accuracy", "top5_accuracy", "loss", "num_images"):
        assert run.scores[key] == trained.scores[key]


def test_it_needs_no_training_split_and_takes_the_classes_from_the_checkpoint(
    scoring, trained, own_digits
):
    run, arguments = scoring
    shutil.rmtree(own_digits / "train")
    shutil.rmtree(own_digits / "val/0")
    run.train(
        *arguments,
        "dataloader.train.dataset.root=/nowhere",
        f"dataloader.test.dataset.root={own_digits}",
    )
    expected = [
        (row["label"], row["prediction"]) for row in trained.predictions if row["label"] != "0"
    ]
    assert [(row["label"], row["prediction"]) for row in run.predictions] == expected


def test_with_resume_it_scores_the_latest_and_changes_nothing_of_the_run(run):
    run.train()
    kept = {
        name: (run.folder / name).read_bytes()
        for name in ("config.yaml", "metrics.json", "model_final.pth")
    }
    accuracy = run.scores["accuracy"]
    (run.folder / "eval.json").unlink()
    assert (
        run.train("--eval-only", "--resume", "dataloader.test.batch_size=3").scores["accuracy"]
        == accuracy
    )
    assert kept == {name: (run.folder / name).read_bytes() for name in kept}


def test_it_refuses_random_weights(run):
    assert "no weights to score" in run.refused("--eval-only")
    assert "no checkpoint" in run.refused("--eval-only", "--resume")


def test_it_refuses_partly_loaded_weights(scoring, trained, tmp_path):
    run, arguments = scoring
    assert "do not fit" in run.refused(*arguments, "model.model.options.width=4")
    assert "model.model.name=smallresnet" in run.refused(
        *arguments, "model.model.name=toynet", "model.model.options=null"
    )
    content = trained.checkpoint()
    del content["model"]["model.classifier.bias"]
    torch.save(content, tmp_path / "part.pth")
    assert "missing: model.classifier.bias" in run.refused(
        *arguments, f"train.init_checkpoint={tmp_path}/part.pth"
    )


def test_it_names_an_unknown_class(scoring, tmp_path):
    run, arguments = scoring
    root = write_photos(tmp_path / "other", ["1", "zebra"])
    assert "'zebra'" in run.refused(*arguments, f"dataloader.test.dataset.root={root}")


def test_it_warns_of_other_preprocessing(scoring):
    run, arguments = scoring
    assert (
        "image_size=24 (theirs is 32)" in run.train(*arguments, "dataloader.image_size=24").output
    )
