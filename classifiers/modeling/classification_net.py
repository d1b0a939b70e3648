"""The model that detectron2's engine sees: a batch in, a loss or logits out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from classifiers.checkpoint.card import SINGLE_LABEL
from classifiers.device import BufferPool, Device
from classifiers.errors import require, suggestion
from classifiers.modeling.batch_transforms import Blend, erase, mix
from classifiers.modeling.providers import provider_of
from classifiers.modeling.tasks import task_named
from classifiers.sizes import GivenSize

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_OUTPUT_FIELDS = ("logits", "aux_logits", "aux_logits1", "aux_logits2")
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
        self.mean = per_channel("mean", IMAGENET_MEAN if mean is None else mean)
        self.std = per_channel("std", IMAGENET_STD if std is None else std)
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


def per_channel(name: str, value: Sequence[float] | float) -> list[float]:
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
        loss: in place of the task's: `loss(logits, targets)` gives a number, or one for each image.
            `label_smoothing` and `class_weights` are not applied to it.
        aux_loss_weight: of the loss of each set of auxiliary logits, such as Inception's.
        head: the name of the layer that gives the logits. By default, the one that runs last.
        image_size: a size that the network takes, to find that layer with.
        task: the kind of label.
        mix_targets: with mixup or cutmix, `loss` gets the mixed targets, N x classes. Otherwise its
            values for the two labels are mixed, which is the same only if it is linear in them.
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
        *,
        loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        aux_loss_weight: float = 0.4,
        head: str | None = None,
        image_size: GivenSize | None = None,
        task: str = SINGLE_LABEL,
        mix_targets: bool = False,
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
        self.mixup, self.cutmix, self.mix_targets = mixup, cutmix, mix_targets
        self.freeze_backbone, self.freeze_batch_norm = freeze_backbone, freeze_batch_norm
        weights = None if class_weights is None else torch.tensor(list(class_weights)).float()
        require(
            weights is None
            or (weights.isfinite().all() and (weights >= 0).all() and weights.any()),
            f"class_weights must be 0 or more, and not all 0, unlike {class_weights}.",
        )
        self.register_buffer("class_weights", weights, persistent=False)
        require(loss is None or callable(loss), f"loss must be callable, unlike {loss!r}.")
        require(aux_loss_weight >= 0, "aux_loss_weight must not be negative.")
        self.custom_loss, self.aux_loss_weight = loss, aux_loss_weight
        self._task, self._head, self.input_size = task_named(task), head, image_size
        if head is not None:
            layers = dict(model.named_modules())
            require(head in layers, f"The network has no layer {head!r}.{suggestion(head, layers)}")
        if freeze_backbone:
            model.requires_grad_(False)
            for name in self.head_names:
                model.get_submodule(name).requires_grad_(True)
        if (first := next(model.parameters(), None)) is not None:
            self.to(first.device)
        self.train()

    @property
    def device(self) -> torch.device:
        return self.normalize.scale.device

    @functools.cached_property
    def head_names(self) -> list[str]:
        """The layers of `model` that give the logits."""
        if self._head is not None:
            return [self._head]
        return provider_of(self.model).head(self.model, self.input_size)

    def train(self, mode: bool = True) -> "ClassificationNet":
        super().train(mode)
        if self.freeze_backbone or self.freeze_batch_norm:
            for module in self.model.modules():
                if getattr(module, "track_running_stats", False):
                    module.eval()
        return self

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        """N x classes, for N x 3 x H x W images: uint8, or normalised floats."""
        return _all_logits(self.model(self._prepare(images)))[0]

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """N x features: what the head makes the logits from."""
        return provider_of(self.model).features(self.model, self._prepare(images), self.head_names)

    def forward(self, inputs: Any) -> torch.Tensor:
        images, labels = inputs
        images = self._prepare(images)
        if not self.training:
            return _all_logits(self.model(images))[0]

        if self.erasing:
            images = erase(images, self.erasing, getattr(inputs, "seeds", None))
        images, blend = mix(images, self.mixup, self.cutmix)
        logits, *auxiliary = _all_logits(self.model(images))
        labels = labels.to(self.device, non_blocking=Device(self.device).is_gpu)
        targets = self._task.targets(labels, logits)
        loss = self._mean_loss(logits.float(), targets, blend)
        for extra in auxiliary:
            loss = loss + self.aux_loss_weight * self._mean_loss(extra.float(), targets, blend)
        return loss

    def _prepare(self, images: torch.Tensor) -> torch.Tensor:
        images = images.to(self.device, non_blocking=Device(self.device).is_gpu)
        if images.dim() == 4 and self._is_channels_last():  # while they are still bytes
            images = images.contiguous(memory_format=torch.channels_last)
        return self.normalize(images)

    def _mean_loss(
        self, logits: torch.Tensor, targets: torch.Tensor, blend: Blend | None
    ) -> torch.Tensor:
        if blend and (self.custom_loss is None or self.mix_targets):
            targets, blend = blend(self._task.soft(targets, logits)), None
        if self.custom_loss is None:
            # A weighted mean would divide by the batch's own weights, and so change with its split.
            return self._task.losses(
                logits, targets, self.class_weights, self.label_smoothing
            ).mean()
        loss = self.custom_loss(logits, targets).mean()
        if blend:  # the losses are mixed, since not every loss takes mixed targets
            other = self.custom_loss(logits, targets.roll(1, 0)).mean()
            loss = blend.share * loss + (1 - blend.share) * other
        return loss

    def _is_channels_last(self) -> bool:
        first = next((weight for weight in self.model.parameters() if weight.dim() == 4), None)
        return first is not None and not first.is_contiguous()


def _all_logits(output: Any) -> list[torch.Tensor]:
    """The logits in what a network returns, followed by any auxiliary ones."""
    if torch.is_tensor(output):
        return [output]
    if isinstance(output, list | tuple) and not hasattr(output, "logits"):
        logits, *others = output
    else:
        fields = output if isinstance(output, Mapping) else {}
        logits, *others = (fields.get(name, getattr(output, name, None)) for name in _OUTPUT_FIELDS)
    require(
        torch.is_tensor(logits),
        f"The network returns a {type(output).__name__} with no logits. It must return them, a "
        "tuple that starts with them, or something that holds them as `logits`.",
    )
    return [logits, *(other for other in others if getattr(other, "shape", None) == logits.shape)]
