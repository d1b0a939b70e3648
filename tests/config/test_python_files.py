"""A user's config may import the modules beside it, and its errors name the file and the line."""

import builtins
import pickle
import subprocess
import sys

import pytest

import classifiers
from classifiers.config import load_config, python_files
from classifiers.utils.errors import UserError
from tests.helpers import refused, succeeds

PARTS = """from torch import nn

class Net(nn.Sequential):
    width = {width}

    def __init__(self, num_classes):
        super().__init__(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, num_classes))
"""
CONFIG = """from detectron2.config import LazyCall as L
from classifiers import get_config
from parts import Net

_demo = get_config("demo")
model, dataloader, train = _demo.model, _demo.dataloader, _demo.train
optimizer, lr_multiplier = _demo.optimizer, _demo.lr_multiplier
model.model = L(Net)(num_classes=None)
dataloader.image_size = 16
train.max_iter = 2
"""


@pytest.fixture(autouse=True)
def _fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(python_files, "_config_folder", python_files._ConfigFolder())
    yield
    sys.modules.pop("parts", None)


def write_project(folder, width=1, config=CONFIG):
    folder.mkdir(exist_ok=True)
    (folder / "parts.py").write_text(PARTS.format(width=width))
    (folder / "mine.py").write_text(config)
    return folder / "mine.py"


def test_train_resume_and_predict(run, digits, tmp_path):
    run.config = write_project(tmp_path / "project")
    run.train()
    assert "at iteration 2" in run.train("--resume", "train.max_iter=3").output
    image, weights = next(digits.glob("train/*/*")), run.folder / "model_final.pth"
    assert image.name in succeeds("predict", weights, image, "--config-file", run.config)


@pytest.mark.slow
def test_several_processes(run, tmp_path):
    run.config = write_project(tmp_path / "project")
    run.spawn("--num-gpus", "2", "dataloader.train.num_workers=1")
    assert run.checkpoint()["iteration"] == 1


def test_a_spawned_worker_can_import_the_module(tmp_path):
    config = write_project(tmp_path, config="from parts import f\nmodel = dataloader = {'a': f}")
    (tmp_path / "parts.py").write_text("def f(): return 7")
    function = python_files.load_python_config(config).model.a
    # This is what `multiprocessing` gives a spawned worker: `sys.path`, and then a pickle.
    code = f"import sys, pickle; sys.path = {sys.path}; print(pickle.load(sys.stdin.buffer)())"
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(function))
    assert output.strip() == b"7"


def test_each_config_gets_its_own_module(tmp_path):
    for name, width in [("a", 1), ("b", 2), ("b", 33), ("a", 1)]:
        cfg = load_config(write_project(tmp_path / name, width))
        assert cfg.model.model._target_.width == width


def test_modules_imported_earlier_are_kept(tmp_path):
    config = write_project(tmp_path / "project")
    sys.path.append(str(config.parent))
    module = __import__("parts")
    sys.path.pop()
    load_config(config)
    (other := tmp_path / "other.py").write_text("x = {}")
    python_files.load_python_config(other)
    assert sys.modules["parts"] is module


def test_fit_notices_an_edited_module(digits, tmp_path):
    config, output = write_project(tmp_path / "project"), tmp_path / "out"
    first = classifiers.fit(digits, config, output)
    assert classifiers.fit(digits, config, output).metrics == first.metrics
    write_project(tmp_path / "project", width=22)
    with pytest.raises(UserError, match="already holds a run"):
        classifiers.fit(digits, config, output)


def test_two_modules_of_one_name_are_refused(tmp_path):
    sys.path.insert(0, str(write_project(tmp_path / "other").parent))
    with pytest.raises(UserError, match=r"could be .*project/parts.py or .*other/parts.py"):
        load_config(write_project(tmp_path / "project"))


def test_a_saved_config_says_how_to_find_its_module(tmp_path):
    (tmp_path / "config.yaml").write_text("dataloader: {}\nmodel: {_target_: parts.Net}")
    output = refused("train", "--config-file", tmp_path / "config.yaml")
    assert "parts.py" in output and "PYTHONPATH" in output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("x = (", "SyntaxError"),
        ("import no_such_module", "No module named"),
        ("model.nothing.lr = 1", "Missing key nothing"),
        ("get_config('nonsense')", "nonsense is neither"),
        ("from .absent import x", "absent.py"),
    ],
)
def test_an_error_names_the_users_line(tmp_path, line, cause):
    config, original_import = write_project(tmp_path, config=CONFIG + line), builtins.__import__
    output = refused("train", "--config-file", config)
    assert f'{config}", line 11' in output and cause in output
    assert output.count('File "') == 1
    assert builtins.__import__ is original_import


def test_an_error_in_the_module_names_both_files(tmp_path):
    config = write_project(tmp_path)
    (tmp_path / "parts.py").write_text("\nundefined_name")
    output = refused("train", "--config-file", config)
    assert 'mine.py", line 3' in output and 'parts.py", line 2' in output
