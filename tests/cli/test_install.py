"""Installs the package as users would, and uses it outside the checkout."""

import functools
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, read_rows, write
from tests.marks import slow_except

pytestmark = pytest.mark.install
OWN_CONFIG = """
from classifiers import get_config

recipe = get_config("demo")
model, dataloader, train = recipe.model, recipe.dataloader, recipe.train
optimizer, lr_multiplier = recipe.optimizer, recipe.lr_multiplier
train.max_iter = 5
train.output_dir = "mine"
"""


def call_in(folder, *arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=folder,
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(source):
    """Copies the files that are not ignored into a new repository."""
    for name in call_in(ROOT, "git", "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        call_in(source, "git", *step)
    return source


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_runtime_in_an_environment_without_pytorch(way, onnx_file, trained, tmp_path):
    call = functools.partial(call_in, tmp_path)
    source, python = copy_checkout(tmp_path / "source"), tmp_path / "venv/bin/python"
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    package = f"classifiers-runtime[serve] @ git+file://{source}#subdirectory=runtime"
    if way == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", source / "runtime")
        (package,) = tmp_path.glob("*-py3-none-any.whl")
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)
    shutil.rmtree(source)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/classifiers_runtime/server/page.html"))
    script = "import sys, classifiers_runtime as r; print(*(p.prediction for p in r.Model(sys.argv[1])(sys.argv[2:])))"
    output = call(python, "-c", script, onnx_file, *(row["path"] for row in trained.predictions))
    assert output.split() == [row["prediction"] for row in trained.predictions]
    assert "--max-queue" in call(python.with_name("classifiers-serve"), "--help")


@pytest.mark.parametrize(
    "way",
    slow_except(["wheel", "git", "git without a compiler"], "wheel", "git without a compiler"),
)
def test_install(way, digits, tmp_path):
    call = functools.partial(call_in, tmp_path, **({"CC": "false"} if "compiler" in way else {}))
    source, python = copy_checkout(tmp_path / "source"), tmp_path / "venv/bin/python"
    call(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", "venv")
    package = f"git+file://{source}"
    if way == "wheel":
        call(python, "-m", "pip", "wheel", "--no-deps", source)
        (package,) = tmp_path.glob("*.whl")
    call(python, "-m", "pip", "install", "--ignore-installed", "--no-deps", package)
    shutil.rmtree(source)

    probe = (
        "from classifiers.data.images import render; print(render.__file__, bool(render.kernel))"
    )
    place, has_kernel = call(python, "-c", probe).split()
    assert place.startswith(str(tmp_path / "venv")) and has_kernel == str("compiler" not in way)
    classifiers, data = python.with_name("classifiers"), f"dataloader.train.dataset.root={digits}"
    call(classifiers, "train", "--config-file", write(tmp_path / "own.py", OWN_CONFIG), data)
    call(classifiers, "predict", "mine/model_final.pth", digits / "val", "--output", "own.csv")
    ours, expected = (read_rows(tmp_path / name) for name in ("own.csv", "mine/predictions.csv"))
    assert [row["prediction"] for row in ours] == [row["prediction"] for row in expected]
    if way == "wheel":
        call(
            classifiers,
            "train",
            "--config-file",
            "demo",
            "--num-gpus",
            2,
            "train.device=cpu",
            data,
            "train.max_iter=2",
        )
        call(classifiers, "check", digits)
        assert "images" in call(classifiers, "compare", "mine", "output/demo")
