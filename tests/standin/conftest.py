import pytest

from classifiers.device import select_device
from classifiers.engine.trainer import Trainer
from tests.standin import NAME, install, log


@pytest.fixture(autouse=True)
def device():
    """The stand-in. A test fails if it leaves a race in the log."""
    install()
    device = select_device(NAME)
    log.waits.clear()
    yield device
    device.synchronize()
    races = dict(log.races)
    log.races.clear()
    assert races == {}


@pytest.fixture
def steps(monkeypatch):
    """The waits of each training step and its hooks, but for a run's last."""
    waits, before_step = {}, Trainer.before_step

    def note(trainer):
        assert next(trainer.net.parameters()).device.type == NAME
        if trainer.iter > trainer.start_iter:
            waits[trainer.iter - 1] = dict(log.waits)
        log.waits.clear()
        before_step(trainer)

    monkeypatch.setattr(Trainer, "before_step", note)
    return waits
