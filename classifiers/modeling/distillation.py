"""Knowledge distillation: a student learns to give a teacher's outputs for the same crops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from classifiers.modeling.batch_transforms import Blend
from classifiers.tasks import Classification, Task
from classifiers.utils.sizes import Size, shape_of


@dataclass
class Distillation:
    """What a `ClassificationNet` needs to train as a student. No checkpoint holds any of it.

    Attributes:
        teacher: maps uint8 images to the teacher's outputs, in the order of the student's. A
            number is in the user's units.
        task: the student's.
        teacher_size, student_size: the image size of each network.
        loaded_size: the size of the loader's images, which is the larger of the two.
        temperature: both networks' logits are divided by it, which shows the student more of how
            the teacher ranks the unlikely classes.
        label_weight: the share of a labelled image's loss that comes from its label.
    """

    teacher: Callable[[torch.Tensor], torch.Tensor]
    task: Task
    teacher_size: Size
    student_size: Size
    loaded_size: Size
    temperature: float
    label_weight: float

    def __deepcopy__(self, memo: Any) -> "Distillation":
        return self  # a copy of the student, such as its EMA, needs no second teacher

    def teach(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the images at the student's size, and the teacher's targets for them."""
        outputs = self.teacher(_resized(images, shape_of(self.teacher_size))).float()
        targets = [
            part.task.probabilities(outputs[:, part.logits] / self.temperature)
            if isinstance(part.task, Classification)
            else part.task.encode(outputs[:, part.logits], outputs[:, part.logits])
            for part in self.task.parts
        ]
        # With progressive resizing, the student's images grow as the loader's do.
        sides = zip(images.shape[2:], shape_of(self.student_size), shape_of(self.loaded_size))
        shape = [side * student // loaded for side, student, loaded in sides]
        return _resized(images, shape), torch.cat(targets, 1)

    def loss(
        self,
        logits: torch.Tensor,
        taught: torch.Tensor,
        labels: torch.Tensor,
        blend: Blend | None,
        label_losses: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        """Returns the mean loss of a batch. An image whose labels are all NaN is unlabelled.

        Args:
            taught: the targets that `teach` returned.
            label_losses: gives each image's ordinary loss, from logits and encoded labels.
        """
        is_labelled = ~labels.reshape(len(labels), -1).isnan().all(1)
        rows = is_labelled.view(-1, *[1] * (labels.dim() - 1))
        encoded = self.task.encode(labels.masked_fill(~rows, 0), logits)
        weights = self.label_weight * is_labelled.float()
        temperatures = [
            self.temperature if isinstance(part.task, Classification) else 1
            for part in self.task.parts
        ]
        softened = [logits[:, part.logits] / t for part, t in zip(self.task.parts, temperatures)]

        def mean_loss(shift: int) -> torch.Tensor:
            # Hinton et al.'s factor keeps the gradients as large as those of the labels.
            from_teacher = self.task.losses(torch.cat(softened, 1), taught.roll(shift, 0))
            from_teacher = max(temperatures) ** 2 * from_teacher
            from_labels = label_losses(logits, encoded.roll(shift, 0))
            return from_teacher.lerp(from_labels, weights.roll(shift, 0)).mean()

        if not blend:
            return mean_loss(0)
        return blend.share * mean_loss(0) + (1 - blend.share) * mean_loss(1)


def _resized(images: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if tuple(images.shape[2:]) == tuple(shape):
        return images
    floats = F.interpolate(images.float(), tuple(shape), mode="bicubic", antialias=True)
    return floats.round_().clamp_(0, 255).to(torch.uint8)
