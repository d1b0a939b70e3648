"""Opens the teacher that `model.teacher` names, and connects it to the student."""

import copy
import hashlib
import logging
import math
from typing import Any

import torch
from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord, ModelCard
from classifiers.config.nodes import calls
from classifiers.data import TrainTransform
from classifiers.data.datasets.partly_labelled import PartlyLabelled
from classifiers.data.splits import Split
from classifiers.deploy.restore import Restored, restore
from classifiers.device import Device
from classifiers.device.kernels import inference_kernels
from classifiers.engine.trainer import Hook
from classifiers.inference.feature_cache import with_cache
from classifiers.modeling import ClassificationNet
from classifiers.modeling.distillation import Distillation
from classifiers.modeling.tuning import uses_channels_last
from classifiers.runtime.images.deep import as_range
from classifiers.tasks import task_named
from classifiers.utils.errors import UserError, require, some_of
from classifiers.utils.sizes import as_size, in_words, shape_of

logger = logging.getLogger(__name__)


def open_teacher(model: DictConfig, train: Split) -> Restored | None:
    """Loads the teacher of the config's `model` node, if it has one."""
    checkpoint = model.get("teacher") if calls(model, ClassificationNet) else None
    require(
        checkpoint or (checkpoint is None and not _with_unlabelled(train)),
        "Distillation needs a teacher, and so do unlabelled images. Set model.teacher to a "
        "checkpoint, such as output/fewshot/model_final.pth.",
    )
    if not checkpoint:
        return None
    require(
        isinstance(train.transform, TrainTransform) and model.get("loss") is None,
        "model.teacher needs the built-in loss, and a TrainTransform in dataloader.train.",
    )
    try:
        return restore(checkpoint, model.get("teacher_config"))
    except UserError as error:
        raise UserError(
            f"model.teacher cannot be used: {error} (A teacher's config, if it needs one, goes in "
            "model.teacher_config.)"
        ) from error


def _with_unlabelled(train: Split) -> PartlyLabelled | None:
    source = getattr(train.loader, "source", None)
    return source if isinstance(source, PartlyLabelled) else None


def further_training_data(teacher: Restored | None, train: Split) -> list[DatasetRecord]:
    """What a student learns from besides its dataset: unlabelled images, and its teacher's."""
    source = _with_unlabelled(train)
    return [*([source.record] if source else []), *(teacher.training_data if teacher else [])]


def connect_teacher(
    teacher: Restored, student: Any, card: ModelCard, train: Split, device: Device
) -> str:
    """Makes `student` learn from `teacher`, and the loader deliver images large enough for both.

    Returns:
        A digest of the teacher and the unlabelled images, for `SameTeacher`.
    """
    columns = _matching_outputs(teacher.card, card)
    assert train.transform is not None
    student_size, transform = train.transform.size, copy.copy(train.transform)
    teacher_size = as_size(teacher.card.preprocessing.image_size or student_size)
    transform.size = max(student_size, teacher_size, key=lambda size: math.prod(shape_of(size)))
    train.transform = train.loader.transform = transform

    network = teacher.model.requires_grad_(False)
    device.place(network, uses_channels_last(None, device, network, teacher.run))
    is_cached = bool(train.loader.order.views)
    model = with_cache(network) if is_cached else network
    teacher_task, calibration = (
        task_named(teacher.card.task, teacher.card.targets),
        teacher.card.calibration,
    )
    places = torch.tensor(columns, device=device.torch)

    def outputs_for(images: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), inference_kernels():
            logits = model((images, None)).float()
        return teacher_task.to_units(calibration.scaled(logits) if calibration else logits)[
            :, places
        ]

    student.distillation = Distillation(
        outputs_for,
        task_named(card.task, card.targets),
        teacher_size,
        student_size,
        transform.size,
        student.temperature,
        student.label_weight,
    )
    name = teacher.card.network.name if teacher.card.network else "a custom network"
    crops = f", on {train.loader.order.views:,} fixed crop(s) of each image" if is_cached else ""
    logger.info(f"Teacher:    {name} at {in_words(teacher_size)}{crops}")
    if source := _with_unlabelled(train):
        logger.info(f"Unlabelled: {len(source.added):,} of {len(source.files):,} images are added")
    return _digest(teacher, source)


def _matching_outputs(teacher: ModelCard, student: ModelCard) -> list[int]:
    """Returns the place of each of the student's logits among the teacher's."""

    def kinds(card: ModelCard) -> dict[str, str]:
        by_target: dict[str, str] = {
            name: target.task for target in card.targets for name in target.logit_names
        }
        return by_target or dict.fromkeys(card.class_names or (), card.task)

    known, wanted = kinds(teacher), kinds(student)
    require(known and wanted, "Distillation needs class names, in the teacher and in the dataset.")
    missing = [repr(name) for name, task in wanted.items() if known.get(name) != task]
    require(
        not missing,
        f"The teacher does not predict {some_of(missing)} as the dataset has them. It is a "
        f"{teacher.task} model of {some_of(map(repr, known))}. Train the teacher on this dataset.",
    )
    ranges = [as_range(card.preprocessing.intensity_range) for card in (teacher, student)]
    require(
        ranges[0] == ranges[1],
        f"The teacher's intensity range is {ranges[0]}, but the student's is {ranges[1]}, and both "
        "see the same pixels. Set dataloader.intensity_range to the teacher's.",
    )
    places = {name: place for place, name in enumerate(known)}
    return [places[name] for name in wanted]


def _digest(teacher: Restored, source: PartlyLabelled | None) -> str:
    digest = hashlib.sha256(repr((teacher.card.calibration, source and source.record)).encode())
    for value in filter(torch.is_tensor, teacher.model.state_dict().values()):
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class SameTeacher(Hook):
    """Refuses to resume with another teacher or other unlabelled images, unless `allows_change`."""

    def __init__(self, digest: str, allows_change: bool) -> None:
        self.digest, self.allows_change = digest, allows_change

    def state_dict(self) -> dict[str, str]:
        return {"digest": self.digest}

    def load_state_dict(self, state: object) -> None:
        require(
            state == self.state_dict() or self.allows_change,
            "The teacher or the unlabelled images have changed since the checkpoint. Restore them, "
            "or set train.allow_changed_data=true to go on anyway.",
        )
