import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

from classifiers import ClassificationNet
from tests.parts import tiny_net

IMAGES = torch.randint(
    256, (6, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)
LABELS = torch.tensor([0, 1, 2, 2, 1, 9])
NORMALISED = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(IMAGES / 255)


def test_bytes_are_normalised_and_floats_are_not():
    net = ClassificationNet(nn.Identity()).eval()
    first, second = net((IMAGES, LABELS)), net((255 - IMAGES, LABELS))
    torch.testing.assert_close(first, NORMALISED)
    assert not torch.equal(first, second)
    assert torch.equal(net((NORMALISED, LABELS)), NORMALISED)


@pytest.mark.parametrize("labels", [LABELS, LABELS.int(), LABELS.int()[:, None]])
def test_loss_when_training_and_logits_otherwise(labels):
    net = ClassificationNet(tiny_net(batch_norm=False, dropout=0))
    logits = net.model(NORMALISED)
    torch.testing.assert_close(net((IMAGES, labels)), F.cross_entropy(logits, LABELS))
    torch.testing.assert_close(net.eval()([IMAGES, labels]), logits)


def test_only_the_networks_weights_are_saved_and_device_follows_them():
    net = ClassificationNet(nn.Linear(2, 2), class_weights=[1, 2])
    assert list(net.state_dict()) == ["model.weight", "model.bias"]
    assert net.to("meta").device.type == "meta"
