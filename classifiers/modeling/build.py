"""Builds a model from its card and weights, for training, evaluation, prediction and export."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import LazyCall
from torch import nn

from classifiers.checkpoint import Checkpoint, ModelCard
from classifiers.config import build
from classifiers.config.nodes import literal
from classifiers.modeling.channels import declared_channels
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.config import apply_card
from classifiers.modeling.inherited_head import adapt_to_targets, kept_rows
from classifiers.modeling.networks import build_network, check_stored_network
from classifiers.modeling.providers.generic import AUXILIARY, trial
from classifiers.modeling.size_limit import size_limit
from classifiers.modeling.weights import load_weights
from classifiers.tasks import task_type
from classifiers.utils.errors import UserError, require
from classifiers.utils.sizes import Size, in_words, shape_of

logger = logging.getLogger(__name__)


def build_model(
    card: ModelCard,
    weights: Checkpoint | None = None,
    config: Any = None,
    *,
    ema: bool = False,
    new_classes: bool = False,
    resample: bool = True,
) -> nn.Module:
    """Builds the model that `card` describes, and loads its weights.

    Args:
        card: the model's task, classes, network and preprocessing.
        weights: the checkpoint to load, if any.
        config: the `model` node of a resolved config, which adds custom parts and training
            settings. It is required for a custom network.
        ema: load the EMA weights, if the checkpoint has them.
        new_classes: allow weights that were trained on other classes. The new head keeps the rows
            of the classes and numbers that both have.
        resample: allow weights that were trained at another image size.

    Returns:
        The model, which is a `ClassificationNet` unless the config builds something else.

    Raises:
        UserError: if the model cannot be built, or the weights do not fit it.
    """
    if config is None:
        if not card.network:
            raise UserError("The model has a custom network, which only its config can build.")
        network = LazyCall(build_network)(**literal(vars(check_stored_network(card.network))))
        config = LazyCall(ClassificationNet)(model=network)
        apply_card(config, card)
    # A custom loss may contain a network of any size, such as a teacher, so it lifts the size
    # limit.
    name = card.network.name if card.network and config.get("loss") is None else None
    with size_limit(weights, name, len(card.class_names or ()) if new_classes else 0):
        model = build(config)
    require(isinstance(model, nn.Module), "`model` in the config must give a torch.nn.Module.")
    if weights:
        saved_classes = weights.card.class_names if weights.card else None
        rows = kept_rows(weights.card, card) if weights.card else {}
        is_same_head = saved_classes == card.class_names and len(rows) == len(saved_classes or ())
        classes_differ = saved_classes and card.class_names and not is_same_head
        load_weights(
            model,
            weights.ema if ema and weights.ema else weights.model,
            weights.origin,
            "keep" if not new_classes else "new" if classes_differ else "fit",
            _hint(weights.card),
            kept_rows=rows,
            resample=resample,
            trained_at=weights.card.preprocessing.image_size if weights.card else None,
        )
        if new_classes and weights.card:
            adapt_to_targets(model, weights.card, card)
    logger.debug(f"Model:\n{model}")
    return model


def _hint(card: ModelCard | None) -> str:
    """Returns advice for the error that is raised when a checkpoint's weights do not fit."""
    if card and card.network:
        settings = {"name": card.network.name, "options": card.network.options}
        keys = " ".join(f"model.model.{key}={value}" for key, value in settings.items() if value)
        return f"They are for {keys}, with {len(card.class_names or ())} classes."
    return "Give the config, and the overrides, that they were trained with." if card else ""


def can_start_small(model: nn.Module, sizes: Iterable[Size]) -> bool:
    """Returns whether a `ClassificationNet` suits a run that starts at these smaller sizes.

    A vision transformer does, unless it takes only one size. A convolutional network adapts to the
    scale of the small images, and the end of a short run does not undo that.
    """
    if sum(isinstance(layer, nn.Conv2d) for layer in model.modules()) > 1:
        return False
    try:
        for size in sizes:
            _run_blank_images(model, size, training=True)
    except Exception:  # a network for one size can fail in any way
        return False
    return True


def _run_blank_images(model: Any, size: Size, training: bool) -> int:
    """Returns the number of outputs. With `training`, any auxiliary heads run too."""
    images = torch.zeros(2, 3, *shape_of(size), dtype=torch.uint8)
    with trial(model, training=False):
        outputs = model((images, None)).shape[1]
    if training and any(AUXILIARY.search(name) for name, _ in model.named_modules()):
        with trial(model, training=True):
            model.model(model.normalize(images.to(model.device))[:, : model.channels])
    return outputs


def check_model(
    model: nn.Module, card: ModelCard, eval_sizes: Iterable[Size], train_sizes: Iterable[Size] = ()
) -> None:
    """Runs the model on each image size, and checks its outputs against the classes.

    A mistake then gives a clear error at the start, rather than a device-side assertion later.
    """
    if not isinstance(model, ClassificationNet):
        return
    outputs = None
    for size, training in [*((s, False) for s in eval_sizes), *((s, True) for s in train_sizes)]:
        try:
            outputs = _run_blank_images(model, size, training)
        except (RuntimeError, AssertionError, ValueError) as error:
            if (channels := declared_channels(model.model)) not in (None, 0, 1, 3):
                raise UserError(
                    f"The network's first convolution takes {channels} channels, but images have "
                    f"three, or one for a grey network. At {in_words(size)}, it fails: {error}"
                ) from error
            raise UserError(
                f"The network does not take images of {in_words(size)}: {error}. Set "
                "dataloader.image_size and dataloader.train_image_size; a network for one size, "
                "such as ViT, takes no dataloader.train.dataset.transform.start_size."
            ) from error
    if model.channels == 1:
        logger.info("The network takes one channel, so images are converted to grey.")
    if outputs is None:
        return
    classes = len(card.class_names or ())
    mismatch = f"The network has {outputs} outputs, but there are {classes} classes"
    advice = "Set model.model.num_classes=null to follow the dataset."
    require(outputs >= classes, f"{mismatch}. {advice}")
    allows_spare = task_type(card.task).allows_spare_outputs
    require(outputs == classes or not classes or allows_spare, f"{mismatch}. {advice}")
    if outputs > classes > 0:
        logger.warning(f"{mismatch}, so the others are never predicted. {advice}")
    require(
        model.class_weights is None or len(model.class_weights) == outputs,
        f"model.class_weights must have {outputs} numbers, one for each class.",
    )
