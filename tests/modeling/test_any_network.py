"""Networks, losses and weight files as other people write them."""

import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm.optim
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.vision_transformer import VisionTransformer

from classifiers import ClassificationNet
from classifiers.checkpoint import read_checkpoint
from classifiers.modeling import build_network
from classifiers.modeling.weights import head_names, load_weights
from classifiers.solver import parameter_groups
from classifiers.utils.errors import UserError
from tests.parts import HeadFirst, tiny_net

IMAGES, LABELS = torch.randn(4, 3, 16, 16), torch.tensor([0, 1, 2, 1])


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.fc, self.aux_head, self.wrap = nn.Linear(3, 3), nn.Linear(3, 3), wrap

    def forward(self, images):
        return self.wrap(self.fc(images.mean((2, 3))), self.aux_head(images.amax((2, 3))))


@pytest.mark.parametrize(
    "wrap, aux_weight",
    [
        (lambda logits, aux: (logits, aux), 0.4),
        (lambda logits, aux: [logits, None, aux[:, :2]], 0),
        (lambda logits, aux: SimpleNamespace(logits=logits, hidden=aux), 0),
        (lambda logits, aux: {"logits": logits, "aux_logits": aux}, 0.4),
    ],
)
def test_logits_inside_something_else(wrap, aux_weight):
    net = ClassificationNet(network := Returning(wrap))
    logits, aux = network.fc(IMAGES.mean((2, 3))), network.aux_head(IMAGES.amax((2, 3)))
    expected = F.cross_entropy(logits, LABELS) + aux_weight * F.cross_entropy(aux, LABELS)
    torch.testing.assert_close(net((IMAGES, LABELS)), expected)
    torch.testing.assert_close(net.eval()((IMAGES, LABELS)), logits)
    assert head_names(net) == ["model.fc", "model.aux_head"]


def test_an_output_without_logits_is_explained():
    with pytest.raises(UserError, match="dict with no logits"):
        ClassificationNet(Returning(lambda logits, aux: {"out": logits}))((IMAGES, LABELS))


def test_the_head_is_the_layer_that_runs_last_unless_it_is_named():
    def trained(**arguments):
        net = ClassificationNet(HeadFirst(3), freeze_backbone=True, **arguments)
        return {name.split(".")[1] for name, p in net.named_parameters() if p.requires_grad}

    assert trained(image_size=16) == {"head"}
    assert trained(head="body") == {"body"}
    with pytest.raises(UserError, match="Did you mean head"):
        trained(head="heads")


def test_a_loss_that_takes_only_class_numbers_works_with_mixup():
    network = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    own = ClassificationNet(network, mixup=1.0, loss=lambda x, y: F.nll_loss(x.log_softmax(1), y))
    losses = []
    for net in (own, ClassificationNet(network, mixup=1.0)):
        torch.manual_seed(0)
        losses.append(net((IMAGES, LABELS)))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("weights", [[0, 0, 0], [1, -1, 1], [1, float("nan"), 1]])
def test_class_weights_that_cannot_train_are_refused(weights):
    with pytest.raises(UserError, match="class_weights"):
        ClassificationNet(tiny_net(3), class_weights=weights)


def torchvision_vit(size):
    return VisionTransformer(size, 16, 1, 2, 8, 8)


def timm_vit(size):
    return build_network("timm/test_vit", image_size=size)


@pytest.mark.parametrize(
    "make, exempt",
    [
        (timm_vit, {"pos_embed", "cls_token"}),
        (torchvision_vit, {"encoder.pos_embedding", "class_token"}),
        (lambda size: nn.Sequential(timm_vit(size)), {"0.pos_embed", "0.cls_token"}),
    ],
)
def test_what_a_network_exempts_is_not_decayed(make, exempt):
    net = ClassificationNet(make(32))
    before = {name: p.data.fill_(1).clone() for name, p in net.model.named_parameters()}
    optimizer = torch.optim.AdamW(parameter_groups(net, 1.0, 0.5), 1.0, weight_decay=0.1)
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert {n for n, p in net.model.named_parameters() if torch.equal(p, before[n])} == exempt


def test_layer_decay_is_timms():
    network = timm_vit(32)
    theirs = timm.optim.param_groups_layer_decay(network, layer_decay=0.5)
    ours = parameter_groups(ClassificationNet(network), 1.0, layer_decay=0.5)
    assert {p: group["lr"] for group in ours for p in group["params"]} == {
        p: group["lr_scale"] for group in theirs for p in group["params"]
    }


