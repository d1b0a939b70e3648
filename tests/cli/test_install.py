"""Installs the package as users would, and uses it outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, read_rows, write

pytestmark = pytest.mark.install
OWN_CONFIG = """
from classifiers import get_config

recipe = get_config("demo")
model, dataloader, train = recipe.model, recipe.dataloader, recipe.train
optimizer, lr_multiplier = recipe.optimizer, recipe.lr_multiplier
train.max_iter = 5
train.output_dir = "mine"
"""


@pytest.mark.parametrize("way", ["wheel", "git", "git without a compiler"])
def test_install(way, digits, tmp_path):
    def call(*arguments, cwd=tmp_path):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        environment |= {"CC": "false"} if "compiler" in way else {}
        done = subprocess.run(
            list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            write(source / name, (ROOT / name).read_bytes())
    call(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", "venv")
    if way == "wheel":
        call(python, "-m", "pip", "wheel", "--no-deps", source)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            call("git", *step, cwd=source)
        package = f"git+file://{source}"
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
