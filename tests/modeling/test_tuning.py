"""What is done for speed changes no result."""

import copy

import pytest
import torch
from torch import nn

from classifiers import ClassificationNet
from classifiers.modeling import build_network
from classifiers.modeling.batch_norm_folding import fold_frozen_batch_norm
from classifiers.solver import parameter_groups

IMAGES, LABELS = torch.randn(4, 3, 32, 32, dtype=torch.double), torch.tensor([0, 1, 2, 1])


def with_statistics(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.5, 1)
    return ClassificationNet(network, freeze_batch_norm=True).double()


@pytest.mark.parametrize("name, layers", [("resnet18", 20), ("shufflenet_v2_x0_5", 56)])
def test_folding_keeps_the_gradients_and_the_names(name, layers):
    plain = with_statistics(build_network(name, num_classes=3))
    folded = copy.deepcopy(plain)
    assert fold_frozen_batch_norm(folded.model, IMAGES) == layers
    torch.testing.assert_close(folded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    with torch.profiler.profile(acc_events=True) as profile:
        (folded := copy.deepcopy(folded))((IMAGES, LABELS)).backward()
    assert not [event for event in profile.key_averages() if "batch_norm" in event.key]
    plain((IMAGES, LABELS)).backward()
    for ours, theirs in zip(folded.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-6)
    assert torch.equal(folded.eval()((IMAGES, None)), plain.eval()((IMAGES, None)))


def test_an_output_that_is_used_twice_is_not_folded():
    class Shortcut(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)

        def forward(self, images):
            return (self.norm(maps := self.conv(images)) + maps).mean((2, 3))

    net = with_statistics(Shortcut())
    before = net((IMAGES, LABELS))
    assert fold_frozen_batch_norm(net.model, IMAGES) == 0 and net((IMAGES, LABELS)) == before


def test_layers_whose_rate_is_next_to_nothing_are_frozen():
    net = nn.Sequential(*(nn.Linear(1, 1) for _ in range(5)))
    groups = parameter_groups(net, 1.0, 0.1, depth_decay=0.25, freeze_below=0.02)
    assert [group["lr"] for group in groups] == [1, 0.1, 0.025, 0.00625]
    assert [layer.weight.requires_grad for layer in net] == [False, True, True, True, True]


def test_only_a_known_network_goes_channels_last_on_a_cpu(run, trained):
    assert trained.checkpoint()["channels_last"]
    assert not run.train("train.max_iter=1").checkpoint()["channels_last"]
