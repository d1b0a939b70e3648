"""tools/create_env.py, with a conda client that only records what it is asked for."""

import ctypes
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from tests.helpers import ROOT


@pytest.fixture
def create(tmp_path, monkeypatch):
    def run(driver_status, override=None, failure=None):
        driver = mock.Mock(side_effect=OSError if driver_status is None else None)
        driver.return_value.cuInit.return_value = driver_status
        client = mock.Mock(side_effect=failure)
        monkeypatch.setattr(ctypes, "CDLL", driver)
        monkeypatch.setattr(shutil, "which", lambda name: name)
        monkeypatch.setattr(subprocess, "check_call", client)
        monkeypatch.setattr(sys, "argv", ["", str(ROOT / "environment.yml"), str(tmp_path / "env")])
        monkeypatch.setattr(
            "os.environ", {} if override is None else {"CONDA_OVERRIDE_CUDA": override}
        )
        monkeypatch.setattr("os._exit", lambda code: None)
        runpy.run_path(str(ROOT / "tools/create_env.py"), run_name="__main__")
        return [spec for spec in client.call_args.args[0] if spec.startswith("detectron2")]

    return run


@pytest.mark.parametrize(
    "driver_status, override, build",
    [
        (None, None, "cpu"),
        (0, None, "cuda"),
        (100, None, "cpu"),  # a driver without a GPU
        (None, "12.9", "cuda"),
        (0, "", "cpu"),
    ],
)
def test_the_build_follows_the_driver(create, driver_status, override, build):
    assert create(driver_status, override) == [f"detectron2[build={build}*]"]


def test_it_stops_if_there_is_no_cuda_build(create):
    with pytest.raises(SystemExit, match="CONDA_OVERRIDE_CUDA= make setup"):
        create(0, failure=subprocess.CalledProcessError(1, "micromamba"))
