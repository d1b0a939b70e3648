"""No command destroys a file of the user's."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from classifiers.cli import COMMANDS, _unwinding_on_signals
from tests.engine.test_resume import stop
from tests.helpers import TINY, Process, command, refused, succeeds, wait_for, write, write_photos
from tests.marks import slow_except

MINE = b"path,label\nthree weeks of work\n"
BENCHMARKS = {"benchmark-loader", "benchmark-train"}
# tests/auto and tests/labelling test the other two.
TESTED_HERE = [name for name in COMMANDS if name not in ("auto", "suggest")]
QUICK = ["--rounds", "1", "--seconds", "0.01"]
SHORT = ["train.max_iter=2", "train.checkpointer.period=1", "train.device=cpu"]


def calls(data, run):
    """Ways to call each command, so that it writes all that it can into `out`."""
    final = run / "model_final.pth"
    recipe = ["--config-file", TINY, f"dataloader.train.dataset.root={data}"]
    training = [*recipe, "train.output_dir=out", *SHORT]
    scoring = [*training, "--config-file", "demo", "--eval-only", f"train.init_checkpoint={final}"]
    predicting = [final, data / "val/0", "--output", "out/a", "--format"]
    return {
        "train": [training, [*training, "--resume"], scoring],
        "cross-validate": [[*training, "--folds", 2, "--resume"]],
        "check": [[data / "val", "--json", "out/a.json"]],
        "preview": [[*recipe, "--count", 2, "--output", "out/a.html"]],
        "predict": [[*predicting, form] for form in ("csv", "json", "table")],
        "calibrate": [[final, data, "--output", "out/a.pth"]],
        "export": [[final, "--output", f"out/a.{form}"] for form in ("onnx", "pt2")],
        "review": [[run, "--count", 2, "--output", "out/a.html"]],
        "compare": [[run, run, "--json", "out/a.json"]],
        "pack": [[data / "val", "out"]],
        "doctor": [["--only", "shared-memory", "--json", "out/a.json"]],
        "benchmark-loader": [["--data", data, "-b", 4, "-j", 0, *QUICK, "--json", "out/a.json"]],
        "benchmark-train": [[*recipe, "dataloader.train.num_workers=0", *QUICK, "--json", "out/a"]],
    }


@pytest.mark.parametrize("name", slow_except(TESTED_HERE, *set(TESTED_HERE) - BENCHMARKS))
def test_a_users_file_at_every_path_that_a_command_writes(
    name, digits, trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for arguments in calls(digits, trained.folder)[name]:
        succeeds(name, *arguments)
        written = [file for file in Path().rglob("*") if file.is_file() and file.name[0] != "."]
        assert written
        if name in ("pack", "export", "calibrate"):  # each may be the only copy
            assert "--overwrite" in refused(name, *arguments)
        elif name != "train" or "--eval-only" in arguments:
            succeeds(name, *arguments)  # as a script would, a second time
        for file in written:
            shutil.rmtree("out")
            write(file, MINE)
            result = command(name, *arguments)
            assert file.read_bytes() == MINE
            if not file.name.startswith("events."):  # whose names are never used twice
                assert result.code == 1 and "out" in result.output.partition("error: ")[2], file
        if "--resume" not in arguments:
            write(written[0], MINE)
            succeeds(name, *arguments, "--overwrite")
        shutil.rmtree("out")


@pytest.fixture
def listed(tmp_path):
    """A table as the root."""
    root = write_photos(tmp_path / "data", ["images"])
    return write(root / "labels.csv", "".join(f"images/{n}.jpg,{'ab'[n % 2]}\n" for n in range(4)))


def test_not_even_overwrite_replaces_an_input(trained, listed, tmp_path):
    checkpoint = Path(shutil.copy(trained.folder / "model_final.pth", tmp_path))
    image, link = listed.parent / "images/0.jpg", tmp_path / "link.onnx"
    link.symlink_to(checkpoint)
    for file, arguments in [
        (checkpoint, ["predict", checkpoint, image, "--format", "csv", "--output", checkpoint]),
        (image, ["predict", checkpoint, listed.parent, "--format", "csv", "--output", image]),
        (checkpoint, ["export", checkpoint, "--output", link]),
        (image, ["check", listed, "--html", image]),
        (listed, ["check", listed, "--html", listed]),
        (image, ["benchmark-loader", "--data", listed, "--json", image]),
        (image, ["pack", listed, image.parent]),
        (
            scores := trained.folder / "eval.json",
            ["compare", *[trained.folder] * 2, "--json", scores],
        ),
    ]:
        before = file.read_bytes()
        assert "Choose another place" in refused(*arguments, "--overwrite")
        assert file.read_bytes() == before
    succeeds("check", listed, "--json", listed.parent / "check.json")


def test_one_commands_file_is_not_anothers_to_replace(trained, digits, tmp_path):
    run = shutil.copytree(trained.folder, tmp_path / "run")
    assert "report.html" in refused("check", digits, "--json", run / "report.json")
    assert "model_best.pth" in refused("check", digits, "--json", run / "model_best.pth")
    final, scored = run / "model_final.pth", run / "predictions.csv"
    assert "--overwrite" in refused("predict", final, digits / "val/0", "--output", scored)


def test_a_corrected_result_or_heatmap_is_not_replaced(trained, digits, tmp_path):
    image, table = next(digits.glob("val/0/*")), tmp_path / "a.csv"
    arguments = ["predict", trained.folder / "model_final.pth", image, "--output", table]
    arguments += ["--config-file", trained.config, "--explain", tmp_path / "maps"]
    succeeds(*arguments)
    succeeds(*arguments)
    for file in (table, *tmp_path.glob("maps/*.jpg")):
        write(file, edited := file.read_bytes() + b"b.jpg,7,1.0\r\n")
        assert f"{file} has been changed" in refused(*arguments) and file.read_bytes() == edited
        succeeds(*arguments, "--overwrite")
    assert file != table


def test_only_the_runs_own_config_may_be_run_and_replaced(run):
    text = (run.train(*SHORT).folder / "config.yaml").read_text()
    other = run.sibling("other")
    other.config = write(other.folder / "config.yaml", text + "# my notes\n")
    assert "an input" in other.refused("--overwrite")
    assert other.config.read_text().endswith("# my notes\n")
    run.config = run.folder / "config.yaml"
    assert "max_iter: 3" in (run.train("--resume", "train.max_iter=3").config).read_text()


def test_anothers_metrics_are_not_a_run_to_resume(run):
    write(run.folder / "metrics.json", '{"iteration": 19, "lr": 0.1, "total_loss": 2.5}\n')
    assert "--resume" not in run.refused() and "metrics.json" in run.refused("--resume")


@pytest.mark.parametrize("fault", ["a batch of one", "unreadable files"])
def test_the_old_run_stays_until_the_new_one_has_taken_a_step(run, own_digits, fault):
    files = [file for file in run.train(*SHORT).folder.iterdir() if file.name != "log.txt"]
    before = {file: file.read_bytes() for file in files}
    if fault == "a batch of one":
        run.refused("--overwrite", "dataloader.train.total_batch_size=1", "dataloader.image_size=3")
    else:
        for file in own_digits.glob("train/*/*"):
            file.write_bytes(b"?")
        run.refused("--overwrite", f"dataloader.train.dataset.root={own_digits}")
    assert {file: file.read_bytes() for file in files} == before


def test_another_best_metric_costs_no_model(run):
    best = stop(run, STOP_AT=27).checkpoint("model_best.pth")["iteration"]
    kept = run.sibling("kept")
    shutil.copytree(run.folder, kept.folder)
    kept.train("--resume", "train.best_metric=val_loss", "optimizer.lr=30")
    assert kept.checkpoint("model_best.pth")["iteration"] == best

    run.train("--resume", "train.best_metric=val_loss")
    assert run.checkpoint("model_best.pth")["iteration"] == 29 != best
    assert run.checkpoint("earlier/1/model_best.pth")["iteration"] == best
    assert f"model_best.pth in {run.folder}/earlier/1" in run.output


def test_scoring_sets_earlier_results_aside(run):
    names = ["eval.json", "predictions.csv", "suspects.csv", "report.html"]
    before = [(run.train(*SHORT, "--resume").folder / name).read_bytes() for name in names]
    run.train("--eval-only", "--resume", "dataloader.test.dataset.split=train")
    assert run.scores["num_images"] == 160 and f"in {run.folder}/earlier/1" in run.output
    assert [(run.folder / "earlier/1" / name).read_bytes() for name in names] == before
    run.train("--resume", "train.max_iter=3")
    assert b'"num_images": 160' in (run.folder / "earlier/2/eval.json").read_bytes()


def test_a_pack_is_replaced_only_by_a_whole_one(digits, tmp_path):
    succeeds("pack", digits, pack := tmp_path / "pack")
    assert "Choose another place" in refused("pack", pack, pack, "--overwrite")
    succeeds("pack", digits / "val", pack, "--overwrite")
    assert sorted(os.listdir(pack)) == ["all-000000.tar", "classifiers.index"]


def test_a_copy_of_a_shard_outlasts_its_pack(digits, tmp_path):
    succeeds("pack", digits, pack := tmp_path / "pack")
    shutil.copy(pack / "val-000000.tar", pack / "val-000001.tar")
    succeeds("pack", digits / "val", pack, "--overwrite")
    assert sorted(os.listdir(pack)) == ["all-000000.tar", "classifiers.index", "val-000001.tar"]


def test_packing_beside_anothers_shards_keeps_them(listed, tmp_path):
    theirs = write(tmp_path / "out/train-000007.tar", MINE)
    succeeds("pack", listed, theirs.parent, "--overwrite")
    assert theirs.read_bytes() == MINE
    assert "4 images" in succeeds("check", theirs.parent, "--json", tmp_path / "a.json")


def test_odd_names_for_an_output(listed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "of its own" in refused("check", listed, "--json", "a", "--html", tmp_path / "a")
    assert "$HOME" in refused("check", listed, "--json=~/a.json")
    assert not Path("~").exists()
    Path("loop").symlink_to("loop")
    assert "Could not write" in refused("pack", listed, "loop")
    succeeds("check", listed, "--html", "loop")


def test_links_and_pipes_are_written_through(run, digits, tmp_path):
    run.folder.mkdir()
    (run.folder / "model_final.pth").symlink_to(final := tmp_path / "elsewhere/final.pth")
    run.config = "demo"
    run.train(*SHORT)
    assert torch.load(final)["iteration"] == 1 and (run.folder / "model_final.pth").is_symlink()

    os.mkfifo(pipe := tmp_path / "pipe.csv")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    succeeds("predict", final, digits / "val/0", "--output", pipe)
    assert os.read(reader, 1 << 16).startswith(b"path,prediction") and pipe.is_fifo()
    os.close(reader)


@pytest.mark.drill
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_no_partial_file(trained, digits, tmp_path, number):
    (out := tmp_path / "out").mkdir()
    arguments = ["-m", "classifiers", "predict", trained.folder / "model_final.pth", "-b", 1]
    process = Process([*arguments, *[digits] * 50, "--output", out / "a.csv"], tmp_path / "log")
    try:
        wait_for(lambda: list(out.glob(".*.partial")))
        process.popen.send_signal(number)
        assert process.wait(20).code == 128 + number
    finally:
        process.close()
    assert not list(out.iterdir())


def test_a_signal_during_a_finaliser_is_not_lost():
    class Signalling:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"), _unwinding_on_signals():
        Signalling()
        wait_for(lambda: False, 10)


@pytest.mark.parametrize("name", ["all-000000.tar", "classifiers.index"])
@pytest.mark.parametrize("is_in_pack", [False, True])
def test_a_file_whose_name_a_pack_takes_is_set_aside(name, is_in_pack, listed, tmp_path):
    theirs, content = tmp_path / "out" / name, MINE
    if is_in_pack:  # of the size that the index records
        succeeds("pack", listed, theirs.parent)
        content = MINE.ljust(theirs.stat().st_size)
    write(theirs, content)
    assert "Set aside" in succeeds("pack", listed, theirs.parent, "--overwrite")
    assert (tmp_path / "out/earlier/1" / name).read_bytes() == content
    assert "Set aside" not in succeeds("pack", listed, theirs.parent, "--overwrite")
