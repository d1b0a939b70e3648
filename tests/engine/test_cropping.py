"""The centre crop, random crops and the mirror are used only where they do no harm."""

import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

from classifiers import Predictor
from classifiers.checkpoint import open_checkpoint
from classifiers.config import differences, dump_config, load_config
from classifiers.engine.setup.cropping_evidence import Evidence
from tests.engine.test_resume import stop
from tests.helpers import encode, succeeds, write

TRANSFORM = "dataloader.train.dataset.transform"
BRIEF = ["train.max_iter=2"]
ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.7), (1, 0), (0.2, 0.7), (0.2, 0.2), (-1, 0.2)])
SHAPES = {"right": ARROW, "left": -ARROW, "down": ARROW[:, ::-1], "up": -ARROW[:, ::-1]}
SHAPES |= {
    "diamond": np.array([(-1, 0), (0, -1), (1, 0), (0, 1)]),
    "roof": np.array([(-1, 0.8), (0, -1), (1, 0.8)]),
    "bar": np.array([(-1, -0.3), (1, -0.3), (1, 0.3), (-1, 0.3)]),
}
# Its features are the colours on a coarse grid, and the strongest red. They count as pretrained.
RECIPE = """
import torch
from classifiers import get_config
from detectron2.config import LazyCall as L
from tests.parts import Faults

globals().update(get_config("{recipe}").items())

class Network(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.norm, self.head = torch.nn.LayerNorm(48), torch.nn.Linear(64, num_classes)
        self.norm.weight.data = torch.linspace(1, 2, 48)

    def forward(self, images):
        grid = torch.nn.functional.adaptive_avg_pool2d(images[:, 1], (6, 8)).flatten(1)
        red = (images[:, 0] - images[:, 1]).amax((1, 2)).clamp(max=2)
        return self.head(torch.cat([self.norm(grid), red[:, None].expand(-1, 16)], 1))

train.hooks = [L(Faults)()]
model.model = L(Network)(num_classes=None)
dataloader.image_size, train.seed, train.store_known_images = 32, 0, False
"""


