"""What needs no client. tests/services/test_trackers.py has the real ones."""

import sys

import pytest
from detectron2.config import LazyCall as L
from omegaconf import OmegaConf

from classifiers.config import differences, dump_config, load_config
from classifiers.engine.trackers import MLflow
from classifiers.engine.trackers.outgoing import settings_of, without_images, without_link_paths
from classifiers.utils.credentials import hide_credentials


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


def test_settings_hold_no_secret(monkeypatch):
    monkeypatch.setenv("PRIVATE", "s3cret")
    values = {"variable": "${oc.env:PRIVATE}", "indirect": "${variable}", "size": 3}
    values |= {"urls": ["https://ada:s3cret@host/a", "https://host/b?X-Amz-Signature=s3cret"]}
    values |= {"hook": {"api_key": "s3cret"}, "key_copy": "${hook.api_key}", "copy": "${size}"}
    settings = settings_of(OmegaConf.create(values))
    assert "s3cret" not in str(settings)
    assert (settings["copy"], settings["variable"]) == (3, "${oc.env:PRIVATE}")


def test_the_report_for_a_tracker_has_no_image_and_no_name(trained, digits):
    report = (trained.folder / "report.html").read_text()
    names = [image.name for image in digits.glob("*/*/*")]
    assert "data:image" in report and any(name in report for name in names)
    page = without_images(report)
    assert "data:image" not in page and not any(name in page for name in names)
    assert "Confusion matrix" in page and "Training curves" in page
    assert without_images("<h1>Evaluation report</h1> of an earlier release, with a.png") is None


def test_mistakes_are_refused_before_training(run, monkeypatch):
    assert "Did you mean wandb?" in run.refused("train.trackers=[WandB]")
    assert "twice" in run.refused("train.trackers=[wandb,wandb]")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for more in ([], ["--eval-only"]):
        assert "pip install '.[mlflow]'" in run.refused("train.trackers=mlflow", *more)
    assert not run.metrics


def test_the_path_of_a_link_is_not_sent():
    link = "https://host:8/s/s3cret/a.zip?dl=1"
    settings = settings_of(load_config("demo", {"dataloader.train.dataset.root": link}))
    assert settings["dataloader.test.dataset.root"] == "https://host:8/..."
    assert "s3cret" not in str(settings)
    page = '<p title="{0}">from {0} (a zip)</p>'
    assert without_link_paths(page.format(link)) == page.format("https://host:8/...")
