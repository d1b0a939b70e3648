"""Compares the runtime's results with Predictor's."""

import dataclasses

import pytest


def flat(value, key=""):
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for name, each in items for k, v in flat(each, f"{key}.{name}").items()}
    return {key: value}


def assert_same_results(results, expected, tolerance=1e-4):
    assert [type(r).__name__ for r in results] == [type(r).__name__ for r in expected]
    ours, theirs = (flat(list(map(dataclasses.asdict, each))) for each in (results, expected))
    assert ours == {
        key: pytest.approx(value, abs=tolerance, rel=1e-6) if isinstance(value, float) else value
        for key, value in theirs.items()
    }
