import os
import runpy
import shutil
import signal
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and compare results bit for bit
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves

import pytest
from hypothesis import settings

from tests import helpers

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# `nohup` and `&` ignore these, and commands under test would inherit that, but not a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["CLASSIFIERS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """160 training and 40 validation images in 10 classes. Not to be changed."""
    root = tmp_path_factory.mktemp("data") / "digits"
    runpy.run_path(str(helpers.ROOT / "tools/make_digits.py"))["write_digits"](root, 200)
    return root


@pytest.fixture
def own_digits(digits, tmp_path):
    return Path(shutil.copytree(digits, tmp_path / "own"))


@pytest.fixture
def run(digits, tmp_path):
    """A training run on the digits, not yet started."""
    runs = helpers.Runs(digits, tmp_path)
    yield runs.new("run")
    runs.close()


@pytest.fixture(scope="session")
def trained(digits, tmp_path_factory):
    """A finished run of a network that has a name. Not to be changed."""
    run = helpers.Runs(digits, tmp_path_factory.mktemp("trained")).new("run", config="demo")
    return run.train(
        "train.epochs=8", "model.model.options.width=8", "dataloader.train.batch_size=16"
    )


@pytest.fixture(scope="session")
def onnx_file(trained, tmp_path_factory):
    """The export of `trained`."""
    file = tmp_path_factory.mktemp("onnx") / "model.onnx"
    helpers.succeeds("export", trained.folder / "model_final.pth", "--output", file)
    return file


@pytest.fixture(scope="session")
def real_data():
    if "CLASSIFIERS_TEST_DATA" not in os.environ:
        pytest.skip("CLASSIFIERS_TEST_DATA is not set")
    return Path(os.environ["CLASSIFIERS_TEST_DATA"]).resolve()
