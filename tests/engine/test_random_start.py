"""`finetune` holds back only the layers that start from trained weights."""

import dataclasses

import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from torch import nn

from classifiers.checkpoint import open_checkpoint
from classifiers.config import load_config
from classifiers.engine.setup.resolve import resolve
from classifiers.solver.build import build_optimizer


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())


def network(num_classes=10, loads=False):
    """A new stem, a body that may come with weights, a new neck and the head."""
    body = nn.Sequential(*(block(8, 8) for _ in range(4)))
    generator = torch.Generator().manual_seed(0)
    for value in body.state_dict().values() if loads else ():
        if value.is_floating_point():  # with the heavy tails that training leaves
            value.exponential_(generator=generator).square_()
    neck = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 16))
    return nn.Sequential(block(3, 8), body, neck, nn.Linear(16, num_classes))


def start(digits, inner, *keys, weights=None):
    """The model in training, and each parameter's rate over the head's."""
    cfg = load_config("finetune", [f"dataloader.train.dataset.root={digits}", *keys])
    cfg.model.model, cfg.dataloader.image_size = inner, 32
    cfg = resolve(cfg, weights).cfg
    model = instantiate(cfg.model)
    groups = build_optimizer(cfg.optimizer, model).param_groups
    rates = {p: group["lr"] / cfg.optimizer.lr for group in groups for p in group["params"]}
    return model.model, {name: rates.get(p, 0) for name, p in model.model.named_parameters()}


@pytest.mark.parametrize("is_lazy", [True, False])
def test_a_random_network_learns_everywhere_at_one_rate(digits, is_lazy):
    torch.manual_seed(0)
    model, rates = start(digits, L(network)() if is_lazy else network())
    assert set(rates.values()) == {1} and all(layer.training for layer in model.modules())


@pytest.mark.parametrize("is_lazy", [True, False])
def test_new_layers_around_trained_ones_learn_as_the_head_does(digits, is_lazy):
    torch.manual_seed(0)
    model, rates = start(digits, L(network)(loads=True) if is_lazy else network(loads=True))
    for name, rate in rates.items():
        assert rate <= 0.1 if name.startswith("1.") else rate == 1, name
    assert model[0][1].training and not model[1][0][1].training


def with_auxiliary_head():
    model = network(loads=True)
    model[3].aux_head = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 10))
    return model


def test_an_auxiliary_head_that_the_file_lacks_is_not_slowed(digits, tmp_path):
    torch.save(network(loads=True).state_dict(), file := tmp_path / "start.pth")
    _, rates = start(digits, L(with_auxiliary_head)(), weights=open_checkpoint(file))
    assert rates["3.aux_head.0.weight"] == 1 and rates["2.2.weight"] <= 0.1


def test_a_run_resumes_with_the_rates_that_it_began_with(run, digits):
    keys = ["model.model.name=smallresnet", "model.model.pretrained=false"]
    keys += ["dataloader.image_size=16", "train.max_iter=1"]
    run.config = "finetune"
    saved = open_checkpoint(run.train(*keys).folder / "model_final.pth")
    earlier = dataclasses.replace(saved.run, defaults=2, suggested={})
    cfg = load_config("finetune", [f"dataloader.train.dataset.root={digits}", *keys])
    for record, factor in ((saved.run, 1), (earlier, 0.1)):
        resumed = resolve(cfg, dataclasses.replace(saved, run=record), resume=True)
        assert resumed.cfg.optimizer.params.backbone_lr_factor == factor
