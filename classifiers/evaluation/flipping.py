"""Flip averaging at test time."""

from typing import Any

import torch
from torch import nn

from classifiers.data.batch import Batch


class FlipAveraged(nn.Module):
    """The mean of `model`'s logits for each image and for its left-right mirror image.

    Like `model` in evaluation, it takes `(images, labels)`. It costs two passes.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, inputs: Any) -> torch.Tensor:
        images, labels = inputs
        mirrored: Any = (images.flip(-1), labels)
        if isinstance(inputs, Batch):
            mirrored = Batch(mirrored, inputs.indices, inputs.seeds, None, inputs.dataset)
        half = self.model(inputs).float() / 2  # a compiled model may reuse its output's memory
        return half + self.model(mirrored).float() / 2
