"""`ClassificationNet` wraps a network with input normalisation, batch augmentation and a loss."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from classifiers.checkpoint import Target
from classifiers.device import BufferPool, Device
from classifiers.modeling.batch_transforms import Blend, erase, mix
from classifiers.modeling.channels import grey_weights, takes_one_channel
from classifiers.modeling.distillation import Distillation
from classifiers.modeling.providers import provider_of
from classifiers.tasks import DEFAULT_TASK, task_named
from classifiers.utils.errors import require, suggestion
from classifiers.utils.sizes import GivenSize

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_OUTPUT_FIELDS = ("logits", "aux_logits", "aux_logits1", "aux_logits2")
_floats = BufferPool(spare=1)


class Normalize(nn.Module):
    """Converts uint8 images to normalised floats. Float input is assumed to be normalised."""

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
        if images.dim() == 4 and images.shape[1] == 1:  # from a custom transform
            images = images.expand(-1, 3, -1, -1)
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not traced and images.is_cpu and images.is_contiguous() and images.numel():
            floats = _floats.take(images.shape, self.scale.dtype).copy_(images)
        else:
            floats = images.to(self.scale.dtype)
        return floats.mul_(self.scale).add_(self.shift)


def per_channel(name: str, value: Sequence[float] | float) -> list[float]:
    """Validates a mean or a std, and returns it as one number for each of the three channels."""
    values = [float(value)] if isinstance(value, int | float) else list(map(float, value))
    values = values * 3 if len(values) == 1 else values
    require(
        len(values) == 3 and max(values) <= 1,
        f"{name} must be one number or three, on a scale of 0 to 1, not {value}.",
    )
    return values


class ClassificationNet(nn.Module):
    """Wraps a network for detectron2's engine.

    It is called with one `(images, labels)` pair. It returns the loss in training mode, and the
    logits otherwise.

    Args:
        model: the network, which maps normalised images to logits. If it takes one channel, the
            images are converted to grey for it.
        mean, std: the normalisation of uint8 images, on a scale of 0 to 1. The default is
            ImageNet's.
        label_smoothing: the amount of label smoothing in the built-in loss, from 0 to 1.
        class_weights: each class's weight in the loss. In a config, `balanced` makes the engine
            compute them from the training labels.
        erasing: the probability of blanking a random rectangle of each image.
        mixup, cutmix: the alpha of each, or 0 to turn it off. If both are on, each batch gets one
            of them at random.
        freeze_backbone: train only the head. This implies `freeze_batch_norm`.
        freeze_batch_norm: keep the BatchNorm statistics that came with the weights. The engine
            turns this off if the weights have none.
        loss: a custom loss. `loss(logits, targets)` returns one number, or one for each image.
            `label_smoothing` and `class_weights` do not apply to it. Its targets are the task's
            encoded labels, so numbers are standardised, and an unknown label is NaN.
        aux_loss_weight: the weight of the loss on each set of auxiliary logits, such as
            Inception's.
        head: the name of the layer that produces the logits. By default, it is the layer that runs
            last.
        image_size: an input size that the network accepts, which is used to find that layer.
        task: the kind of label, `single_label`, `multi_label`, `regression` or `multi_output`.
        targets: the columns that the last two predict. The engine fills them in.
        mix_targets: with mixup or cutmix, pass the mixed N x classes targets to `loss`. Otherwise
            `loss` is computed for each of the two labels and the results are mixed, which is
            equivalent only if the loss is linear in the targets.
        new_batch_norm: the names of the BatchNorm layers that came without statistics, which
            `freeze_batch_norm` does not freeze. The engine fills them in.
        teacher: a checkpoint whose outputs the network is trained to give. The engine loads it,
            and only for training.
        teacher_config: that checkpoint's config, if it has a custom network or transform.
        temperature, label_weight: see `Distillation`.

    Raises:
        UserError: if an argument is out of range, or the network has no layer called `head`.
    """

    class_weights: torch.Tensor | None
    grey_weights: torch.Tensor | None  # None unless the network takes one channel
    distillation: Distillation | None = None  # the engine sets it if there is a `teacher`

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
        task: str = DEFAULT_TASK,
        targets: Sequence[Target | Mapping[str, Any]] | None = None,
        mix_targets: bool = False,
        new_batch_norm: Sequence[str] | None = None,
        teacher: str | None = None,
        teacher_config: str | None = None,
        temperature: float = 2.0,
        label_weight: float = 0.5,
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
        require(
            temperature > 0 and 0 <= label_weight <= 1,
            "temperature must be positive, and label_weight from 0 to 1.",
        )
        self.teacher, self.temperature, self.label_weight = teacher, temperature, label_weight
        self.model, self.normalize = model, Normalize(mean, std)
        self.label_smoothing, self.erasing = label_smoothing, erasing
        self.mixup, self.cutmix, self.mix_targets = mixup, cutmix, mix_targets
        self.freeze_backbone, self.freeze_batch_norm = freeze_backbone, freeze_batch_norm
        self.new_batch_norm = set(() if freeze_backbone else new_batch_norm or ())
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
        self._task = task_named(task, [Target.of(target) for target in targets or ()])
        self._head, self.input_size = head, image_size
        grey = grey_weights(self.normalize.std) if takes_one_channel(model, image_size) else None
        self.register_buffer("grey_weights", grey, persistent=False)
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
        """The names of the layers of `model` that produce the logits."""
        if self._head is not None:
            return [self._head]
        return provider_of(self.model).head(self.model, self.input_size)

    @property
    def channels(self) -> int:
        """The number of channels that the network takes."""
        return 3 if self.grey_weights is None else 1

    def train(self, mode: bool = True) -> "ClassificationNet":
        super().train(mode)
        if self.freeze_backbone or self.freeze_batch_norm:
            for name, module in self.model.named_modules():
                has_statistics = getattr(module, "track_running_stats", False)
                if has_statistics and name not in self.new_batch_norm:
                    module.eval()
        return self

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        """Returns N x classes logits for N x 3 x H x W images, in uint8 or as normalised floats."""
        return _all_logits(self.model(self._prepare(images)))[0]

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Returns the N x features input of the head, for images like those `logits` takes."""
        return provider_of(self.model).features(self.model, self._prepare(images), self.head_names)

    def forward(self, inputs: Any) -> torch.Tensor:
        images, labels = inputs
        if not self.training:
            return _all_logits(self.model(self._prepare(images)))[0]

        require(
            self.distillation or not self.teacher, "Only a training run can load model.teacher."
        )
        taught = None
        if self.distillation:
            images, taught = self.distillation.teach(images.to(self.device))
        images = self._prepare(images)
        if self.erasing:
            images = erase(images, self.erasing, getattr(inputs, "seeds", None))
        images, blend = mix(images, self.mixup, self.cutmix)
        logits, *auxiliary = _all_logits(self.model(images))
        labels = labels.to(self.device, non_blocking=Device(self.device).is_gpu)

        def mean_loss(logits: torch.Tensor) -> torch.Tensor:
            if self.distillation and taught is not None:
                return self.distillation.loss(logits, taught, labels, blend, self._losses)
            return self._mean_loss(logits, self._task.encode(labels, logits), blend)

        loss = mean_loss(logits.float())
        for extra in auxiliary:
            loss = loss + self.aux_loss_weight * mean_loss(extra.float())
        return loss

    def _losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self._task.losses(logits, targets, self.class_weights, self.label_smoothing)

    def _prepare(self, images: torch.Tensor) -> torch.Tensor:
        images = images.to(self.device, non_blocking=Device(self.device).is_gpu)
        if images.dim() == 4 and self._is_channels_last():  # cheaper before converting to float
            images = images.contiguous(memory_format=torch.channels_last)
        images = self.normalize(images)
        if self.grey_weights is None or images.dim() != 4 or images.shape[1] != 3:
            return images
        return (images * self.grey_weights).sum(1, keepdim=True)

    def _mean_loss(
        self, logits: torch.Tensor, targets: torch.Tensor, blend: Blend | None
    ) -> torch.Tensor:
        if self.custom_loss is None:
            return self._built_in_loss(logits, targets, blend)
        if blend and self.mix_targets:
            targets, blend = blend(self._task.soft(targets, logits)), None
        loss = self.custom_loss(logits, targets).mean()
        if blend:  # mix the losses, since not every loss accepts mixed targets
            other = self.custom_loss(logits, targets.roll(1, 0)).mean()
            loss = blend.share * loss + (1 - blend.share) * other
        return loss

    def _built_in_loss(
        self, logits: torch.Tensor, targets: torch.Tensor, blend: Blend | None
    ) -> torch.Tensor:
        def mean_loss(targets: torch.Tensor) -> torch.Tensor:
            # Dividing by this batch's sum of weights, or by its number of known labels, would make
            # the result depend on how a batch is split between devices and accumulation steps.
            return self._losses(logits, targets).mean()

        if not blend:
            return mean_loss(targets)
        soft = self._task.soft(targets, logits)
        loss = mean_loss(blend(soft))
        if self._task.allows_unknown_labels:
            for share, lone in blend.lone_labels(soft):
                loss = loss + share * mean_loss(lone)
        return loss

    def _is_channels_last(self) -> bool:
        first = next((weight for weight in self.model.parameters() if weight.dim() == 4), None)
        return first is not None and not first.is_contiguous()


def _all_logits(output: Any) -> list[torch.Tensor]:
    """Extracts the logits from a network's output, followed by any auxiliary logits."""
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
