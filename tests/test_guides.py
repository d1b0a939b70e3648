"""Follows each guide in docs/guides/ as a reader would, by running its code blocks in order.

A `sh` block is run by the shell. A `python` block whose first line is a comment with a file's name
is saved as that file, and any other is run.
"""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.helpers import ROOT
from tests.labelling.colours import fill_in
from tests.runtime.serving import serving

pytestmark = pytest.mark.guides

GUIDES = ROOT / "docs/guides"


def follow(guide, folder, adapt=lambda command: command):
    """Runs a guide in an empty folder, where `tools` leads to the repository's scripts."""
    (folder / "tools").symlink_to(ROOT / "tools")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1"}

    def run(*arguments):
        result = subprocess.run(
            arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
        )
        print("$", arguments[-1], result.stdout, result.stderr, sep="\n")
        assert result.returncode == 0, f"{guide}: {arguments[-1]}"

    blocks = re.findall(r"```(sh|python)\n(.*?)```", (GUIDES / guide).read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "sh":
            for command in code.replace("\\\n", "").splitlines():
                run("bash", "-c", adapt(command))
        elif file_name := re.match(r"# (\S+\.py)\n", code):
            (folder / file_name[1]).write_text(code)
        else:
            run("python", "-c", code)


def scores(run_folder):
    return json.loads((run_folder / "eval.json").read_text())


def test_every_guide_has_a_test():
    source = Path(__file__).read_text()
    assert [page.name for page in GUIDES.glob("*.md") if f'"{page.name}"' not in source] == []


def test_your_own_photos(tmp_path):
    follow("photos.md", tmp_path)
    assert scores(tmp_path / "output/fewshot")["accuracy"] > 0.8
    assert scores(tmp_path / "output/finetune")["accuracy"] > 0.5
    with open(tmp_path / "output/new-photos.csv", newline="") as file:
        assert len(list(csv.DictReader(file))) == 6
    assert (tmp_path / "output/shapes.onnx").stat().st_size > 40e6


def test_a_defect_detector(tmp_path):
    follow("defects.md", tmp_path)
    scratched = scores(tmp_path / "output/plates-test")["per_class"]["scratched"]
    assert scratched["support"] == 40 and scratched["recall"] >= 0.9
    assert scratched["precision"] > 0.8


def test_imagenet_at_a_small_size(tmp_path):
    text = (GUIDES / "imagenet.md").read_text()
    (overrides,) = re.findall(r"```text\n(.*?)```", text, re.DOTALL)

    def on_the_cpu(command):
        command = command.replace("--num-gpus 8", "--num-gpus 2")
        command = command.replace("/data/imagenet", "datasets/rehearsal")
        if command.startswith("classifiers doctor"):
            return f"{command} --device cpu --only packages"
        if command.startswith("classifiers train"):
            return " ".join([command, *overrides.split()])
        return command

    follow("imagenet.md", tmp_path, on_the_cpu)
    trained = scores(tmp_path / "output/imagenet_r50")
    rescored = scores(tmp_path / "output/imagenet_scores")
    assert trained["num_images"] == rescored["num_images"] == 6
    assert rescored["loss"] == pytest.approx(trained["loss"], rel=1e-3)


def test_your_own_network_loss_and_metric(tmp_path):
    follow("own-network.md", tmp_path)
    result = scores(tmp_path / "output/focal")
    recalls = [row["recall"] for row in result["per_class"].values()]
    assert result["worst_recall"] == pytest.approx(min(recalls)) and result["accuracy"] > 0.5


def test_updating_a_model(tmp_path):
    follow("updating.md", tmp_path)
    assert set(scores(tmp_path / "output/v1")["per_class"]) == {"circle", "square", "triangle"}
    assert scores(tmp_path / "output/v2")["per_class"]["star"]["recall"] > 0.5
    assert "star" in scores(tmp_path / "output/v2-finetuned")["per_class"]


def test_from_no_labels_to_a_server(tmp_path):
    """It takes a smaller network and less time. tests/browser labels on the page itself."""
    network = "timm/resnet18.a1_in1k"

    def adapt(command):
        if command.startswith("mv "):
            table = tmp_path / "datasets/labels" / Path(command.split()[1]).name
            fill_in(table, lambda path: Path(path).parent.name)
        if command.startswith("classifiers suggest"):
            return re.sub(r"--classes \S+", "", command) + f" --network {network}"
        if command.startswith("classifiers auto"):
            return f"{command} --minutes 0.2 --networks {network}"
        return "true" if command.startswith(("mv ", "curl ", "classifiers-serve")) else command

    follow("unlabelled.md", tmp_path, adapt)
    assert scores(tmp_path / "output/shapes")["num_images"] == 30
    files = sorted(tmp_path.glob("datasets/unlabelled/*/*"))[::4]
    with serving(tmp_path / "output/shapes.onnx", tmp_path) as (_, url):
        form = [("images", file.read_bytes()) for file in files]
        results = httpx.post(f"{url}predict", files=form, trust_env=False, timeout=60).json()
    assert sum(r["prediction"] == f.parent.name for r, f in zip(results, files)) > 0.8 * len(files)
