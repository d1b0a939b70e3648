"""`Predictor`: class names and probabilities for new images."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from classifiers.checkpoint.card import LABEL_SEPARATOR, SINGLE_LABEL
from classifiers.config.overrides import Overrides
from classifiers.data import build_data_loader
from classifiers.data.sampler import evaluation_steps
from classifiers.data.sources.files import LooseImages
from classifiers.deploy.restore import restore
from classifiers.device import select_device
from classifiers.errors import UnreadableImage, require
from classifiers.modeling.tasks import task_named
from classifiers.modeling.tuning import uses_channels_last


@dataclass
class Prediction:
    """The likeliest classes of one image, best first; or none, and an `error`."""

    path: str
    classes: list[str] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def prediction(self) -> str | None:
        return self.classes[0] if self.classes else None

    @property
    def confidence(self) -> float | None:
        return self.probabilities[0] if self.probabilities else None


@dataclass
class MultiLabelPrediction(Prediction):
    """`labels` are the classes that the image has, which may be none. All are among `classes`."""

    labels: list[str] = field(default_factory=list)
    least_confidence: float | None = None  # among the yeses and the noes

    @property
    def prediction(self) -> str:
        return LABEL_SEPARATOR.join(self.labels)

    @property
    def confidence(self) -> float | None:
        return self.least_confidence


class Predictor:
    """Runs a checkpoint with the preprocessing of its evaluation, in fp32.

    Args:
        config_file, overrides: needed only for a network that has no name, or a custom transform.
        ema: use the EMA weights instead of the live ones.

    Attributes:
        classes: the class names, in the order of the logits.
        weights: `live` or `ema`.
        task: `single_label`, or `multi_label` if it gives `MultiLabelPrediction`s.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        config_file: str | os.PathLike[str] | DictConfig | None = None,
        overrides: Overrides = (),
        *,
        ema: bool = False,
        device: str = "auto",
        batch_size: int = 64,
        num_workers: int | None = None,
    ) -> None:
        self.device = select_device(str(device))
        self.restored = restore(checkpoint, config_file, overrides, ema)
        model, run = self.restored.model, self.restored.run
        self.model = self.device.place(model, uses_channels_last(None, self.device, model, run))
        self.classes, self.weights = self.restored.classes, self.restored.weights
        self.task = self.restored.card.task
        self._task = task_named(self.task)
        self.batch_size, self.num_workers = batch_size, num_workers

    def predict(self, inputs: Any, top_k: int = 5) -> list[Prediction]:
        """One `Prediction` an image, in order.

        Args:
            inputs: a file, a folder, a Pillow image, an H x W or H x W x 3 array (uint8, 16 bits
                or floats), encoded bytes, or any iterable of these.
        """
        return list(self.stream(LooseImages(inputs), top_k))

    __call__ = predict

    def embed(self, inputs: Any) -> np.ndarray:
        """What the head makes the logits from: float32, a row an image, in the order of `predict`.

        Raises `UnreadableImage` rather than leave a row out.
        """
        require(hasattr(self.model, "features"), "Only a ClassificationNet gives features.")
        images, rows = LooseImages(inputs), []
        for batch in self._batches(images):
            for index, why in sorted(batch.unreadable.items()):
                raise UnreadableImage(
                    f"Image {index} ({images.path(index)}) cannot be read: {why}. Mend it or "
                    "leave it out; `predict` names all such images."
                )
            with torch.no_grad():
                rows.append(self.model.features(batch[0]).float().cpu())  # type: ignore[operator]
        return torch.cat(rows).numpy() if rows else np.empty((0, 0), np.float32)

    def _batches(self, images: LooseImages) -> Iterator[Any]:
        if not len(images):
            return
        images.transform = self.restored.transform
        images.intensity_range = self.restored.intensity_range
        loader = build_data_loader(images, self.batch_size, self.num_workers, training=False)
        loader.device = self.device
        # All of the steps, even inside a distributed job.
        yield from loader.load(evaluation_steps(len(images), self.batch_size))

    def stream(self, images: LooseImages, top_k: int = 5) -> Iterator[Prediction]:
        require(top_k > 0, f"top_k must be positive, not {top_k}.")
        for batch in self._batches(images):
            done = {n: Prediction(images.path(n), error=why) for n, why in batch.unreadable.items()}
            if batch.indices:
                with torch.no_grad():
                    probabilities = self._task.probabilities(self.restored.logits(batch))
                paths = list(map(images.path, batch.indices))
                done |= zip(batch.indices, self._predictions(paths, probabilities.cpu(), top_k))
            yield from (done[index] for index in sorted(done))

    def _predictions(
        self, paths: list[str], probabilities: torch.Tensor, top_k: int
    ) -> Iterator[Prediction]:
        best = probabilities.sort(descending=True, stable=True)  # ties go as argmax's do
        decisions, confidences = (
            self._task.decisions(probabilities),
            self._task.confidence(probabilities),
        )
        for path, order, values, mask, confidence in zip(
            paths, best.indices, best.values, decisions, confidences
        ):
            labels = list(map(self.restored.name, mask.nonzero()[:, 0].tolist()))
            count = max(top_k, len(labels))
            likeliest = (
                list(map(self.restored.name, order[:count].tolist())),
                values[:count].tolist(),
            )
            if self.task == SINGLE_LABEL:
                yield Prediction(path, *likeliest)
            else:
                yield MultiLabelPrediction(path, *likeliest, None, labels, float(confidence))
