"""The cache gives a network its own features, whatever else has the same weights."""

import pytest
import torch
from torch import nn

from classifiers.inference.feature_cache import with_cache
from classifiers.modeling import ClassificationNet, build_network

IMAGES = torch.randint(256, (4, 3, 32, 32), generator=torch.Generator().manual_seed(1)).byte()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path))


def computed(network):
    """How many images missed the cache. The features must be right either way."""
    model = ClassificationNet(network, image_size=32).eval()
    cached = with_cache(model)
    with torch.no_grad():
        torch.testing.assert_close(cached.features(IMAGES), model.features(IMAGES).float())
    return cached.computed


def vit(**options):
    torch.manual_seed(0)
    return build_network("timm/test_vit", False, 3, 32, options={"fc_norm": False, **options})


class Own(nn.Module):
    def __init__(self, pool=torch.mean, limit=1e6):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 3)
        self.pool, self.limit = pool, limit

    def forward(self, images):
        return self.head(self.pool(self.conv(images).clamp(max=self.limit), (2, 3)))


@pytest.mark.parametrize("option", [{"global_pool": "max"}, {"num_heads": 4}])
def test_an_option_that_changes_no_weight_has_its_own_rows(option):
    assert [computed(vit(**options)) for options in ({}, option, {}, option)] == [4, 4, 0, 0]


def test_a_users_code_and_settings_have_their_own_rows():
    networks = Own(), Own(pool=torch.amax), Own(limit=1e5), Own()
    assert list(map(computed, networks)) == [4, 4, 4, 0]


def test_precision_and_library_versions_have_their_own_rows(monkeypatch):
    assert computed(vit()) == 4
    with torch.autocast("cpu", torch.bfloat16):
        assert computed(vit()) == 4
    monkeypatch.setattr("timm.__version__", "0.0")
    assert computed(vit()) == 4
