"""Chooses a run's task, its targets and its class weights, from the config and the data."""

import logging

import numpy as np
from omegaconf import DictConfig

from classifiers.checkpoint import ModelCard, Target
from classifiers.config.nodes import calls
from classifiers.data.datasets.labels import class_sizes, labels_of, targets_of, task_of
from classifiers.data.splits import Split
from classifiers.modeling import ClassificationNet
from classifiers.tasks import Classification, Task, task_named, task_type
from classifiers.utils.errors import require

logger = logging.getLogger(__name__)


def stated_task(model: DictConfig) -> str | None:
    """Returns the value of `model.task`, if the model has such a key."""
    return model.get("task") if calls(model, ClassificationNet) else None


def choose_task(stated: str | None, targets: tuple[Target, ...], *splits: Split | None) -> Task:
    """Returns the `stated` task, or else that of the first split. It must suit every split."""
    datasets = [split.dataset for split in splits if split]
    require(
        targets or not (stated is None and targets_of(datasets[0])),
        "These weights have no card, which would give the scale of their numbers and the order of "
        "their outputs. Score a checkpoint that `classifiers train` wrote.",
    )
    task = task_named(stated or task_of(datasets[0]), targets)
    advice = "Train with model.task=multi_label, or read the data with multi_label=false."
    if targets or any(map(targets_of, datasets)):
        advice = "Leave model.task unset, and choose the model's columns with the dataset's "
        advice += "label_column and number_column."
    for dataset in datasets:
        task.check_dataset_task(task_type(task_of(dataset)), advice)
    return task


def training_targets(train: Split, resumed: ModelCard | None) -> tuple[Target, ...]:
    """Returns the dataset's targets.

    A resumed run keeps the means and standard deviations that its weights were trained with, even
    if the data was allowed to change.
    """

    def outputs(targets: tuple[Target, ...]) -> list[tuple[str, list[str]]]:
        return [(target.task, target.logit_names) for target in targets]

    targets = targets_of(train.dataset)
    return resumed.targets if resumed and outputs(resumed.targets) == outputs(targets) else targets


def resolve_loss(model: DictConfig, card: ModelCard, train: Split | None) -> None:
    """Turns `model.class_weights=balanced` into numbers."""
    if not train:
        model.pop("class_weights", None)
        return
    task = task_named(card.task, card.targets)
    require(
        model.get("class_weights") is None
        or any(isinstance(part.task, Classification) for part in task.parts),
        "model.class_weights has no meaning for a model that predicts only numbers. "
        "Set model.class_weights=null.",
    )
    if model.get("class_weights") == "balanced":
        model.class_weights = _balancing_weights(task, train, len(card.class_names or ()))
    if model.get("label_smoothing") and model.get("loss") is not None:  # most recipes set it
        logger.info("model.loss is your own, so model.label_smoothing has no effect.")


def _balancing_weights(task: Task, train: Split, num_logits: int) -> list[float]:
    """Balances each output's classes among the images whose label for it is known."""
    labels, weights = labels_of(train.dataset), np.ones(num_logits)
    num_known = (~np.isnan(labels)).sum(0)
    if isinstance(task, Classification):
        return task.balancing_weights(class_sizes(train.dataset, num_logits), num_known)
    for column, (part, target) in enumerate(zip(task.parts, task.targets)):
        if isinstance(part.task, Classification):
            values = np.arange(len(target.classes)) if target.classes else [1]
            counts = (labels[:, column, None] == values).sum(0)
            weights[part.logits] = part.task.balancing_weights(counts, num_known[column])
    return weights.tolist()
