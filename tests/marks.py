import pytest


def slow_except(cases, *quick):
    """The cases of a test, of which CI runs the `quick` ones and `make test-slow` the others."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
