"""What needs no client. tests/services/test_trackers.py has the real ones."""

import sys

import pytest
from detectron2.config import LazyCall as L

from classifiers.config import differences, dump_config, load_config
from classifiers.credentials import hide_credentials
from classifiers.engine.trackers import MLflow


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://ada:s3cret@host:5000/x", "https://host:5000/x"),
        ("https://ada:s3 cret@host", "https://host"),
        ("https://s3cret@host", "https://host"),
        ("postgresql://ada:s3/c@r#et@host/db", "postgresql://host/db"),
        ("mysql://host/db?user=ada&password=s3cret&a=1", "mysql://host/db?user=ada&password=&a=1"),
        (
            "mssql:///?odbc_connect=UID%3Da%3BPWD%3Ds3cret",
            "mssql:///?odbc_connect=UID%3Da%3BPWD%3D",
        ),
        ("sqlite:///runs/mlflow.db", "sqlite:///runs/mlflow.db"),
    ],
)
def test_credentials_are_hidden(uri, shown):
    assert hide_credentials(f"to {uri} failed") == f"to {shown} failed"


def test_a_quoted_part_of_a_password_is_hidden():
    text = hide_credentials("Port could not be cast: 's3'", ["http://ada:s3/cret@host"])
    assert text == "Port could not be cast: '***'"


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_uri_within_an_override_stays_whole(quote):
    uri, target = "http://ada:s3cret@host:5000", "classifiers.engine.trackers.MLflow"
    cfg = load_config("demo", [f"train.trackers=[{{_target_:{target},uri:{quote}{uri}{quote}}}]"])
    assert cfg.train.trackers[0].uri == uri


def test_trackers_are_no_change_to_a_config():
    def dump(*trackers, **more):
        return dump_config(load_config("demo", {"train.trackers": list(trackers)} | more))

    lazy = dump("wandb", L(MLflow)(uri="https://ada:s3cret@host"))
    assert "uri: https://host" in lazy and "s3cret" not in lazy
    assert not differences(dump(), lazy) and not differences(lazy, dump("mlflow"))
    assert list(differences(lazy, dump(**{"train.seed": 12345}))) == ["train.seed"]


def test_mistakes_are_refused_before_training(run, monkeypatch):
    assert "Did you mean wandb?" in run.refused("train.trackers=[WandB]")
    assert "twice" in run.refused("train.trackers=[wandb,wandb]")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for more in ([], ["--eval-only"]):
        assert "pip install '.[mlflow]'" in run.refused("train.trackers=mlflow", *more)
    assert not run.metrics
