"""Stopping and resuming within one process. tests/drills does the same to real ones."""

import shutil
import signal

import pytest

from tests.helpers import ROOT, TINY, encode, photo, write

EVERYTHING = [
    *("train.ema.enabled=true", "train.ema.period=2", "train.accumulate=2", "train.patience=9"),
    *("train.clip_grad_norm=1", "model.mixup=0.2", "model.cutmix=1", "model.erasing=0.5"),
    *("model.label_smoothing=0.1", "model.class_weights=balanced", "dataloader.train.repeats=2"),
    *("dataloader.train.balanced=true", "dataloader.train.dataset.transform.augment=rand"),
    *(
        "dataloader.train.dataset.transform.start_size=8",
        "dataloader.train.dataset.transform.shift=1",
    ),
]
FEATURES = {
    "plain": [],
    "everything": EVERYTHING,
    "fp16 with a scaler": ["train.amp.enabled=true", "train.amp.dtype=float16"],
}


def stop(run, *arguments, **orders):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in orders.items():
            patch.setenv(name, str(value))
        result = run.attempt(*arguments)
    assert result.code == 128 + signal.SIGTERM and "--resume" in result.output, result.output
    return run


@pytest.mark.parametrize("feature", [*FEATURES, "ordinary"])
def test_a_resumed_run_is_identical(run, feature):
    arguments = FEATURES.get(feature, [])
    if feature == "ordinary":
        run.config = ROOT / "tests/configs/ordinary.py"
    expected = run.sibling("whole").train(*arguments)
    stop(run, *arguments, STOP_AT=5)
    stop(run, "--resume", *arguments, "dataloader.train.num_workers=0", STOP_IN_EVALUATION=1)
    stop(run, "--resume", *arguments, "dataloader.train.num_workers=1", STOP_AT=26)
    stop(run, "--resume", *arguments, STOP_IN_EVALUATION=1)  # the final one
    run.train("--resume", *arguments).assert_equals(expected)


def test_a_crash_in_evaluation_keeps_the_training(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyError, match="planted"):
        patch.setenv("CRASH_IN_EVALUATION", "1")
        run.attempt()
    assert "at iteration 13" in run.train("--resume").output
    run.assert_equals(run.sibling("whole").train())


def flip_a_bit(data):
    at = data.index(b"PK\x03\x04", len(data) // 2) - 40  # near the end of a record
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-200], flip_a_bit])
def test_resume_falls_back_from_a_damaged_checkpoint(run, damage):
    newest = stop(run, STOP_AT=20).folder / "model_0000020.pth"
    newest.write_bytes(damage(newest.read_bytes()))
    output = run.train("--resume").output
    assert "model_0000020.pth is damaged" in output and "at iteration 13" in output
    run.assert_equals(run.sibling("whole").train())


def test_resume_never_starts_over_when_all_checkpoints_are_damaged(run):
    for file in stop(run, STOP_AT=20).folder.glob("*.pth"):
        file.write_bytes(b"gone")
    assert "Every checkpoint" in run.refused("--resume")


def test_retention_goes_on_after_a_resume(run):
    arguments = ["train.checkpointer.period=3", "train.checkpointer.max_to_keep=2"]
    stop(run, *arguments, STOP_AT=16).train("--resume", *arguments)
    names = sorted(file.stem for file in run.folder.glob("*.pth"))
    assert names == ["model_0000026", "model_0000029", "model_best", "model_final"]
    assert (run.folder / "last_checkpoint").read_text() == "model_final.pth"


def test_the_best_model_is_not_replaced_by_a_worse_one(run):
    best = stop(run, STOP_AT=27).checkpoint("model_best.pth")["iteration"]
    run.train("--resume", "optimizer.lr=1000")
    assert run.scores["accuracy"] < max(line.get("accuracy", 0) for line in run.metrics)
    assert run.checkpoint("model_best.pth")["iteration"] == best


@pytest.mark.parametrize(
    "iteration, words",
    [(12, "not finite (NaN or infinite) after iteration 12"), (4, "nan at iteration 5")],
)
def test_divergence_is_reported_and_never_saved(run, monkeypatch, iteration, words):
    monkeypatch.setenv("NAN_GRADIENT_AT", str(iteration))
    assert words in run.refused(
        "train.checkpointer.period=1" if iteration == 12 else "train.log_period=9"
    )
    for file in run.folder.glob("*.pth"):
        assert all(
            weight.isfinite().all() for weight in run.checkpoint(file.name)["model"].values()
        )


def test_a_folder_with_a_run_needs_a_flag(run):
    notes = write(run.train().folder / "notes.txt", "mine")
    assert "--resume" in run.refused() and "--overwrite" in run.refused()
    assert "would delete" in run.refused(
        "--overwrite", f"train.init_checkpoint={run.folder}/model_best.pth"
    )
    run.train("--overwrite", "train.max_iter=3")
    assert [line["iteration"] for line in run.metrics] == [2]
    assert sorted(file.stem for file in run.folder.glob("*.pth")) == ["model_best", "model_final"]
    assert notes.read_text() == "mine"


