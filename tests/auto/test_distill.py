"""The `distill` recipe, and the engine's other options that `auto` relies on."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from classifiers import Predictor
from classifiers.data import ImageDataset
from classifiers.data.datasets.selection import unused_images
from classifiers.modeling.distillation import Distillation
from classifiers.tasks import task_named
from tests.auto.conftest import TASK_KEYS, write_patches
from tests.engine.test_resume import stop
from tests.helpers import assert_same, succeeds, write
from tests.marks import slow_except

STUDENT = ["model.model.name=smallresnet", "model.model.pretrained=false", "train.seed=0"]
STUDENT += ["model.model.options.width=4", "dataloader.image_size=16", "train.eval_period=0"]
WITH_FAULTS = """
from classifiers import get_config
from detectron2.config import LazyCall as L
from tests.parts import Faults

globals().update(get_config("distill").items())
train.hooks = [L(Faults)()]
"""


@pytest.fixture
def lesson(run, networks, tmp_path, brief):
    """Trains a teacher on 40 patches, and returns a student's run with its keys."""

    def prepare(task="single_label"):
        run.runs.data = write_patches(tmp_path / "data", 60)
        pool = write_patches(tmp_path / "pool", 160, seed=1) / "images"
        reading = [f"dataloader.train.dataset.{key}" for key in [*TASK_KEYS[task], "holdout=0.35"]]
        teacher = run.runs.new("teacher", "fewshot").train(
            f"model.model.name={networks[1]}", *reading
        )
        run.config = write(tmp_path / "student.py", WITH_FAULTS)
        keys = [
            f"model.teacher={teacher.folder}/model_final.pth",
            f"dataloader.train.unlabelled={pool}",
        ]
        return run, [*STUDENT, *reading, *keys]

    return prepare


@pytest.mark.parametrize("task", slow_except(list(TASK_KEYS), "single_label", "multi_output"))
def test_a_student_learns_from_its_teacher_alone_and_needs_nothing_of_it(lesson, task, tmp_path):
    run, keys = lesson(task)
    run.train(*keys, "train.epochs=8", "model.label_weight=0", "optimizer.lr=0.01")
    metric = {
        "single_label": "accuracy",
        "multi_label": "mean_average_precision",
        "regression": "r2",
    }
    assert run.scores[metric.get(task, "mean_skill")] > 0.6
    assert not any("dinov2" in key for key in run.checkpoint()["model"])
    shutil.rmtree(tmp_path / "teacher")
    assert len(Predictor(run.folder / "model_final.pth").predict(tmp_path / "data/images")) == 60
    run.train(*keys, "--eval-only", "--resume")


def test_the_loss_is_hintons():
    torch.manual_seed(0)
    student, teacher = torch.randn(4, 3), torch.randn(4, 3)
    task, labels = task_named("single_label"), torch.tensor([[2], [torch.nan], [0], [torch.nan]])
    seen = []
    lesson = Distillation(lambda x: seen.append(x) or teacher, task, 32, 16, 32, 2.0, 0.25)
    images = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    small, taught = lesson.teach(images)
    assert seen[0] is images and small.shape == (4, 3, 16, 16)
    soft = -4 * ((teacher / 2).softmax(1) * (student / 2).log_softmax(1)).sum(1)
    hard = F.cross_entropy(student[::2], torch.tensor([2, 0]), reduction="none")
    expected = (soft[1::2].sum() + (0.75 * soft[::2] + 0.25 * hard).sum()) / 4
    torch.testing.assert_close(lesson.loss(student, taught, labels, None, task.losses), expected)


@pytest.mark.parametrize("crops", slow_except(["300", "null"], "300"))
def test_resuming_is_exact_and_needs_the_same_lesson(lesson, crops, tmp_path):
    run, keys = lesson()
    keys += ["train.max_iter=30", f"dataloader.train.distinct_crops={crops}", "model.mixup=0.2"]
    stopped = stop(run.sibling("stopped"), *keys, "train.ema.enabled=true", STOP_AT=17)
    extra = shutil.copy(
        next(write_patches(tmp_path / "more", 1, seed=2).glob("*/*.png")), tmp_path / "pool/images"
    )
    assert "unlabelled images have changed" in stopped.refused(*keys, "--resume")
    (tmp_path / extra).unlink()
    stopped.train(*keys, "train.ema.enabled=true", "--resume")
    assert_same(stopped.checkpoint()["model"], run.train(*keys).checkpoint()["model"])


