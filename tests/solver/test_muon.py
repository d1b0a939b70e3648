"""Muon and the whitening network, against linear algebra and PyTorch's SGD."""

import copy

import torch

from classifiers.modeling.small import WhitenedNet
from classifiers.solver.muon import Muon, orthogonalise


def test_an_update_keeps_its_directions_and_gets_even_singular_values():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(8, 36), full_matrices=False)
    update = (left * torch.logspace(0, -1.3, 8)) @ right
    core = left.T @ orthogonalise(update.view(8, 4, 3, 3)).flatten(1) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert core.diag().min() > 0.6 and core.diag().max() < 1.3


def test_other_parameters_follow_sgd_with_nesterov_momentum():
    torch.manual_seed(0)
    ours, inputs = torch.nn.Linear(5, 3), torch.randn(7, 5)
    theirs = copy.deepcopy(ours)
    muon = Muon(ours.parameters(), lr=0.05, momentum=0.8, sgd_lr_factor=2, weight_decay=0.01)
    sgd = torch.optim.SGD(theirs.parameters(), 0.1, 0.8, weight_decay=0.01, nesterov=True)
    for layer, optimizer in [(ours, muon), (theirs, sgd)] * 4:
        optimizer.zero_grad()
        layer(inputs).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_whitening_filters_are_orthogonal_and_lose_nothing():
    filters = WhitenedNet(10).whitening.flatten(1)
    gram = filters[:12] @ filters[:12].T
    torch.testing.assert_close(gram, gram.diag().diag(), atol=1e-4, rtol=0)
    assert gram.diag().min() > 0 and filters[12:].equal(-filters[:12])


def test_the_cifar10_recipe_learns_the_digits(run):
    run.config = "cifar10"
    keys = ["model.model.options.width=8", "dataloader.train.total_batch_size=16", "train.seed=0"]
    run.train(*keys, "train.epochs=6", "dataloader.train.dataset.transform.flip=0")
    assert run.scores["accuracy"] > 0.6
