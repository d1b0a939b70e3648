"""`Muon`, an optimizer that trains a small convolutional network in few epochs."""

from collections.abc import Callable
from typing import Any

import torch

from classifiers.utils.errors import require

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the coefficients that Jordan et al. published
_ITERATIONS = 3


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for convolutions, and SGD with Nesterov momentum for the rest.

    Muon replaces a convolution's update by the nearest orthogonal matrix, so that every direction
    is learnt equally fast. As in airbench, the convolution's weights are rescaled to a fixed norm
    before each step, in place of weight decay. Each convolution must therefore be followed by a
    normalisation layer. `torch.optim.Muon` does not take convolutions.

    Args:
        lr: the learning rate of the convolutions.
        sgd_lr_factor: the learning rate of all other parameters, as a multiple of `lr`.
        weight_decay: that of the other parameters.

    Raises:
        UserError: if a setting is negative.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 0.1,
        momentum: float = 0.85,
        sgd_lr_factor: float = 2.0,
        weight_decay: float = 5e-4,
    ) -> None:
        settings = dict(
            lr=lr, momentum=momentum, sgd_lr_factor=sgd_lr_factor, weight_decay=weight_decay
        )
        for name, value in settings.items():
            require(value >= 0, f"optimizer.{name} must not be negative, but is {value}.")
        super().__init__(params, settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (p for p in group["params"] if p.grad is not None):
                    self._update(weight, group)
        return loss

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        if weight.dim() != 4:
            gradient = weight.grad.add(weight, alpha=group["weight_decay"])
            update = self._with_momentum(weight, gradient, group["momentum"])
            weight.sub_(update, alpha=group["lr"] * group["sgd_lr_factor"])
            return
        update = orthogonalise(self._with_momentum(weight, weight.grad, group["momentum"]))
        if group["lr"]:  # a step with no rate must leave the weights as they are
            weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
            weight.sub_(update, alpha=group["lr"])

    def _with_momentum(self, weight: Any, gradient: torch.Tensor, momentum: float) -> torch.Tensor:
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return gradient.add(state["momentum_buffer"].mul_(momentum).add_(gradient), alpha=momentum)


def orthogonalise(update: torch.Tensor) -> torch.Tensor:
    """Moves the singular values of a convolution's update towards 1, and keeps its directions."""
    a, b, c = _NEWTON_SCHULZ
    matrix = update.flatten(1) / (update.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix.view(update.shape)
