"""The optimizer that a GPU gets, on the CPU's fused kernel, against torch's plain one."""

from unittest import mock

import pytest
import torch
from detectron2.config import LazyCall as L

from classifiers.device import Device, Precision
from classifiers.solver.build import build_optimizer

GPU = Device(torch.device("cuda", 0))


def pair(dtype, **options):
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, **options}
    ours, plain = (torch.nn.ParameterList([torch.arange(3.0), torch.ones(2)]) for _ in range(2))
    optimizer = build_optimizer(L(torch.optim.SGD)(**settings), ours, Precision(GPU, dtype))
    return (ours, optimizer), (plain, torch.optim.SGD(plain, **settings))


@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"momentum": 0}, {"dampening": 0.5}])
def test_a_parameter_may_get_its_first_gradient_late(options):
    (ours, fused), (plain, _) = runs = pair(torch.bfloat16, **options)
    assert bool(fused.defaults["fused"]) == ("dampening" not in options)
    for weights, optimizer in runs:
        for used in ([0], [0], [0, 1], [1], [0, 1]):
            optimizer.zero_grad()
            sum(weights[index].square().sum() for index in used).backward()
            optimizer.step()
    torch.testing.assert_close(list(ours), list(plain))


def test_float16_never_reads_the_overflow_flag_and_survives_a_skipped_first_step(monkeypatch):
    def train(weights, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for factor in (float("inf"), 1, 1, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(sum(weight.square().sum() for weight in weights) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return list(weights)

    ours, plain = pair(torch.float16)
    expected = train(*plain)
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    with mock.patch.object(torch.Tensor, "item", side_effect=AssertionError("waited")):
        weights = train(*ours)
    monkeypatch.undo()
    torch.testing.assert_close(weights, expected)
