import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

from classifiers import ClassificationNet
from classifiers.modeling.batch_transforms import erase, mix


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("alphas", [(1.0, 0), (0, 1.0), (0.2, 1.0)])
def test_labels_are_mixed_as_the_pixels_are(size, alphas):
    labels = torch.eye(size)
    images = labels[:, :, None, None].expand(-1, -1, 16, 16)  # image n is 1 in channel n
    for seed in range(10):
        torch.manual_seed(seed)
        mixed, blend = mix(images, *alphas)
        torch.testing.assert_close(blend(labels), mixed.mean((2, 3)))


def test_the_loss_is_torchs_on_torchvisions_mixup():
    images, labels = torch.randn(5, 3, 4, 4), torch.tensor([0, 1, 2, 1, 0])
    net = ClassificationNet(
        nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), mixup=0.8, label_smoothing=0.1
    )
    torch.manual_seed(0)
    ours = net((images, labels))
    torch.manual_seed(0)
    torch.randint(1, ())  # the choice between mixup and cutmix
    mixed, targets = v2.MixUp(alpha=0.8, num_classes=3)(images, labels)
    torch.testing.assert_close(
        ours, F.cross_entropy(net.model(mixed), targets, label_smoothing=0.1)
    )


def test_erasing_is_distributed_as_torchvisions_and_follows_the_seeds():
    torch.manual_seed(0)
    images = torch.ones(1500, 1, 24, 32)
    ours = erase(images, 0.5, list(range(0, 3000, 2)))
    theirs = torch.stack([v2.RandomErasing(0.5)(image) for image in images])
    assert ks_2samp(*(np.array(result.mean((1, 2, 3))) for result in (ours, theirs))).pvalue > 0.001
    assert torch.equal(erase(images[:9], 0.5, list(range(20, 38, 2))), ours[10:19]) and images.all()
