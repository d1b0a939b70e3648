import urllib.error

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from classifiers import ClassificationNet
from classifiers.checkpoint import read_checkpoint
from classifiers.modeling import ToyNet, build_network
from classifiers.modeling.networks import pretrained_classes
from classifiers.modeling.weights import head_names, load_weights
from classifiers.utils.errors import UserError
from tests.helpers import published_preprocessing
from tests.parts import tiny_net


@pytest.mark.parametrize(
    "name, size, head",
    [
        ("resnet18", 32, ["fc"]),
        ("squeezenet1_1", 48, ["classifier.1"]),
        ("googlenet", 32, ["fc"]),
        ("mobilenet_v3_small", 32, ["classifier.3"]),
        ("timm/test_vit.r160_in1k", 32, ["head"]),
        ("timm/test_convnext", 32, ["head.fc"]),
        ("timm/deit_tiny_distilled_patch16_224", 32, ["head", "head_dist"]),
    ],
)
def test_networks_by_name(name, size, head):
    network = build_network(name, num_classes=3, image_size=size, zero_init_residual=True)
    assert network(torch.zeros(2, 3, size, size)).shape == (2, 3)
    assert head_names(network) == head


def test_toynet():
    net = ToyNet(5)
    shapes = [tuple(p.shape) for name, p in net.named_parameters() if "weight" in name]
    assert shapes == [
        (6, 3, 5, 5),
        (16, 6, 5, 5),
        (64, 16, 3, 3),
        (256, 64, 3, 3),
        (2048, 30976),
        (512, 2048),
        (128, 512),
        (5, 128),
    ]
    for size in (8, 51, 52, 100, 224):
        assert net(torch.zeros(1, 3, size, size)).shape == (1, 5)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"name": "resnet5O"}, "Did you mean resnet50?"),
        ({"name": "timm/resnet18.a1_in1"}, "Did you mean timm/resnet18.a1_in1k?"),
        ({"name": "timm/hf-hub:someone/something"}, "timm has no network"),
        ({"name": "resnet18", "pretrained": "V9"}, "IMAGENET1K_V1"),
        ({"name": "toynet", "pretrained": True}, "pretrained=false"),
        ({"name": "toynet", "options": {"depth": 3}}, "does not take"),
        ({"name": "timm/resnet18", "options": {"checkpoint_path": "x"}}, "not allowed"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError) as error:
        build_network(**arguments)
    assert message in str(error.value)


def test_torchvisions_weights_load_with_only_the_head_replaced(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = torchvision.models.resnet18().state_dict()
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(published, cache / torchvision.models.ResNet18_Weights.DEFAULT.url.split("/")[-1])
    torch.testing.assert_close(build_network("resnet18", True).state_dict(), published)
    caplog.set_level("INFO")
    state = build_network("resnet18", "IMAGENET1K_V1", num_classes=7).state_dict()
    assert [key for key in state if not torch.equal(state[key], published[key])] == [
        "fc.weight",
        "fc.bias",
    ]
    assert "head replaced" in caplog.text


@pytest.mark.parametrize(
    "name, shown", [("resnet18", "ResNet18_Weights.IMAGENET1K_V1"), ("timm/resnet18.a1_in1k",) * 2]
)
def test_a_failed_download_names_the_weights_and_the_way_out(name, shown, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    with pytest.raises(UserError, match=rf"(?s){shown}.*train.init_checkpoint=FILE"):
        build_network(name, True)


def test_preprocessing_comes_with_the_weights():
    ours = published_preprocessing("timm/resnet50.a1_in1k", True)
    assert (ours["image_size"], ours["crop_ratio"], ours["interpolation"]) == (224, 0.95, "bicubic")
    assert published_preprocessing("resnet50", "IMAGENET1K_V2")["crop_ratio"] == 224 / 232
    assert published_preprocessing("timm/vit_base_patch16_224", True)["mean"] == [0.5] * 3
    assert published_preprocessing("resnet50", False) == {}
    wnids = pretrained_classes("resnet50", True)
    assert len(wnids) == 1000 and wnids == sorted(wnids) and wnids[0] == "n01440764"


def test_inceptions_mean_and_std_stand_for_its_input_transform():
    ours = ClassificationNet(
        torch.nn.Identity(),
        **{k: published_preprocessing("googlenet", True)[k] for k in ("mean", "std")},
    )
    images = torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8)
    theirs = torchvision.models.GoogLeNet(
        transform_input=True, aux_logits=False, init_weights=False
    )
    expected = theirs._transform_input(ClassificationNet(torch.nn.Identity()).normalize(images))
    torch.testing.assert_close(ours.normalize(images), expected)


def prefixed(prefix):
    return lambda state, path: torch.save({prefix + key: w for key, w in state.items()}, path)


@pytest.mark.parametrize(
    "save",
    [
        *map(
            prefixed, ["", "module.", "_orig_mod.", "module._orig_mod.", "model.", "module.model."]
        ),
        save_file,
        lambda state, path: torch.save(
            {"model_state_dict": state, "optimizer_state_dict": {}}, path
        ),
        lambda state, path: torch.save({"state_dict": state, "epoch": 3}, path),
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    ],
)
def test_weight_files_as_others_save_them(save, tmp_path):
    state, model = tiny_net().state_dict(), ClassificationNet(tiny_net())
    save(state, tmp_path / "weights")
    load_weights(model, read_checkpoint(tmp_path / "weights")["model"], "a file")
    torch.testing.assert_close(model.model.state_dict(), state)


def test_a_network_that_needs_its_version_loads():
    state, network = dict(build_network("mnasnet0_5").state_dict()), build_network("mnasnet0_5")
    load_weights(network, state, "a file")
    torch.testing.assert_close(dict(network.state_dict()), state)
