"""Test-time augmentation that averages over each image and its mirror image."""

from typing import Any

import torch
from torch import nn

from classifiers.data.loading.batch import Batch


class FlipAveraged(nn.Module):
    """Averages `model`'s logits for each image and for its left-right mirror image.

    It takes `(images, labels)`, as `model` does in evaluation, and costs two forward passes.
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
