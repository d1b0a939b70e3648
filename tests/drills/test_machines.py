"""Several "machines" on loopback, torchrun, and changing the number of processes."""

import pytest
import torch

from tests.helpers import free_port, wait_for

pytestmark = pytest.mark.drill


def two_machines(run, *arguments):
    """Machine 1 has an output folder of its own, as it would without a shared disk."""
    shared = ["--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{free_port()}", *arguments]
    places = run, run.sibling("machine1")
    return [place.start(*shared, "--machine-rank", rank) for rank, place in enumerate(places)]


def torchrun(*options):
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", *place, *options]


def test_two_machines_stop_together_and_resume(run, slow_steps):
    first, second = two_machines(run)
    wait_for(lambda: run.metrics)
    second.popen.terminate()
    for result in (first.wait(30), second.wait(30)):
        assert result.code == 143 and "--resume" in result.output, result.output
    assert [machine.wait().code for machine in two_machines(run, "--resume")] == [0, 0]
    run.assert_equals(run.sibling("whole").spawn("--num-gpus", "2"))


def test_a_lost_machine_ends_the_other(run, slow_steps):
    first, second = two_machines(run, "train.max_iter=10000")
    wait_for(lambda: run.metrics)
    second.close()
    result = first.wait(15)
    assert result.code == 1 and "lost its connection" in result.output, result.output


@pytest.mark.parametrize(
    "flags",
    [
        [],
        pytest.param(["--overwrite"], marks=pytest.mark.slow),
        pytest.param(["--resume"], marks=pytest.mark.slow),
    ],
)
def test_torchrun_recovers_from_a_lost_rank(run, slow_steps, flags):
    process = run.start(
        *flags, "train.checkpointer.period=4", launcher=torchrun("--max-restarts=1")
    )
    wait_for((run.folder / "model_0000007.pth").exists)
    process.rank(1).kill()
    result = process.wait()
    assert result.code == 0 and "Resuming from" in result.output, result.output
    run.assert_equals(run.sibling("whole").spawn("--num-gpus", "2"))


def test_a_restart_does_not_take_over_another_run(run):
    before = run.train().metrics
    result = run.start("train.max_iter=40", launcher=torchrun("--max-restarts=1")).wait()
    assert result.code != 0 and "already holds a run" in result.output
    assert run.metrics == before


def test_ranks_die_with_torchrun(run, slow_steps):
    process = run.start("train.max_iter=10000", launcher=torchrun())
    wait_for(lambda: run.metrics)
    process.popen.kill()
    wait_for(lambda: not process.family(), 3)


def test_another_number_of_processes_sees_the_same_crops(run, tmp_path, monkeypatch):
    plain = ["model.model.batch_norm=false", "model.model.dropout=0"]

    def record(name):
        (tmp_path / name).mkdir()
        monkeypatch.setenv("RECORD_BATCHES", str(tmp_path / name))

    def seen(name):
        return sorted(
            line for f in (tmp_path / name).iterdir() for line in f.read_text().splitlines()
        )

    record("one")
    whole = run.sibling("whole").train(*plain)
    record("changing")
    monkeypatch.setenv("STOP_AT", "7")
    assert run.start("--num-gpus", "2", *plain).wait().code == 143
    run.spawn("--resume", "--num-gpus", "3", *plain)
    assert seen("changing") == seen("one") and len(seen("one")) == 30 * 12
    torch.testing.assert_close(run.checkpoint()["model"], whole.checkpoint()["model"])