@pytest.fixture
def setup(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("classifiers.tasks.linear_heads._PENALTIES", (3,))  # only to be quick

    def prepare(recipe, root, run=run):
        run.config = write(tmp_path / f"{recipe}.py", RECIPE.format(recipe=recipe))
        run.runs.data = root
        return run

    return prepare


def write_frames(root, width, near_edge, mislabelled=0, count=30):
    """Grey frames, where a defect is a red square. In validation every defect is at the edge."""
    rng = np.random.default_rng(0)
    for split, size in (("train", count), ("val", 5)):
        for name in ("good", "defect"):
            for n in range(size):
                frame = rng.integers(90, 150, (144, width, 1), np.uint8).repeat(3, 2)
                is_at_edge = split == "val" or n < near_edge
                left = rng.choice([0, width - 8]) if is_at_edge else width // 2
                top = rng.integers(30, 100)
                if name == "defect" or (split == "train" and n < mislabelled):
                    frame[top : top + 8, left : left + 8] = 255, 0, 0
                write(root / split / name / f"{n}.png", encode(Image.fromarray(frame), "PNG"))
    return root


def write_shapes(root, names, mislabelled=1):
    rng = np.random.default_rng(0)
    for split, size in (("train", 12), ("val", 2)):
        for number, name in enumerate(names):
            for n in range(size):
                image = Image.new("L", (64, 64), int(rng.integers(180, 255)))
                is_wrong = split == "train" and n < mislabelled and number < 2
                corners = SHAPES[names[-1] if is_wrong else name] * rng.uniform(20, 24)
                corners += rng.uniform(30, 34, 2)
                ImageDraw.Draw(image).polygon(list(map(tuple, corners)), int(rng.integers(60)))
                write(root / split / name / f"{n}.png", encode(image, "PNG"))
    return root


def choice_of(run):
    suggested = open_checkpoint(run.folder / "model_final.pth").run.suggested
    return {name: suggested[name] for name in ("squash", "scale", "flip") if name in suggested}


@pytest.mark.parametrize(
    "width, near_edge, mislabelled", [(256, 15, 0), (144, 3, 0), (144, 0, 0), (144, 8, 2)]
)
def test_a_defect_at_the_edge_is_seen(setup, tmp_path, width, near_edge, mislabelled):
    run = setup("fewshot", write_frames(tmp_path / "data", width, near_edge, mislabelled))
    assert run.train().scores["accuracy"] == 1
    assert re.search("Cropping: +the whole image, .* dataloader.squash=true\n", run.output)
    predictor = Predictor(run.folder / "model_final.pth", config_file=run.config)
    assert {r.prediction for r in predictor(tmp_path / "data/val/defect")} == {"defect"}


def test_random_crops_that_miss_the_defect_are_dropped(setup, tmp_path):
    run = setup("finetune", write_frames(tmp_path / "data", 256, 15, mislabelled=2))
    run.train(*BRIEF, "dataloader.squash=true")
    assert "no small random crops, since cropping lost labels" in run.output
    assert choice_of(run)["scale"] is None


def test_finetune_keeps_a_defect_with_several_labels(setup, tmp_path):
    root = write_frames(tmp_path / "data", 256, 15)
    for split in ("train", "val"):
        files = sorted((root / split).glob("*/*"))
        rows = [
            f"{f.relative_to(root)},{int('defect' in f.parts)},{int('good' in f.parts)}"
            for f in files
        ]
        write(root / f"{split}.csv", "\n".join(["path,defect,good", *rows]))
    run = setup("finetune", root).train(*BRIEF, "model.task=multi_label")
    assert choice_of(run) == {"squash": True, "scale": None, "flip": 0.5}


@pytest.mark.parametrize(
    "names, flip",
    [
        (["up", "down", "left", "right"], 0),
        (list(SHAPES), 0),
        (["up", "down", "roof", "bar"], 0.5),
    ],
)
def test_the_mirror_is_used_only_if_it_keeps_the_class(setup, tmp_path, names, flip):
    run = setup("finetune", write_shapes(tmp_path / "data", names)).train(*BRIEF)
    assert choice_of(run)["flip"] == flip and f"{TRANSFORM}.flip={flip}" in run.output


def test_finetune_keeps_the_crop_of_the_head_that_it_starts_from(setup, tmp_path):
    root = write_shapes(tmp_path / "data", ["up", "down", "roof", "bar"])
    first = setup("fewshot", root).train()
    assert "a centre crop, since it did no harm" in first.output
    for name, squash in (("centre", False), ("whole", True)):
        start = setup("fewshot", root, first.sibling(name)).train(f"dataloader.squash={squash}")
        tuned = setup("finetune", root, first.sibling(f"{name}-tuned"))
        tuned.train(*BRIEF, f"train.init_checkpoint={start.folder}/model_final.pth")
        assert tuned.checkpoint()["preprocessing"] == start.checkpoint()["preprocessing"]


@pytest.mark.parametrize("keys, count", [([], 5), (["model.model.pretrained=false"], 30)])
def test_without_evidence_the_image_is_whole_and_not_mirrored(setup, tmp_path, keys, count):
    run = setup("finetune", write_frames(tmp_path / "data", 144, 0, count=count))
    if keys:
        run.config, keys = (
            "finetune",
            [*keys, "model.model.name=timm/test_vit", "dataloader.image_size=32"],
        )
    assert choice_of(run.train(*BRIEF, *keys)) == {"squash": True, "scale": None, "flip": 0}


def test_the_printed_keys_give_the_same_run_without_measuring(setup, tmp_path, monkeypatch):
    run = setup("finetune", write_shapes(tmp_path / "data", list(SHAPES))).train(*BRIEF)
    keys = re.search(r"Cropping: .*\. (dataloader.*)", run.output)[1].split()
    preview = succeeds("preview", "--output", tmp_path / "preview.html", *run.arguments())
    assert " ".join(keys) in preview
    monkeypatch.delattr(Evidence, "against")
    stated = run.sibling("stated").train(*BRIEF, *keys)
    assert len(keys) == 3 and "Cropping" not in stated.output
    assert stated.scores["loss"] == pytest.approx(run.scores["loss"], rel=1e-4)


def test_resuming_makes_no_new_choice(setup, tmp_path, monkeypatch):
    expected = setup("finetune", write_frames(tmp_path / "data", 256, 15)).train("train.max_iter=6")
    run = stop(expected.sibling("stopped"), "train.max_iter=6", STOP_AT=3)
    monkeypatch.delattr(Evidence, "against")
    run.train("train.max_iter=6", "--resume").assert_equals(expected)


def test_the_config_of_an_earlier_release_is_no_change():
    earlier = ["dataloader.squash=null", f"{TRANSFORM}.scale=[0.35,1.0]", f"{TRANSFORM}.flip=0.5"]
    earlier.append(f"{TRANSFORM}.start_size=null")
    before, today = (dump_config(load_config("finetune", keys)) for keys in (earlier, []))
    assert not differences(before, today) and len(differences(today, before)) == 4
