"""`doctor`'s checks of a device."""

import time

import pytest

from classifiers.benchmark import loaders, timing
from classifiers.doctor import loading, runs, speed, steps
from classifiers.doctor.context import CheckContext
from tests.helpers import succeeds
from tests.standin import log, streams

pytestmark = pytest.mark.standin


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return CheckContext(tmp_path_factory.mktemp("doctor"))


@pytest.mark.parametrize(
    "check", [steps.step, loading.copies, loading.pixels, runs.evaluation, runs.resume]
)
def test_it_passes(check, context):
    outcome = check(context)
    assert outcome.status == "ok" and "left out" not in outcome.summary, outcome


def test_the_commands_processes_find_the_device():
    assert "1 x standin (a stand-in), trains in bfloat16" in succeeds("doctor", "--only", "devices")


def test_copies_notices_a_stream_that_does_not_wait(context, device, monkeypatch):
    monkeypatch.setattr(streams.Stream, "wait_stream", lambda *_: None)
    outcome = loading.copies(context)
    device.synchronize()
    log.races.clear()
    assert outcome.status == "failed" and outcome.summary.startswith("0 of 16"), outcome


def test_speed_notices_a_slow_loader(context, monkeypatch):
    def trickle(seed):
        while True:
            time.sleep(0.5)
            yield 1

    small = (
        "model.model.name=smallresnet model.model.zero_init_residual=false dataloader.image_size=16"
    )
    monkeypatch.setattr(speed, "_NETWORK", small.split())
    monkeypatch.setattr(speed, "_SECONDS", 0)
    monkeypatch.setattr(loaders, "native", lambda _: timing.Contender(trickle))
    outcome = speed.speed(context)
    assert outcome.status == "warning" and "num_workers=" in outcome.fix, outcome
