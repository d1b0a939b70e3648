"""imagenet_r50_fast against FFCV's recipe.

The figures are those of rn50_32_epochs.yaml and train_imagenet.py in libffcv/ffcv-imagenet.
"""

import numpy as np
import pytest
import torch
import torchvision
from detectron2.config import instantiate
from scipy import ndimage

from classifiers import Predictor, get_config
from classifiers.data import TrainTransform
from classifiers.modeling import build_network
from classifiers.modeling.blur_pool import Blur
from classifiers.utils.errors import UserError
from tests.config.test_recipes import imagenet_schedule

NAME = "imagenet_r50_fast"


def test_each_step_has_ffcvs_rate():
    length, lr_at = imagenet_schedule(NAME)
    assert length.max_iter == pytest.approx(32 * 1_281_167 / (8 * 512), abs=1)
    steps = np.arange(length.max_iter)
    expected = np.interp(steps * 32 / length.max_iter, [0, 2, 32], [1.7e-4, 1.7, 0])
    np.testing.assert_allclose([lr_at(step) for step in steps.tolist()], expected, rtol=1e-6)


def test_each_epoch_has_ffcvs_image_size():
    loaders = get_config(NAME).dataloader
    transform = instantiate(loaders.train.dataset.transform)
    # FFCV ramps from epoch 23 to epoch 27, and rounds to a multiple of 32.
    expected = np.round(np.interp(range(32), [23, 27], [160, 192]) / 32) * 32
    for within_epoch in (0, 0.999):
        sizes = [transform.size_at((epoch + within_epoch) / 32) for epoch in range(32)]
        assert sizes == expected.tolist()
    evaluation = instantiate(loaders.test.dataset.transform)
    assert (evaluation.size, evaluation.crop_ratio) == (256, 224 / 256)


def test_the_network_is_resnet50_with_six_blurs():
    cfg = get_config(NAME)
    with torch.device("meta"):
        model, plain = instantiate(cfg.model), torchvision.models.resnet50()
    assert [p.shape for p in model.parameters()] == [p.shape for p in plain.parameters()]
    assert [name for name, layer in model.model.named_modules() if isinstance(layer, Blur)] == [
        f"layer{stage}.0.{path}.0" for stage in (2, 3, 4) for path in ("conv2", "downsample.0")
    ]
    cfg.optimizer.params.model = model
    groups = instantiate(cfg.optimizer).param_groups
    decays = {p: group["weight_decay"] for group in groups for p in group["params"]}
    assert {decays[p] for name, p in model.named_parameters() if "bn" in name} == {0}
    assert {decays[p] for p in model.parameters() if p.dim() > 1} == {1e-4}
    assert (groups[0]["momentum"], groups[0]["nesterov"], model.label_smoothing) == (
        0.9,
        False,
        0.1,
    )


def test_the_blur_is_ffcvs():
    features = torch.randn(2, 3, 6, 5)
    weights = np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16
    expected = ndimage.correlate(features.numpy(), weights, mode="constant")
    np.testing.assert_allclose(Blur(3)(features), expected, atol=1e-6)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(UserError, match="trained without BlurPool"):
        build_network("resnet18", pretrained=True, options={"blur_pool": True})
    with pytest.raises(UserError, match="start_size_until"):
        TrainTransform(64, start_size=32, start_size_until=25)


@pytest.mark.slow
def test_it_resumes_exactly_and_predicts_from_its_checkpoint(run, digits):
    run.config = NAME
    small = "model.model.name=resnet18 train.epochs=2 train.seed=1 optimizer.lr=0.01"
    small += " dataloader.image_size=32 dataloader.train_image_size=24"
    small += " dataloader.train.dataset.transform.start_size=16"
    keys = [*small.split(), "dataloader.train.total_batch_size=32"]
    again = run.sibling("again").train(*keys)
    run.train(*keys)
    for name in ("model_final.pth", "model_0000009.pth"):
        (again.folder / name).unlink()
    again.train(*keys, "--resume").assert_equals(run)
    assert "Resum" in again.output
    predictions = Predictor(run.folder / "model_final.pth")(digits / "val")
    assert [p.classes[0] for p in predictions] == [row["prediction"] for row in run.predictions]
