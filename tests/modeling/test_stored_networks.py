"""The network in a checkpoint cannot make a library open or download anything."""

import pytest
import torch

from classifiers.checkpoint import Network
from classifiers.modeling import build_network
from classifiers.modeling.networks import check_stored_network
from classifiers.utils.errors import UserError
from tests.helpers import HF_SETTINGS, refused, succeeds, write_hf_model
from tests.modeling.mock_hub import mock_hub  # noqa: F401

VIT = {"model_type": "vit", "num_labels": 3, **HF_SETTINGS["vit"]}


@pytest.fixture
def hub(request):
    return request.getfixturevalue("mock_hub")


def build_stored(network):
    with torch.device("meta"):
        return build_network(**vars(check_stored_network(network)))


@pytest.mark.parametrize(
    "network",
    [
        Network("resnet18", options={"weights": "DEFAULT"}),
        Network("resnet18", options={"pretrained": True}),
        Network("timm/resnet18", options={"checkpoint_path": "weights.pth"}),
        Network("timm/resnet18", options={"pretrained_cfg": {"hf_hub_id": "someone/model"}}),
        Network("timm/resnet18", options={"pretrained_cfg_overlay": {"file": "weights.pth"}}),
        Network("timm/resnet18", options={"cache_dir": "folder"}),
        Network("timm/resnet18", options={"pruned": True}),
        Network("timm/resnet18", options={"features_only": True, "feature_cls": "fx"}),
        Network("timm/resnet18", options={"act_layer": "os.mkdir"}),
        Network("timm/resnet18", architecture=VIT),
        Network("timm/hf-hub:someone/model"),
        Network("timm/hf_hub:someone/model"),
        Network("timm/local-dir:folder"),
        Network("hf/someone/model"),
        Network("hf/someone/model", options={"architecture": {}}, architecture=VIT),
        Network("hf/someone/model", options={"use_pretrained_backbone": True}, architecture=VIT),
        Network("hf/someone/model", options={"attn_implementation": "a/b"}, architecture=VIT),
        Network("hf/someone/model", options={"trust_remote_code": True}, architecture=VIT),
        Network("hf/someone/model", architecture={"model_type": "detr", "backbone": "a/b"}),
        Network("hf/someone/model", architecture=VIT | {"num_labels": 10**10}),
        Network("hf/someone/model", num_classes=10**10, architecture=VIT),
    ],
    ids=str,
)
def test_a_network_that_would_load_something_is_refused(network, hub):
    with pytest.raises(UserError):
        build_stored(network)
    assert hub.requests == []


def test_the_parts_of_a_model_name_no_kernel_or_backbone(hub):
    foreign = {"attn_implementation": "a/b", "_attn_implementation": "a/b", "backbone": "a/b"}
    part = HF_SETTINGS["vit"] | foreign
    architecture = {"model_type": "clip", "num_labels": 3, "vision_config": part}
    network = build_stored(Network("hf/a/b", None, None, {"vision_config": part}, architecture))
    assert network.config.vision_config._attn_implementation == "sdpa"
    assert hub.requests == []


@pytest.mark.parametrize(
    "network",
    [
        Network("smallresnet", options={"width": 8}),
        Network("mobilenet_v2", options={"width_mult": 0.5, "dropout": 0.1}),
        Network("timm/resnet18", options={"drop_path_rate": 0.1, "global_pool": "max"}),
        Network("timm/test_vit", options={"img_size": 64, "in_chans": 1, "weight_init": "jax"}),
        Network("timm/swinv2_tiny_window8_256", options={"pretrained_window_sizes": [8] * 4}),
        Network("hf/someone/model", options={"hidden_dropout_prob": 0.1}, architecture=VIT),
    ],
    ids=lambda network: network.name,
)
def test_ordinary_options_are_kept(network, hub):
    assert check_stored_network(network) == network
    assert isinstance(build_stored(network), torch.nn.Module)
    assert hub.requests == []


def test_the_device_of_the_training_machine_is_dropped():
    network = Network("timm/resnet18", options={"device": "cuda:7", "drop_rate": 0.1})
    assert check_stored_network(network).options == {"drop_rate": 0.1}


def test_no_command_looks_up_the_name_in_a_checkpoint(run, digits, hub, tmp_path):
    run.config = "finetune"
    run.train(f"model.model.name={write_hf_model(tmp_path / 'model')}", "train.max_iter=1")
    content, file = run.checkpoint(), tmp_path / "received.pth"
    content["network"]["name"] = "hf/someone/model"
    torch.save(content, file)
    succeeds("predict", file, digits / "val/0")
    tuned = run.sibling("tuned").train(f"train.init_checkpoint={file}", "train.max_iter=1")
    assert tuned.checkpoint()["network"]["name"] == "hf/someone/model"

    del content["network"]["architecture"]
    torch.save(content, file)
    scoring = run.sibling("scored").arguments("--eval-only", f"train.init_checkpoint={file}")
    tuning = run.sibling("refused").arguments(f"train.init_checkpoint={file}")
    for arguments in (("predict", file, digits / "val/0"), ("train", *scoring), ("train", *tuning)):
        assert "missing or damaged" in refused(*arguments)
    assert hub.requests == []