def test_a_student_is_never_scored_on_what_it_or_its_teacher_saw(lesson, tmp_path):
    run, keys = lesson()
    shutil.copytree(tmp_path / "data/images", tmp_path / "pool/images/copies")
    assert "160 of 220 images are added" in run.train(*keys, "train.max_iter=2").output
    assert run.scores["num_left_out"] == 0
    other = [
        f"dataloader.test.dataset.root={tmp_path / 'pool/labels.csv'}",
        "--eval-only",
        "--resume",
    ]
    assert "was trained on them" in run.refused(*keys, *other)
    larger = run.sibling("larger").train(
        *keys, "train.max_iter=2", "dataloader.train.dataset.holdout=0.5"
    )
    assert larger.scores["num_images"] == run.scores["num_images"]
    assert larger.scores["num_left_out"] > 0


def test_an_unsuitable_teacher_is_refused(lesson, trained):
    run, keys = lesson()
    assert "needs a teacher" in run.refused(*keys, "model.teacher=null")
    assert "needs a teacher" in run.refused(*keys[:-2])
    assert "model.teacher cannot be used" in run.refused(*keys, "model.teacher=missing.pth")
    other = f"model.teacher={trained.folder}/model_final.pth"
    assert "does not predict 'blue', 'green', 'red'" in run.refused(*keys, other)


@pytest.mark.drill
@pytest.mark.slow
def test_two_processes_distil_and_resume_exactly(lesson, monkeypatch):
    run, keys = lesson()
    keys += ["train.max_iter=30", "--num-gpus", "2"]
    stopped = run.sibling("stopped")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "16")
        assert stopped.start(*keys).wait().code == 143
    stopped.spawn(*keys, "--resume")
    assert_same(stopped.checkpoint()["model"], run.spawn(*keys).checkpoint()["model"])


def test_a_sample_keeps_every_class_and_its_unused_images_share_no_group(digits):
    pattern = dict(group_pattern=r"(\d\d\d)\d\.jpg")
    sample = ImageDataset(digits, "train", max_images=50, **pattern)
    unused, groups = unused_images(sample), sample.catalog.groups
    assert len(sample) == 50 and set(sample.labels) == set(range(10)) and len(unused) > 20
    assert not np.intersect1d(groups[sample.rows], groups[unused.rows]).size
    assert len(ImageDataset(digits, "val", max_images=500)) == 40


@pytest.mark.parametrize("images", [[], ["dataloader.train.dataset.max_images=100"]])
def test_training_that_damages_the_weights_falls_back_to_the_start(run, trained, images):
    run.config = write(run.folder.parent / "recipe.py", WITH_FAULTS.replace("distill", "demo"))
    keys = [
        f"train.init_checkpoint={trained.folder}/model_final.pth",
        "model.model.options.width=8",
    ]
    keys += ["train.max_iter=6", "optimizer.lr=3", "train.blend_with_start=0", *images]
    stop(run, *keys, STOP_AT=2).train(*keys, "--resume")
    assert "0% trained and 100% initial" in run.output
    assert run.scores["accuracy"] == trained.scores["accuracy"]
    assert run.checkpoint()["trainer"]["hooks"]["BlendWithStart"] == {"start": None}


def test_compare_takes_several_runs_and_shows_speed_and_size(run, trained, tmp_path):
    copy, file = shutil.copytree(trained.folder, tmp_path / "copy"), tmp_path / "result.json"
    output = succeeds(
        "compare", trained.folder, copy, run.train("train.max_iter=2").folder, "--json", file
    )
    result = json.loads(file.read_text())
    first, _, custom = result["runs"]
    weights = sum(p.numel() for p in Predictor(copy / "model_final.pth").model.parameters())
    assert (first["score"], first["parameters"]) == (trained.scores["accuracy"], weights)
    assert first["latency_ms"] > 0 and custom["latency_ms"] is None
    assert len(result["comparisons"]) == 2 and "ms an image" in output
