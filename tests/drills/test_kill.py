"""`kill -9` and full disks."""

import os
import random
import resource
import signal
import subprocess
import time

import pytest

from tests.engine.test_resume import EVERYTHING
from tests.helpers import wait_for

pytestmark = pytest.mark.drill


@pytest.mark.parametrize(
    "processes, kills",
    [
        (2, 4),
        pytest.param(1, 20, marks=pytest.mark.slow),
        pytest.param(2, 20, marks=pytest.mark.slow),
    ],
)
def test_kills_change_nothing(run, processes, kills):
    arguments = [*EVERYTHING, "train.patience=null", "--num-gpus", processes, "train.max_iter=400"]
    arguments += ["train.checkpointer.period=5", "model.model.ballast=500000", "train.log_period=1"]
    rng, inside_a_write = random.Random(processes), 0

    def being_written():
        return set(run.folder.glob(".model_*.partial"))

    for kill in range(kills):
        stale, process = being_written(), run.start("--resume", *arguments)
        if kill % 7 == 6:
            time.sleep(rng.uniform(0, 4))  # somewhere in start-up
        else:
            wait_for(lambda process=process: "  iter " in process.output)
            time.sleep(rng.uniform(0, 0.25))
        if kill % 2:
            wait_for(lambda stale=stale: being_written() - stale)
        assert process.popen.poll() is None, process.output
        (os.kill if kill % 4 == 0 else os.killpg)(process.pid, signal.SIGKILL)
        wait_for(lambda process=process: not process.family(), 5)
        inside_a_write += bool(being_written() - stale)
        assert "damaged" not in process.output

    assert inside_a_write >= kills // 6
    run.spawn("--resume", *arguments).assert_equals(run.sibling("whole").spawn(*arguments))
    assert [line["iteration"] for line in run.metrics] == list(range(400))
    assert not being_written()


def assert_clear_error(result, cause):
    assert result.code == 1 and "Traceback" not in result.output, result.output
    assert "Could not write" in result.output and cause in result.output


def test_a_write_that_fails_leaves_the_run_resumable(run, monkeypatch):
    arguments = ["--resume", "--num-gpus", "2", "model.model.ballast=500000"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "5")
        run.start(*arguments).wait()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert_clear_error(run.start(*arguments, preexec_fn=limit).wait(), "File too large")
    run.spawn(*arguments).assert_equals(run.sibling("whole").spawn(*arguments))


@pytest.mark.parametrize("filled_by", ["checkpoints", "someone else"])
def test_a_full_disk(run, monkeypatch, filled_by):
    run.folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o"]
    if subprocess.run([*mount, "size=9m", "tmpfs", run.folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        arguments = [
            "--resume",
            "train.checkpointer.period=4",
            "train.checkpointer.max_to_keep=null",
        ]
        arguments += [
            "train.log_period=1",
            f"model.model.ballast={500000 * (filled_by == 'checkpoints')}",
        ]
        monkeypatch.setenv("STEP_SECONDS", "0.05")
        process = run.start(*arguments)
        if filled_by == "someone else":
            wait_for((run.folder / "last_checkpoint").exists)
            with pytest.raises(OSError):
                (run.folder / "filler").write_bytes(bytes(10 << 20))
        assert_clear_error(process.wait(60), "No space left")
        subprocess.run([*mount, "remount,size=64m", "tmpfs", run.folder], check=True)
        assert "damaged" not in run.train(*arguments).output
        run.assert_equals(run.sibling("whole").train(*arguments))
    finally:
        run.runs.close()
        subprocess.run(["umount", "--lazy", run.folder], check=True)
