"""Removes from an evaluation loader the images that the model was trained on."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.partition import DEFAULT_HOLDOUT
from classifiers.data.datasets.selection import select_images
from classifiers.data.datasets.training_images import SCORE_KEY, History
from classifiers.data.index.catalog import TRAIN, split_named
from classifiers.data.loading.selection import loader_like
from classifiers.utils.errors import require

_ENOUGH_TO_SCORE = 10  # images that remain after the training images are left out


class ScoredImages(NamedTuple):
    """The loader of the images to score. `Split` describes the other fields."""

    loader: Any
    history: History
    trained_on: np.ndarray | None
    num_left_out: int = 0


def leave_out_training_images(loader: Any, history: History, description: str) -> ScoredImages:
    """Leaves out the training images, and the other images of their groups.

    They stay if `history` allows that, or if the user asked for the training split itself.

    Args:
        description: how error messages refer to the loader's data.

    Raises:
        UserError: if too few images would remain, or if the loader cannot be rebuilt.
    """
    dataset: Any = getattr(loader, "dataset", None)
    if isinstance(dataset, ImageDataset) and split_named(dataset.split) == TRAIN:
        history = dataclasses.replace(history, is_allowed=True)
    trained_on = history.trained_on(dataset)
    if trained_on is None or history.is_allowed:
        return ScoredImages(loader, history, trained_on)
    in_groups = history.in_trained_groups(dataset)
    is_left_out = trained_on if in_groups is None else trained_on | in_groups
    if not (count := int(is_left_out.sum())):
        return ScoredImages(loader, history, trained_on)

    total, remaining = len(is_left_out), len(is_left_out) - count
    problem = (
        f"{count:,} of the {total:,} images cannot be scored, since {left_out_reason(dataset)}"
    )
    how_to_allow = f"To score them all the same, marked as such, set {history.key}=true."
    advice = history.advice
    if isinstance(dataset, ImageDataset) and dataset.partition.folds and history.key != SCORE_KEY:
        advice = "Folds need initial weights that were not trained on their images"
    # A small dataset is no reason to stop, if what remains is about as large as its hold-out.
    min_share = DEFAULT_HOLDOUT / 2 if getattr(dataset, "split", None) == "all" else 0.5
    require(
        remaining >= min(_ENOUGH_TO_SCORE, min_share * total),
        f"{problem}, which leaves too few ({description}). {advice}. {how_to_allow}",
    )
    unseen_loader = loader_like(loader, select_images(dataset, ~is_left_out))
    require(
        unseen_loader is not None,
        f"{problem}, and a {type(loader).__name__} cannot leave them out. Build the loader "
        f"with classifiers.build_data_loader and training=False. {how_to_allow}",
    )
    return ScoredImages(unseen_loader, history, np.zeros(remaining, bool), count)


def left_out_reason(dataset: Any) -> str:
    """Returns the clause that tells the user why images of `dataset` were left out."""
    has_groups = isinstance(dataset, ImageDataset) and len(dataset.catalog.groups)
    return "the model was trained on them" + (" or on their group" if has_groups else "")
