"""Finds the randomly initialised parameters, which need a higher rate than pretrained ones."""

import math
from collections.abc import Callable

import torch
from torch import nn

from classifiers.modeling.providers.generic import weight_layers

_DEVIATIONS = 4  # standard deviations by which a statistic of random weights may be off


def random_parameters(build_network: Callable[[], nn.Module]) -> list[str]:
    """Returns the names of the randomly initialised parameters of a custom network.

    Such a network may load pretrained weights for some layers itself. It is built twice with
    different seeds, and the parameters that differ are random. That test fails for layers that were
    built beforehand and for networks that set their own seed, so those are judged by the statistics
    of their values.
    """
    network, other = (_with_seed(build_network, seed) for seed in (0, 1))
    parameters, others = dict(network.named_parameters()), dict(other.named_parameters())
    lazy = {name for name, value in parameters.items() if nn.parameter.is_lazy(value)}
    initialised = {name: value.detach() for name, value in parameters.items() if name not in lazy}
    randomised = {
        n for n, value in initialised.items() if n not in others or not value.equal(others[n])
    }
    undecided = {n for n in initialised if not randomised or parameters[n] is others.get(n)}
    for prefix, layer in weight_layers(network).items():
        if f"{prefix}.weight" in undecided and _looks_random(initialised[f"{prefix}.weight"]):
            randomised |= {name for name, _ in layer.named_parameters(prefix, recurse=False)}
    # Biases and scales start as constants. One that is still constant has not been trained.
    constant = {
        n for n, v in initialised.items() if v.numel() > 1 and bool((v == v.flatten()[0]).all())
    }
    random_names = lazy | randomised | constant
    return [name for name in parameters if name in random_names]


def _with_seed(build_network: Callable[[], nn.Module], seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build_network()


def _looks_random(weight: torch.Tensor) -> bool:
    """Returns whether the values look like independent draws from an initialiser.

    Initialisers use a uniform or a normal distribution. Trained weights have heavier tails, rows
    and columns of unequal magnitude, and correlated neighbours.
    """
    values = weight.flatten(1).float().cpu()
    values = values / values.square().mean().sqrt()
    count, squares = values.numel(), values.square()
    kurtosis = float(squares.square().mean())
    if not kurtosis <= 3 + _DEVIATIONS * math.sqrt(24 / count):
        return False
    for dim, length in enumerate(values.shape):
        expected, samples = (kurtosis - 1) / length, count / length
        spread = float(squares.mean(dim).var(correction=0))
        if spread > expected * (1 + _DEVIATIONS * math.sqrt(2 / samples)):
            return False
    neighbours = float((values[:, 1:] * values[:, :-1]).sum()) / math.sqrt(count)
    return abs(neighbours) <= _DEVIATIONS
