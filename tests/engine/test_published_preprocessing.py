"""A run starts only with its processor's preprocessing, or with what the user has stated."""

import json

import pytest
import transformers

from classifiers.config import load_config
from classifiers.engine.setup.resolve import resolve
from classifiers.modeling import build_network
from classifiers.utils.errors import UserError
from tests.helpers import write, write_hf_model

SCALE = ("model.mean=0.4", "model.std=0.2")
GEOMETRY = ("dataloader.image_size=32", "dataloader.squash=true")


@pytest.fixture
def preprocessing(digits, tmp_path):
    name = write_hf_model(tmp_path, has_processor=False)

    def resolved(*keys):
        keys = [f"dataloader.train.dataset.root={digits}", f"model.model.name={name}", *keys]
        return resolve(load_config("finetune", keys)).card.preprocessing

    return resolved


def test_without_a_processor_the_normalisation_must_be_stated(preprocessing):
    for keys in ((), SCALE[:1]):
        with pytest.raises(UserError, match=r"no preprocessor_config.json.*model.mean.*model.std"):
            preprocessing(*keys)
    assert list(preprocessing(*SCALE).mean) == [0.4] * 3
    assert preprocessing("model.model.pretrained=false").image_size == 32


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("TextNet", dict(size={"shortest_edge": 32})),  # which keeps each image's shape
        ("Donut", dict(size={"height": 48, "width": 32}, do_align_long_axis=True)),
        ("ViT", dict(do_resize=False)),
        ("ViT", dict(size=32, do_pad=True, pad_size={"height": 48, "width": 48})),
        ("Bit", dict(size={"shortest_edge": 100_000}, crop_size=32)),
    ],
)
def test_a_geometry_that_we_lack_must_be_replaced(preprocessing, tmp_path, kind, settings):
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"dataloader.image_size.*dataloader.squash"):
        preprocessing()
    assert preprocessing(*GEOMETRY, *SCALE).squash


def test_a_channel_order_that_the_network_does_not_follow_is_refused(preprocessing, tmp_path):
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot be reproduced"):
        preprocessing()


def test_a_processor_that_is_never_constructed_is_not_trusted(preprocessing, tmp_path):
    settings = {"image_processor_type": "DPTImageProcessor", "keep_aspect_ratio": True}
    write(tmp_path / "preprocessor_config.json", json.dumps(settings))
    with pytest.raises(UserError, match="cannot be reproduced"):
        preprocessing()


@pytest.mark.parametrize("kind", ["Levit", "Donut", "PoolFormer", "ConvNext"])
def test_a_processor_that_we_match_needs_no_key(preprocessing, tmp_path, kind):
    size = {"height": 64, "width": 64} if kind == "Donut" else {"shortest_edge": 64}
    crop = {"crop_size": 64} if kind in ("Levit", "PoolFormer") else {}
    getattr(transformers, f"{kind}ImageProcessor")(size=size, **crop).save_pretrained(tmp_path)
    assert preprocessing().image_size == 64


@pytest.mark.parametrize("name", ["timm/resnet18", "hf/facebook/dinov2-small"])
def test_other_weights_are_not_loaded_in_place_of_those_asked_for(name):
    with pytest.raises(UserError, match=r"train\.init_checkpoint=FILE"):
        build_network(name, "my_weights.pth")