def test_layer_decay_goes_by_blocks_in_any_network():
    network = build_network("resnet18")
    groups = parameter_groups(network, 1.0, layer_decay=0.5)
    rates = {p: group["lr"] for group in groups for p in group["params"]}
    layers = network.fc, network.layer4[1].conv2, network.layer4[1].bn1, network.layer4[0].conv1
    assert [rates[layer.weight] for layer in (*layers, network.conv1)] == [
        1,
        0.5,
        0.5,
        0.25,
        0.5**9,
    ]


@pytest.mark.parametrize(
    "make, key", [(timm_vit, "pos_embed"), (torchvision_vit, "encoder.pos_embedding")]
)
def test_position_embeddings_are_resampled(make, key):
    small, large = make(32).state_dict(), ClassificationNet(make(64))
    small[key][0, 1:] = torch.tensor([0.0, 0, 1, 1])[:, None]  # the lower half of a 2 x 2 grid
    load_weights(large, small, "a file")
    tokens = large.model.state_dict()[key][0]
    rows = tokens[1:, 0].view(4, 4)
    assert torch.equal(tokens[0], small[key][0, 0])
    assert (rows.diff(dim=0) > 0).all() and rows.diff(dim=1).abs().max() < 1e-5
    with pytest.raises(UserError, match="of another shape"):
        load_weights(large, small, "a file", resample=False)


def test_a_size_that_a_vit_cannot_have_is_refused():
    with pytest.raises(UserError, match=r"vit_b_32 does not take dataloader\.image_size=100"):
        build_network("vit_b_32", image_size=100)


def under(prefix, state):
    return {prefix + key: weight for key, weight in state.items()}


FILES = {
    "timm's trainer": lambda state: {
        "state_dict": state,
        "args": argparse.Namespace(lr=0.1, output=Path("out")),
        "metric": np.float64(75.5),
        "history": np.arange(3),
    },
    "Lightning": lambda state: {
        "state_dict": under("net.", state) | {"criterion.weight": torch.ones(10)}
    },
    "Lightning, nested and with EMA": lambda state: {
        "state_dict": under("ema.module.", tiny_net().state_dict())
        | under("system.backbone.", state)
        | {"loss_fn.alpha": torch.ones(1)}
    },
    "a loss beside the layers": lambda state: state | {"loss.weight": torch.ones(10)},
}


@pytest.mark.parametrize("kind", FILES)
def test_files_of_other_trainers(kind, tmp_path):
    state, model = tiny_net().state_dict(), ClassificationNet(tiny_net())
    torch.save(FILES[kind](state), tmp_path / "last.ckpt")
    load_weights(model, read_checkpoint(tmp_path / "last.ckpt")["model"], "a file")
    torch.testing.assert_close(model.model.state_dict(), state)


def test_a_file_with_two_networks_is_not_guessed_at():
    both = under("student.", tiny_net().state_dict()) | under("teacher.", tiny_net().state_dict())
    with pytest.raises(UserError, match=r"student\., teacher\."):
        load_weights(tiny_net(), both, "a file")


def test_a_head_whose_weight_is_used_without_a_call():
    class Cosine(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.conv = nn.Linear(4, 3), nn.Conv2d(3, 4, 3)

        def forward(self, images):
            return F.linear(self.conv(images).mean((2, 3)), F.normalize(self.fc.weight))

    assert head_names(Cosine()) == ["fc"]


def test_only_the_rows_of_classes_are_moved_in_each_head():
    def make(classes):
        head = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, classes))
        return nn.ModuleDict({"head": head, "aux_head": nn.Linear(8, classes)})

    old, rows = make(6), {0: 3, 1: 5}
    for head, moved in (("head", "head.2"), (None, "aux_head")):
        load_weights(
            net := ClassificationNet(make(3), head=head),
            old.state_dict(),
            "a file",
            "new",
            kept_rows=rows,
        )
        theirs, ours = (network.get_submodule(moved).weight for network in (old, net.model))
        torch.testing.assert_close(ours, torch.stack([theirs[3], theirs[5], theirs.mean(0)]))
        assert torch.equal(net.model.head[0].weight, old.head[0].weight)
