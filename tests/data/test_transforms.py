import random

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision import transforms as T

from classifiers.data import EvalTransform, TrainTransform
from classifiers.utils.errors import UserError


@pytest.mark.parametrize("width, height", [(500, 375), (200, 600), (33, 31), (1000, 60)])
def test_crops_are_distributed_as_torchvisions(width, height):
    torch.manual_seed(0)
    image, transform = torch.empty(3, height, width), TrainTransform()
    theirs = [T.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    crops = [transform.crop(width, height, random.Random(seed)) for seed in range(2000)]
    ours = [(top, left, bottom - top, right - left) for (left, top, right, bottom), _, _ in crops]
    for own, other in zip(np.array(ours).T, np.array(theirs).T):
        assert ks_2samp(own, other).pvalue > 0.001
    assert np.mean([crop.flip for crop in crops]) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    "size, ratio, resize", [(224, None, 256), (224, 0.95, 235), (224, 224 / 232, 232)]
)
def test_the_resize_follows_from_the_crop_ratio(size, ratio, resize):
    assert EvalTransform(size, crop_ratio=ratio).resize == resize


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": 0},
        {"scale": (1, 0.5)},
        {"ratio": (1,)},
        {"flip": 2},
        {"interpolation": "best"},
        {"augment": "auto"},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(UserError, match=next(iter(arguments))):
        TrainTransform(**arguments)
