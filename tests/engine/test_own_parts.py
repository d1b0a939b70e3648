"""A user's own transform, loss, network or evaluator in one of our recipes."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from classifiers import Predictor
from classifiers.checkpoint import Preprocessing
from classifiers.data import read_image
from classifiers.data.images import open_picture
from classifiers.data.preprocessing import eval_transform
from tests.deploy.test_predict import assert_agree
from tests.engine.test_resume import stop
from tests.helpers import (
    encode,
    error_between,
    photo,
    published_preprocessing,
    read_rows,
    refused,
    succeeds,
    write,
)
from tests.parts import HeadFirst

HEADER = """
import torch
from detectron2.config import LazyCall as L
from torchvision.transforms import v2 as T
from classifiers import get_config
from classifiers.data import EvalTransform
from tests.parts import *
_demo = get_config("demo")
model, dataloader, train = _demo.model, _demo.dataloader, _demo.train
optimizer, lr_multiplier = _demo.optimizer, _demo.lr_multiplier
model.model.options = {"width": 4}
dataloader.train.num_workers = dataloader.test.num_workers = 0
train.max_iter, train.hooks = 10, [L(Faults)()]
_bytes = [T.Resize(32), T.PILToTensor()]
_floats = [*_bytes, T.ToDtype(torch.float32, scale=True)]
"""


@pytest.fixture
def own(run, tmp_path):
    def configure(*lines, name="run"):
        new = run.sibling(name)
        new.config = write(tmp_path / f"{name}.py", HEADER + "\n".join(lines))
        return new

    return configure


def predicts_as_it_scored(run, *more):
    output = run.folder / "again.csv"
    succeeds(
        "predict", run.folder / "model_final.pth", run.runs.data / "val", "--output", output, *more
    )
    assert_agree(read_rows(output), run.predictions)


def transform(split, steps):
    return f"dataloader.{split}.dataset.transform = T.Compose({steps})"


@pytest.mark.parametrize(
    "steps, mean, std",
    [("_floats", 0, 1), ("[*_floats, T.Normalize([0.5] * 3, [0.25] * 3)]", 0.5, 0.25)],
)
def test_evaluation_takes_the_scale_of_the_training_transform(own, steps, mean, std):
    expected = own(transform("train", "_bytes"), name="bytes")
    expected.train(f"model.mean={mean}", f"model.std={std}")
    run = own(transform("train", steps)).train()
    assert run.scores["loss"] == pytest.approx(expected.scores["loss"], rel=1e-3)
    assert "floats at the scale" in run.output and "scale" not in expected.output
    predicts_as_it_scored(run)


def test_augmentation_does_not_pass_for_another_scale(own):
    steps = "T.ColorJitter((0.5, 0.9), 0.4), T.Pad(400), T.RandAugment(), T.RandomRotation(30), *_floats"
    steps += ", T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), T.RandomErasing()"
    run = own(transform("train", f"[{steps}]")).train("train.max_iter=1")
    assert "scale" not in run.output
    assert run.checkpoint()["preprocessing"]["mean"] == [0.485, 0.456, 0.406]


@pytest.mark.parametrize(
    "lines",
    [
        [transform("test", "_floats")],
        [transform("train", "_floats"), "model.mean = model.std = 0.5"],
        [transform("train", "_floats"), transform("test", "[*_floats, T.Normalize([0.5], [0.5])]")],
        [transform("train", "[*_floats, T.Lambda(lambda x: x - x.mean())]")],
    ],
)
def test_scales_that_cannot_be_reconciled_are_refused(own, lines):
    assert "PILToTensor" in own(*lines).refused()


def test_floats_that_cannot_be_probed_need_their_scale_stated(own):
    data = "torch.utils.data.TensorDataset(torch.rand(32, 3, 32, 32), torch.arange(32) % 10)"
    run = own(
        f"dataloader.train.dataset = {data}",
        "dataloader.test.dataset.root = '${train.at}'",
        "train.at = ''",
    )
    arguments = [a for a in run.arguments() if "dataset.root" not in str(a)]
    arguments.append(f"train.at={run.runs.data}")
    assert "model.mean=0 model.std=1" in refused("train", *arguments)
    succeeds("train", *arguments, "model.mean=0", "model.std=1")


def test_a_custom_transform_predicts_with_the_runs_values(own, tmp_path):
    run = own(
        "class Own(EvalTransform): pass",
        "dataloader.test.dataset.transform._target_ = Own",
        "model.model.name, model.model.options = 'timm/test_vit.r160_in1k', None",
        "model.model.pretrained, dataloader.crop_ratio = True, None",
    )
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "start.pth")
    run.train(f"train.init_checkpoint={tmp_path}/start.pth", "dataloader.image_size=48")
    predicts_as_it_scored(run, "--config-file", run.config)
    content = run.checkpoint()
    assert content.pop("custom_preprocessing")["mean"] == [0.5] * 3  # which release 0.1 lacks
    torch.save(content, run.folder / "model_final.pth")
    predicts_as_it_scored(run, "--config-file", run.config)


def test_a_custom_loss_trains_resumes_and_needs_no_config_later(own, trained):
    expected = own(name="plain").train()
    same = own("model.loss = L(Focal)(gamma=0.0)", name="same").train()
    assert same.metrics[0]["total_loss"] == pytest.approx(expected.metrics[0]["total_loss"], 1e-4)
    run = stop(own("model.loss = L(Focal)()"), STOP_AT=2).train("--resume")
    assert run.metrics[0]["total_loss"] < 0.9 * expected.metrics[0]["total_loss"]
    predicts_as_it_scored(run)
    same.train("--overwrite", f"train.init_checkpoint={run.folder}/model_final.pth")
    assert same.checkpoint()["model"]["custom_loss.gamma"] == 0


def test_a_head_that_is_declared_first_is_the_one_that_trains(own):
    run = own("model.model = L(HeadFirst)(num_classes=None)")
    run.train("model.freeze_backbone=true", "dataloader.image_size=16")
    torch.manual_seed(0)
    start, end = HeadFirst(10).state_dict(), run.checkpoint()["model"]
    changed = [key for key in start if not torch.equal(start[key], end[f"model.{key}"])]
    assert changed == ["head.weight", "head.bias"]


@pytest.mark.parametrize("settings", [["error_rate"], ["cost", "train.lower_is_better=true"]])
def test_the_best_of_a_metric_may_be_its_lowest(own, settings):
    metric, *more = settings
    run = own("dataloader.evaluator = L(Mistakes)()")
    run.train(f"train.best_metric={metric}", *more, "train.max_iter=30")
    scores = {line["iteration"]: line[metric] for line in run.metrics if metric in line}
    best = scores[run.checkpoint("model_best.pth")["iteration"]]
    assert best == min(scores.values()) < max(scores.values())
    assert f"the lowest {metric}" in run.output


def test_scoring_takes_the_network_from_the_checkpoint(run, trained):
    run.config = "finetune"
    run.train("--eval-only", f"train.init_checkpoint={trained.folder}/model_final.pth")
    assert run.predictions == trained.predictions


def test_a_new_class_keeps_the_known_ones(run, trained, own_digits):
    for seed, split in enumerate(("train", "val")):
        write(own_digits / split / "-new/a.jpg", encode(photo(seed=seed)))  # it sorts first
    run.config, run.runs.data = "demo", own_digits
    start = f"train.init_checkpoint={trained.folder}/model_final.pth"
    settings = ["optimizer.lr=0", "train.max_iter=1", "model.freeze_batch_norm=true"]
    run.train(start, "model.model.options.width=8", *settings)
    assert "keeps the 10 it knew" in run.output
    assert [row["prediction"] for row in run.predictions[1:]] == [
        row["prediction"] for row in trained.predictions
    ]


def test_spare_outputs_are_never_predicted(own, tmp_path):
    run = own().train("model.model.num_classes=40", "optimizer.lr=0", "train.max_iter=1")
    assert "never predicted" in run.output
    assert {row["prediction"] for row in run.predictions} <= set("0123456789")
    predicts_as_it_scored(run)
    (result,) = Predictor(run.folder / "model_final.pth")(photo(), top_k=40)
    assert len(result.classes) == 10 and sum(result.probabilities) == pytest.approx(1)
    succeeds("export", run.folder / "model_final.pth", "--output", tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2").module()
    assert program(torch.zeros(2, 3, 32, 32, dtype=torch.uint8)).shape == (2, 10)


@pytest.mark.slow
def test_a_vit_at_other_sizes(own):
    lines = "model.model.name, model.model.options = 'timm/test_vit', None", "train.max_iter = 1"
    first, run = own(*lines, name="first").train(), own(*lines)
    larger = [f"train.init_checkpoint={first.folder}/model_final.pth", "dataloader.image_size=48"]
    assert "start_size" in run.refused(*larger, "dataloader.train.dataset.transform.start_size=16")
    assert run.train(*larger).checkpoint()["model"]["model.pos_embed"].shape[1] == 1 + 3 * 3
    assert run.sibling("scored").train("--eval-only", *larger).scores["num_images"] == 40
    assert "do not fit" in first.refused("--resume", "dataloader.image_size=48", "train.max_iter=2")


def test_an_auxiliary_head_that_needs_larger_images_is_refused_beforehand(own):
    run = own("model.model.name, model.model.options = 'inception_v3', {'aux_logits': True}")
    assert "does not take images of 96 x 96" in run.refused("dataloader.image_size=96")


@pytest.mark.parametrize("size", [(500, 375), (300, 640), (410, 400)])
@pytest.mark.parametrize(
    "name",
    ["dm_nfnet_f0.dm_in1k", "volo_d4_448.sail_in1k", "eva02_tiny_patch14_336.mim_in22k_ft_in1k"],
)
def test_timms_preprocessing_in_full(name, size):
    image, config = (
        photo(*size),
        timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict()),
    )
    expected = timm.data.create_transform(**config, normalize=False)(image)
    ours = eval_transform(Preprocessing(**published_preprocessing(f"timm/{name}", True)))
    ours.draw(open_picture(encode(image, "PNG")), 0, out := np.empty(expected.shape, np.uint8))
    assert error_between(out, expected).max() <= 3


def test_a_crop_of_a_squashed_image_travels_in_a_later_format(own):
    run = own().train("dataloader.squash=true", "dataloader.crop_ratio=0.5")
    whole = run.scores["loss"]
    run.train(
        "--overwrite",
        "dataloader.squash=true",
        "dataloader.test.dataset.transform.squash_crop_ratio=0.5",
    )
    assert run.scores["loss"] != whole
    predicts_as_it_scored(run)


def test_an_opened_jpeg_gives_the_result_of_its_file(trained, tmp_path):
    predictor = Predictor(trained.folder / "model_final.pth")
    file = write(tmp_path / "large.jpg", encode(photo(1200, 900)))
    loaded, edited, moved = (Image.open(file) for _ in range(3))
    loaded.load()
    edited.paste("red", (0, 0, 600, 900))
    path, *images, array = predictor([file, Image.open(file), loaded, edited, np.asarray(edited)])
    # The last bit may go by an image's place in the batch.
    of_path, of_array = (pytest.approx(r.probabilities, abs=1e-6) for r in (path, array))
    assert [image.probabilities for image in images] == [of_path, of_path, of_array]
    assert array.probabilities != of_path
    moved.load()
    shutil.move(file, elsewhere := tmp_path / "elsewhere.jpg")
    assert predictor(moved)[0].probabilities == predictor(read_image(elsewhere))[0].probabilities


def test_a_model_that_the_users_function_makes(own):
    make = "model = L(lambda: _demo_net(tiny_net(), 0.5, 0.5, freeze_batch_norm=True))()"
    lines = "from classifiers import ClassificationNet as _demo_net", make
    content = own(*lines).train().checkpoint()
    assert content["preprocessing"]["mean"] == [0.5] * 3
    assert content["model"]["model.1.running_mean"].any()
    assert "PILToTensor" in own(*lines, transform("train", "_floats"), name="floats").refused()


def test_without_evaluation_the_card_has_the_training_size(own):
    run = own("dataloader.evaluator = dataloader.image_size = None")
    assert (
        run.train("dataloader.train_image_size=24").checkpoint()["preprocessing"]["image_size"]
        == 24
    )
