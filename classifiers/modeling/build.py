"""The one way in which a model is made: for training, scoring, prediction and export."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import LazyCall
from torch import nn

from classifiers.checkpoint import Checkpoint, ModelCard
from classifiers.checkpoint.card import SINGLE_LABEL
from classifiers.config import build
from classifiers.errors import UserError, require
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.config import apply_card
from classifiers.modeling.networks import build_network
from classifiers.modeling.providers.generic import AUXILIARY, trial
from classifiers.modeling.weights import load_weights
from classifiers.sizes import Size, in_words, shape_of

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
    """The model that `card` describes, with all of `weights`.

    Args:
        config: the `model` of a resolved config. It adds custom parts, and those for training.
        ema: take the EMA weights.
        new_classes: the weights may be for other classes. The head keeps those that it knows.
        resample: the weights may be for another image size.
    """
    if config is None:
        require(card.network, "The model has a custom network, which only its config can build.")
        network = LazyCall(build_network)(**vars(card.network))
        config = LazyCall(ClassificationNet)(model=network)
        apply_card(config, card)
    model = build(config)
    require(isinstance(model, nn.Module), "`model` in the config must give a torch.nn.Module.")
    if weights:
        theirs = weights.card.class_names if weights.card else None
        old_row = {name: row for row, name in enumerate(theirs or ())}
        rows = {
            n: old_row[name] for n, name in enumerate(card.class_names or ()) if name in old_row
        }
        differ = theirs and card.class_names and theirs != card.class_names
        load_weights(
            model,
            weights.ema if ema and weights.ema else weights.model,
            weights.origin,
            "keep" if not new_classes else "new" if differ else "fit",
            _hint(weights.card),
            known_rows=rows,
            resample=resample,
            trained_at=weights.card.preprocessing.image_size if weights.card else None,
        )
    logger.debug(f"Model:\n{model}")
    return model


def _hint(card: ModelCard | None) -> str:
    if card and card.network:
        settings = {"name": card.network.name, "options": card.network.options}
        keys = " ".join(f"model.model.{key}={value}" for key, value in settings.items() if value)
        return f"They are for {keys}, with {len(card.class_names or ())} classes."
    return "Give the config, and the overrides, that they were trained with." if card else ""


def check_model(
    model: nn.Module, card: ModelCard, eval_sizes: Iterable[Size], train_sizes: Iterable[Size] = ()
) -> None:
    """Tries images of each size, to fail now rather than later or in a device-side assertion."""
    if not isinstance(model, ClassificationNet):
        return
    outputs = None
    for size, training in [*((s, False) for s in eval_sizes), *((s, True) for s in train_sizes)]:
        images = torch.zeros(2, 3, *shape_of(size), dtype=torch.uint8)
        try:
            with trial(model, training=False):
                outputs = model((images, None)).shape[1]
            if training and any(AUXILIARY.search(name) for name, _ in model.named_modules()):
                with trial(model, training=True):
                    model.model(model.normalize(images.to(model.device)))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"The network does not take images of {in_words(size)}: {error}. Set "
                "dataloader.image_size and dataloader.train_image_size; a network for one size, "
                "such as ViT, takes no dataloader.train.dataset.transform.start_size."
            ) from error
    if outputs is None:
        return
    classes = len(card.class_names or ())
    mismatch = f"The network has {outputs} outputs, but there are {classes} classes"
    advice = "Set model.model.num_classes=null to follow the dataset."
    require(outputs >= classes, f"{mismatch}. {advice}")
    require(outputs == classes or not classes or card.task == SINGLE_LABEL, f"{mismatch}. {advice}")
    if outputs > classes > 0:
        logger.warning(f"{mismatch}, so the others are never predicted. {advice}")
    require(
        model.class_weights is None or len(model.class_weights) == outputs,
        f"model.class_weights must have {outputs} numbers, one for each class.",
    )
