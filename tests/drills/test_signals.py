"""Signals to, and deaths among, real processes."""

import os
import shlex
import signal
import time

import psutil
import pytest

from tests.helpers import ROOT, wait_for

pytestmark = [pytest.mark.drill, pytest.mark.usefixtures("slow_steps")]
ORDINARY = ROOT / "tests/configs/ordinary.py"  # has worker processes


def under_way(run, *arguments):
    process = run.start(*arguments)
    wait_for(lambda: run.metrics)
    return process


def assert_all_gone(process, seconds=3):
    wait_for(lambda: not process.family(), seconds)


@pytest.mark.parametrize(
    "number, target, processes",
    [
        pytest.param(signal.SIGTERM, "launcher", 1, marks=pytest.mark.slow),
        (signal.SIGINT, "group", 1),
        pytest.param(signal.SIGTERM, "group", 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "group", 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGUSR1, "group", 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGUSR1, "launcher", 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "launcher", 2, marks=pytest.mark.slow),
        (signal.SIGTERM, "rank", 3),  # three, where the order of a sum starts to matter
    ],
)
def test_a_signal_saves_and_the_run_continues_exactly(run, number, target, processes):
    run.config, arguments = ORDINARY, ["--num-gpus", processes]
    process = under_way(run, *arguments)
    victim = process.rank(1).pid if target == "rank" else process.pid
    (os.killpg if target == "group" else os.kill)(victim, number)
    result = process.wait(30)
    assert result.code == 128 + number, result.output
    assert result.output.count("To resume") == 1 and "Traceback" not in result.output
    assert f"({number.name})" in result.output
    assert shlex.split(result.output.splitlines()[-1]) == [*process.popen.args, "--resume"]
    assert_all_gone(process)
    assert run.checkpoint((run.folder / "last_checkpoint").read_text())["iteration"] < 29
    run.spawn("--resume", *arguments).assert_equals(run.sibling("whole").spawn(*arguments))


def test_a_signal_to_one_rank_during_evaluation(run, monkeypatch):
    arguments = ["--num-gpus", "2", "dataloader.test.batch_size=1"]
    with monkeypatch.context() as patch:
        patch.setenv("EVALUATION_SECONDS", "1")  # 20 seconds in all
        process = run.start(*arguments)
    wait_for(lambda: "evaluating" in process.output)
    process.rank(1).terminate()
    assert process.wait(8).code == 128 + signal.SIGTERM
    run.spawn("--resume", *arguments).assert_equals(run.sibling("whole").spawn(*arguments))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_signal_during_start_up(run, processes):
    process = run.start("--num-gpus", processes)
    time.sleep(1)
    os.killpg(process.pid, signal.SIGINT)
    result = process.wait(10)
    assert result.code == 130 and "Traceback" not in result.output
    assert_all_gone(process)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_stops_at_once(run, monkeypatch, processes):
    run.config = ORDINARY
    monkeypatch.setenv("HANG_AT", "2")
    process = run.start("--num-gpus", processes)
    wait_for(lambda: process.output.count("hanging") == processes)
    os.killpg(process.pid, signal.SIGINT)
    wait_for(lambda: "Ctrl-C again" in process.output)
    time.sleep(0.5)
    assert process.popen.poll() is None
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(3).code != 0
    assert_all_gone(process)


@pytest.mark.parametrize("processes", [1, 2])
def test_nothing_outlives_a_killed_launcher(run, processes):
    run.config = ORDINARY
    process = under_way(run, "--num-gpus", processes, "train.max_iter=10000")
    assert len(process.family()) > 2
    process.popen.kill()
    assert_all_gone(process)


def test_a_dead_rank_ends_the_job_with_the_cause(run):
    process = under_way(run, "--num-gpus", "2", "train.max_iter=10000")
    process.rank(1).kill()
    result = process.wait(10)
    assert result.code != 0 and "Rank 1 was killed by SIGKILL" in result.output
    assert "Traceback" not in result.output
    assert_all_gone(process)


def test_a_dead_worker_ends_the_job_with_the_cause(run):
    run.config = ORDINARY
    process = under_way(run, "--num-gpus", "2", "train.max_iter=10000")
    min(process.rank(1).children(), key=psutil.Process.create_time).kill()
    result = process.wait(15)
    assert result.code != 0 and "DataLoader worker" in result.output
    assert_all_gone(process)


def test_a_bug_in_one_rank_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setenv("CRASH_AT", "3")
    result = run.start("--num-gpus", "2").wait()
    assert result.code == 1 and result.output.count("Traceback") == 1
    assert "Rank 1 failed" in result.output and "a planted bug" in result.output


def test_two_jobs_cannot_share_a_folder(run):
    first = under_way(run, "train.max_iter=10000")
    for flag in ("--resume", "--overwrite", "--eval-only"):
        assert "Another job is running" in run.refused(flag)
    assert first.popen.poll() is None
