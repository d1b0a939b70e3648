"""A heatmap on the stand-in is the CPU's."""

import pytest
import torch

from classifiers.modeling import build_network
from classifiers.modeling.attribution import attribute
from tests.modeling.test_attribution import noise, randomised

pytestmark = pytest.mark.standin


@pytest.mark.parametrize("name", ["timm/test_resnet", "timm/test_vit"])
def test_the_map_is_the_hosts(name, device):
    model, image = randomised(build_network(name, False, 7, 96)), noise(96, 96)
    expected = attribute(model, image)
    torch.testing.assert_close(attribute(device.place(model), image), expected)
