"""The model that detectron2's engine sees: a batch in, a loss or logits out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from classifiers.device import BufferPool
from classifiers.errors import require
from classifiers.modeling.batch_transforms import erase, mix
from classifiers.modeling.weights import head_names

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_floats = BufferPool(spare=1)


class Normalize(nn.Module):
    """From uint8 to normalised floats. Float input counts as normalised already."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(
        self,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
    ) -> None:
        super().__init__()
        self.mean = _per_channel("mean", IMAGENET_MEAN if mean is None else mean)
        self.std = _per_channel("std", IMAGENET_STD if std is None else std)
        require(min(self.std) > 0, f"std must be positive, not {std}.")
        centre, spread = torch.tensor([self.mean, self.std]).view(2, 3, 1, 1)
        self.register_buffer("scale", 1 / (255 * spread), persistent=False)
        self.register_buffer("shift", -centre / spread, persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype != torch.uint8:
            return images
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not traced and images.is_cpu and images.is_contiguous() and images.numel():
            floats = _floats.take(images.shape, self.scale.dtype).copy_(images)
        else:
            floats = images.to(self.scale.dtype)
        return floats.mul_(self.scale).add_(self.shift)


def _per_channel(name: str, value: Sequence[float] | float) -> list[float]:
    values = [float(value)] * 3 if isinstance(value, int | float) else list(map(float, value))
    require(
        len(values) == 3 and max(values) <= 1,
        f"{name} must be one number or three, on a scale of 0 to 1, not {value}.",
    )
    return values


class ClassificationNet(nn.Module):
    """Takes one `(images, labels)` pair. Returns the loss when training, and logits otherwise.

    Args:
        mean, std: for uint8 images, on a scale of 0 to 1. By default, ImageNet's.
        class_weights: a weight in the loss for each class, or `balanced` for the engine to work
            them out from the training labels.
        erasing: probability of blanking a random rectangle of each image.
        mixup, cutmix: the alpha of each, or 0. With both, each batch gets one of them.
        freeze_backbone: train only the head. Implies `freeze_batch_norm`.
        freeze_batch_norm: keep the BatchNorm statistics that came with the weights. The engine
            turns it off if none came.
    """

    class_weights: torch.Tensor | None

    def __init__(
        self,
        model: nn.Module,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | str | None = None,
        erasing: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        freeze_backbone: bool = False,
        freeze_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        for name, value in (("label_smoothing", label_smoothing), ("erasing", erasing)):
            require(0 <= value <= 1, f"{name} must be from 0 to 1, not {value}.")
        require(min(mixup, cutmix) >= 0, "mixup and cutmix must not be negative.")
        require(
            not isinstance(class_weights, str),
            f"class_weights must be a list of numbers or, in a config, `balanced`; "
            f"not {class_weights!r}.",
        )
        self.model, self.normalize = model, Normalize(mean, std)
        self.label_smoothing, self.erasing = label_smoothing, erasing
        self.mixup, self.cutmix = mixup, cutmix
        self.freeze_backbone, self.freeze_batch_norm = freeze_backbone, freeze_batch_norm
        weights = None if class_weights is None else torch.tensor(list(class_weights)).float()
        self.register_buffer("class_weights", weights, persistent=False)
        if freeze_backbone:
            model.requires_grad_(False)
            for name in head_names(model):
                model.get_submodule(name).requires_grad_(True)
        if (first := next(model.parameters(), None)) is not None:
            self.to(first.device)
        self.train()

    @property
    def device(self) -> torch.device:
        return self.normalize.scale.device

    def train(self, mode: bool = True) -> "ClassificationNet":
        super().train(mode)
        if self.freeze_backbone or self.freeze_batch_norm:
            for module in self.model.modules():
                if getattr(module, "track_running_stats", False):
                    module.eval()
        return self

    def forward(self, inputs: Any) -> torch.Tensor:
        images, labels = inputs
        images = images.to(self.device, non_blocking=self.device.type == "cuda")
        if images.dim() == 4 and self._is_channels_last():  # while they are still bytes
            images = images.contiguous(memory_format=torch.channels_last)
        images = self.normalize(images)
        if not self.training:
            return self.model(images)

        if self.erasing:
            images = erase(images, self.erasing, getattr(inputs, "seeds", None))
        images, blend = mix(images, self.mixup, self.cutmix)
        logits = self.model(images).float()
        targets = labels.to(self.device, non_blocking=self.device.type == "cuda")
        if targets.shape != logits.shape:  # class numbers, of any type, flat or in a column
            targets = targets.reshape(-1).long()
        if blend is not None:
            targets = blend(F.one_hot(targets, logits.shape[1]) if targets.dim() == 1 else targets)
        # A weighted mean would divide by the batch's own weights, and so change with its split.
        losses = F.cross_entropy(
            logits,
            targets,
            self.class_weights,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        return losses.mean()

    def _is_channels_last(self) -> bool:
        first = next((weight for weight in self.model.parameters() if weight.dim() == 4), None)
        return first is not None and not first.is_contiguous()
