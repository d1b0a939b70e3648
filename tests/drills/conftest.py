import pytest


@pytest.fixture
def slow_steps(monkeypatch):
    """Leaves time to interfere with a run."""
    monkeypatch.setenv("STEP_SECONDS", "0.08")