def test_resume_starts_a_run_that_has_not_begun(run):
    run.train("--resume").assert_equals(run.sibling("whole").train())


def test_resuming_a_finished_run_changes_nothing(run):
    files = [file for file in run.train().folder.iterdir() if file.name != "log.txt"]
    before = [file.read_bytes() for file in files]
    assert "already finished" in run.train("--resume").output
    assert [file.read_bytes() for file in files] == before


def test_a_finished_run_can_be_extended_but_not_cut(run):
    run.train()
    assert "more than the 20" in run.refused("--resume", "train.max_iter=20")
    stop(run, "--resume", "train.max_iter=40", STOP_AT=33)
    assert not (run.folder / "model_final.pth").exists()
    assert run.train("--resume", "train.max_iter=40").checkpoint()["iteration"] == 39
    iterations = [line["iteration"] for line in run.metrics]
    assert iterations == sorted(set(iterations))


def test_a_changed_setting_is_shown_and_applied(run):
    stop(run, "lr_multiplier=null", STOP_AT=9)
    run.train("--resume", "lr_multiplier=null", "optimizer.lr=0.001", "optimizer.momentum=0.5")
    assert "optimizer.lr: 0.05 -> 0.001" in run.output
    assert {line["lr"] for line in run.metrics if line["iteration"] > 9} == {0.001}
    assert run.checkpoint()["trainer"]["optimizer"]["param_groups"][0]["momentum"] == 0.5
    assert "lr: 0.001" in (run.folder / "config.yaml").read_text()


@pytest.mark.parametrize(
    "override, message",
    [
        ("train.seed=5", "train.seed: 0 -> 5"),
        ("dataloader.train.total_batch_size=6", "total batch of 12"),
        ("model.model.batch_norm=false", "do not fit"),
        ("optimizer.params.weight_decay_norm=0", "parameter groups"),
        ("train.init_checkpoint=other.pth", "train.init_checkpoint"),
    ],
)
def test_a_change_that_cannot_apply_is_refused(run, override, message):
    before = (stop(run, STOP_AT=9).folder / "config.yaml").read_text()
    assert message in run.refused("--resume", override)
    assert (run.folder / "config.yaml").read_text() == before


@pytest.mark.parametrize("change", ["added", "relabelled", "replaced"])
def test_a_changed_dataset_is_noticed(run, own_digits, change):
    run.runs.data = own_digits
    stop(run, STOP_AT=9)
    file = own_digits / "train/0/0000.jpg"
    if change == "relabelled":
        file.rename(own_digits / "train/1/0000.jpg")
    else:
        write(file if change == "replaced" else file.with_name("new.jpg"), encode(photo()))
    assert "dataset has changed" in run.refused("--resume")
    assert "dataset has changed" in run.train("--resume", "train.allow_changed_data=true").output


def test_a_moved_dataset_and_folder_resume_exactly(run, own_digits):
    expected, moved = run.sibling("whole").train(), run.sibling("moved")
    shutil.move(stop(run, STOP_AT=9).folder, moved.folder)
    run.runs.data = own_digits
    moved.train("--resume").assert_equals(expected)


def test_batch_norm_with_no_statistics_learns_throughout(run):
    expected = run.sibling("thawed").train()
    stop(run, "model.freeze_batch_norm=true", STOP_AT=5)
    run.train("--resume", "model.freeze_batch_norm=true").assert_equals(expected)


def test_a_changed_validation_set_restarts_the_best_score(run, own_digits):
    run.runs.data = own_digits
    stop(run, STOP_AT=27)
    (own_digits / "val/0/0049.jpg").unlink()
    assert "validation dataset has changed" in run.train("--resume").output
    assert run.checkpoint("model_best.pth")["iteration"] == 29


def test_an_optimizer_with_a_vague_signature_resumes_exactly(run, tmp_path):
    text = TINY.read_text() + "import torch\nclass Own(torch.optim.SGD):\n"
    text += "    def __init__(self, params, **more): super().__init__(params, **more)\n"
    run.config = write(tmp_path / "own.py", text + "optimizer._target_ = Own\n")
    stop(run, STOP_AT=15).train("--resume").assert_equals(run.sibling("whole").train())


def test_a_wrong_best_metric_costs_no_training(run):
    assert "val_loss" in run.refused("train.best_metric=f1")
    assert "at iteration 13" in run.train("--resume", "train.best_metric=val_loss").output
    run.config = "demo"  # whose evaluator is known, so that it shows before anything is replaced
    assert "balanced_accuracy" in run.refused("--overwrite", "train.best_metric=ema_accuracy")
    assert run.checkpoint()["iteration"] == 29
