"""A short run of each of a release's recipes ends as it did."""

import pytest
import timm
import torch
import torchvision

from tests.compat.releases import OLD_DEFAULTS, RELEASES
from tests.compat.training import EVERYTHING, SHORT, assert_same_training
from tests.helpers import Process

pytestmark = pytest.mark.compat

# Large networks take long to save, so their runs have three steps and one evaluation.
BRIEF = ["train.max_iter=3", "train.log_period=1"]
CASES = [
    ("cifar10", ["train.epochs=3"]),
    ("demo", []),
    ("demo", EVERYTHING),
    ("demo", ["dataloader.pipeline=gpu"]),
    ("finetune", ["model.model.name=timm/resnet18.a1_in1k", *BRIEF]),
    ("folder_toynet", [*BRIEF, "dataloader.image_size=64"]),
    ("food101_r50", BRIEF),
    ("imagenet_r50", BRIEF),
    ("imagenet_r50_a3", [*BRIEF, "dataloader.train_image_size=40"]),
    ("imagenet_r50_v2", [*BRIEF, "dataloader.train_image_size=40", "train.ema.period=2"]),
]
PRETRAINED = {
    "finetune": lambda: timm.create_model("resnet18", zero_init_last=False),
    "food101_r50": torchvision.models.resnet50,
}


def write_weights(path, build):
    """Stands in for a download. Its BatchNorm has statistics, or it would not be frozen."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = build()
        for _ in range(8):
            network(torch.randn(4, 3, 32, 32) + 0.5)
    torch.save(network.state_dict(), path)
    return path


def test_every_recipe_has_a_case(release):
    tested = {*dict(CASES), "fewshot"}  # which is in test_second_release.py
    assert {file.stem for file in release.root.glob("configs/*.py")} <= tested


@pytest.mark.parametrize("recipe, overrides", CASES, ids=[recipe for recipe, _ in CASES])
def test_a_recipe_ends_in_the_same_weights(release, today, runs, recipe, overrides):
    if not (release.root / f"configs/{recipe}.py").exists():
        pytest.skip(f"{recipe} came after {release.name}")
    arguments = [*SHORT, *overrides]
    if recipe in PRETRAINED:
        weights = write_weights(runs.folder / "weights.pth", PRETRAINED[recipe])
        arguments.append(f"train.init_checkpoint={weights}")
    old_run = release.train(runs.new("old_run", recipe), *arguments)
    old_defaults = OLD_DEFAULTS.get((release.name, recipe), [])
    assert_same_training(
        today.train(runs.new("new_run", recipe), *old_defaults, *arguments), old_run
    )


@pytest.mark.parametrize("release", RELEASES[-1:], indirect=True)  # It starts six interpreters.
def test_the_script_on_two_processes(release, today, runs, real_data, monkeypatch):
    def train(version, *more):
        for name, value in version.environment.items():
            monkeypatch.setenv(name, value)
        run = runs.new(version.name, "configs/imagenet_r50.py")
        arguments = ["tools/train_net.py", *run.arguments("--num-gpus", 2, *more, *SHORT, *BRIEF)]
        process = Process(arguments, runs.folder / f"{version.name}.log", cwd=version.root)
        runs.processes.append(process)
        assert process.wait(300).code == 0, process.output
        return run

    runs.data = real_data / "flowers"
    old_defaults = OLD_DEFAULTS.get((release.name, "imagenet_r50"), [])
    assert_same_training(train(today, *old_defaults), train(release))
