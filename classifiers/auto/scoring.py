"""Scores logits that were computed for training images by models that never saw them."""

from typing import Any

import numpy as np
import torch
from detectron2.utils import comm

from classifiers.checkpoint import ModelCard
from classifiers.data import Batch
from classifiers.evaluation import ClassificationAcc
from classifiers.tasks import Predictions


def score_logits(
    card: ModelCard, dataset: Any, indices: np.ndarray, logits: torch.Tensor
) -> Predictions:
    """Returns the predictions for the images of `dataset` with these indices.

    All ranks must call it with the same arguments, and only rank 0's count.
    """
    scorer = ClassificationAcc(card.class_names, card.task, targets=card.targets)
    if comm.is_main_process():
        labels = dataset.label_tensor(indices.tolist())
        scorer.process(Batch((logits, labels), indices.tolist(), dataset=dataset), logits)
    scorer.evaluate()
    return scorer.predictions
