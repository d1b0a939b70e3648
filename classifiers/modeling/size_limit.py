"""Stops a checkpoint's card from building a network that is far larger than its weights."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from classifiers.checkpoint import Checkpoint
from classifiers.utils.errors import require

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
# The following limits are numbers of tensor elements.
_SPARE = 100_000_000  # for buffers, a head that is replaced, and what initialisation throws away
_PER_NEW_CLASS = 10_000
_PER_TENSOR = 5_000  # the minimum charged for a tensor, which limits the number of layers


class _SizeLimit(TorchFunctionMode):
    """Counts the tensors that a constructor asks for, before they take any memory."""

    def __init__(self, elements: int, message: str) -> None:
        super().__init__()
        self.remaining, self.message = elements, message

    def __torch_function__(
        self, function: Callable, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.linspace:  # networks use it to make one drop rate for each layer
            self._count(args[2:3] or [kwargs.get("steps")])
        elif function in _FACTORIES:
            is_shape_tuple = args and isinstance(args[0], Sequence)
            self._count(args[0] if is_shape_tuple else args or kwargs.get("size", ()))
        return function(*args, **kwargs)

    def _count(self, shape: Sequence[Any]) -> None:
        elements = math.prod(side for side in shape if isinstance(side, int))
        self.remaining -= max(elements, _PER_TENSOR)
        require(self.remaining >= 0, self.message)


def size_limit(
    weights: Checkpoint | None, name: str | None, new_classes: int = 0
) -> contextlib.AbstractContextManager:
    """Returns a context that limits the memory used to build the network called `name`.

    The limit applies only if `name` is the network that the checkpoint describes.

    Args:
        new_classes: the number of classes of a new head, which the checkpoint does not contain.
    """
    if not (weights and weights.card and weights.card.network):
        return contextlib.nullcontext()
    if weights.card.network.name != name:
        return contextlib.nullcontext()
    # Measure storage rather than shapes, since an expanded tensor can claim any shape.
    storages = [
        value.untyped_storage() for value in weights.model.values() if torch.is_tensor(value)
    ]
    stored_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return _SizeLimit(
        _SPARE + stored_bytes + new_classes * _PER_NEW_CLASS,
        f"The weights in {weights.origin} do not fit the model, which would be far larger than "
        f"they are. The file is damaged, or its {name} had other model.model.options.",
    )
