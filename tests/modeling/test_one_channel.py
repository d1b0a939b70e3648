"""Networks that take grey images."""

import numpy as np
import pytest
import torch
from torch import nn

from classifiers import ClassificationNet, Predictor
from classifiers.checkpoint import ModelCard, Preprocessing
from classifiers.modeling import build_network
from classifiers.modeling.build import check_model
from classifiers.utils.errors import UserError
from tests.helpers import Runs, photo, write_photos

PHOTOS = [photo(32, 32, seed) for seed in range(2)]
IMAGES = torch.from_numpy(np.stack(PHOTOS)).permute(0, 3, 1, 2)
GREY = torch.from_numpy(np.stack([image.convert("L") for image in PHOTOS]))[:, None]


def convolutions(channels=1):
    layers = nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 2))


class Viewing(nn.Module):
    """As in many MNIST tutorials. It gives three rows for an RGB image, and does not fail."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1024, 2)

    def forward(self, images):
        return self.fc(images.view(-1, 1024))


class KeepingRed(nn.Sequential):
    def forward(self, input):
        assert input.shape[1] == 3
        return super().forward(input[:, :1])


@pytest.mark.parametrize(
    "make",
    [
        convolutions,
        Viewing,
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(1024, 2)),
        lambda: nn.Sequential(nn.BatchNorm2d(1), *convolutions()),
        lambda: build_network("timm/test_resnet", num_classes=2, options={"in_chans": 1}),
    ],
)
def test_the_network_gets_the_grey_of_pillow(make):
    net = ClassificationNet(network := make(), mean=[0.5], std=[0.25], image_size=32).eval()
    seen = []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    normalised = (GREY / 255 - 0.5) / 0.25
    for images in (IMAGES, GREY, normalised):  # the last two as a custom transform gives them
        assert net.logits(images).shape == (2, 2)
        torch.testing.assert_close(seen[-1], normalised, atol=0.51 / 255 / 0.25, rtol=0)
    assert len(net.features(IMAGES)) == 2 and net.head_names


def test_a_mean_and_a_std_for_three_channels_become_their_luma():
    net = ClassificationNet(network := convolutions()).eval()
    expected = network((GREY / 255 - 0.459) / 0.2256)
    torch.testing.assert_close(net.logits(IMAGES), expected, atol=0.005, rtol=0)


def test_a_network_that_converts_colour_itself_is_left_alone():
    assert ClassificationNet(KeepingRed(*convolutions()), image_size=32).channels == 3


def test_another_number_of_channels_is_named():
    with pytest.raises(UserError, match="takes 4 channels"):
        check_model(
            ClassificationNet(convolutions(4)), ModelCard(None, None, Preprocessing()), [32]
        )


def test_training_and_prediction_agree(tmp_path):
    run = Runs(write_photos(tmp_path / "data"), tmp_path).new("run", config="demo")
    network = "model.model.name=timm/test_resnet", "model.model.options={in_chans: 1}"
    run.train(*network, "train.max_iter=2", "dataloader.train.batch_size=4", "model.cutmix=1")
    assert "converted to grey" in run.output
    row = run.predictions[0]
    (prediction,) = Predictor(run.folder / "model_final.pth", device="cpu").predict([row["path"]])
    assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=1e-3)
