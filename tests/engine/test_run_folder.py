"""A run deletes only the files that it wrote and that are unchanged."""

import shutil

import pytest

from classifiers.outputs import RECORD_NAME
from tests.engine.test_resume import stop
from tests.helpers import write

OFTEN = ["train.checkpointer.period=1", "train.checkpointer.max_to_keep=2"]
EDITED = ["config.yaml", "metrics.json", "predictions.csv", "eval.json", "model_best.pth"]


def train(run, iterations, *more):
    return run.train(*OFTEN, f"train.max_iter={iterations}", *more)


def contents(folder):
    return {file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def numbers(run):
    return sorted(int(file.stem[6:]) for file in run.folder.glob("model_0*.pth"))


def test_copies_and_the_final_weights_outlast_rotation(run):
    final = (train(run, 4).folder / "model_final.pth").read_bytes()
    names = ["model_1.pth", "model_0000001.pth", "model_0000005.pth", "model_9999999.pth"]
    copies = [write(run.folder / name, final + b" ") for name in names]
    edited = write(run.folder / "model_0000002.pth", "my notes")
    assert "at iteration 4" in train(run, 9, "--resume").output
    train(run, 13, "--resume")
    assert numbers(run) == [1, 2, 3, 8, 11, 12]
    assert (run.folder / "model_0000003.pth").read_bytes() == final
    copies[2] = next(run.folder.glob("earlier/*/model_0000005.pth"))  # the run needed its name
    assert {file.read_bytes() for file in copies} == {final + b" "}
    assert edited.read_text() == "my notes"


def test_a_copy_is_not_resumed_from(run):
    folder = stop(run, *OFTEN, STOP_AT=5).folder
    for name in ("model_0000005.pth", "model_0000020.pth", "model_final.pth"):
        shutil.copy(folder / "model_0000004.pth", folder / name)
    output = train(run, 7, "--resume").output
    assert f"Resuming from {folder}/model_0000004.pth at iteration 5" in output


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_edits_are_set_aside_and_copies_stay(run, flag):
    folder, edits = train(run, 3).folder, set()
    copy = write(folder / "model_0000000.pth", best := (folder / "model_best.pth").read_bytes())
    for name in EDITED:
        edits.add(write(folder / name, (folder / name).read_bytes() + b"# mine\n").read_bytes())
    train(run, 14, flag)
    assert edits <= contents(folder) and best in contents(folder)
    assert flag == "--overwrite" or copy.read_bytes() == best  # a new run needs that name
    assert run.metrics[-1]["iteration"] == 13


def test_an_untouched_run_is_replaced_whole_even_after_a_move(run):
    moved = run.sibling("moved")
    shutil.copytree(train(run, 3).folder, moved.folder)
    others = write(moved.folder / "events.out.tfevents.1.other", "theirs")
    train(moved, 1, "--overwrite")
    assert numbers(moved) == [0] and not (moved.folder / "earlier").exists()
    assert len(list(moved.folder.glob("events.*"))) == 2 and others.exists()


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_a_run_with_no_record_goes_on_and_loses_nothing(run, flag):
    asked = "dataloader.evaluator.probabilities=true"
    run.config = "demo"
    folder = train(run, 3, asked).folder
    for name in (RECORD_NAME, ".classifiers_job"):
        (folder / name).unlink()
    replaced = ("log.txt", "last_checkpoint")
    before = {file.read_bytes() for file in folder.iterdir() if file.name not in replaced}
    assert "already holds a run" in run.refused()
    assert ("at iteration 3" in train(run, 6, flag, asked).output) == (flag == "--resume")
    assert before <= contents(folder) and run.checkpoint()["iteration"] == 5
    train(run, 1, "--overwrite")
    assert numbers(run) == [0] and len(list(folder.glob("events.*"))) == 1
