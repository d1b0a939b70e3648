"""`Predictor`: class names and probabilities for new images."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from classifiers.config.overrides import Overrides
from classifiers.data import build_data_loader
from classifiers.data.sampler import evaluation_steps
from classifiers.data.sources.files import LooseImages
from classifiers.deploy.restore import restore
from classifiers.deploy.results import Prediction, ThresholdedPrediction
from classifiers.device import select_device
from classifiers.errors import UnreadableImage, require, suggestion
from classifiers.evaluation.features import apply_head, linear_head
from classifiers.evaluation.flipping import FlipAveraged
from classifiers.evaluation.heatmaps import explain
from classifiers.modeling.tasks import task_named
from classifiers.modeling.tuning import uses_channels_last


class Predictor:
    """Runs a checkpoint with the preprocessing of its evaluation, in fp32.

    Args:
        config_file, overrides: needed only for a network that has no name, or a custom transform.
        ema: use the EMA weights instead of the live ones.
        reject_unknown: say in each result's `unknown` whether it is unlike the training images.
        flip_averaging: average over each image and its mirror image.

    Attributes:
        classes: the class names, in the order of the logits.
        weights: `live` or `ema`.
        task: `single_label`, or `multi_label` for several labels an image.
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
        reject_unknown: bool = False,
        flip_averaging: bool = False,
    ) -> None:
        self.device = select_device(str(device))
        self.restored = restore(checkpoint, config_file, overrides, ema)
        model, run = self.restored.model, self.restored.run
        self.model = self.device.place(model, uses_channels_last(None, self.device, model, run))
        self.classes, self.weights = self.restored.classes, self.restored.weights
        self.task = self.restored.card.task
        self._task = task_named(self.task)
        self.batch_size, self.num_workers = batch_size, num_workers
        require(
            self.restored.known or not reject_unknown,
            f"{checkpoint} holds no features of its training images, which rejecting unknown "
            "images needs. A run puts them into model_final.pth and model_best.pth as it finishes, "
            "unless train.store_known_images is off. Finish the run with --resume, or train again.",
        )
        self._known = self.restored.known if reject_unknown else None
        self._flipped = FlipAveraged(self.model) if flip_averaging else None
        # With it, one pass gives both the features and the logits.
        self._head = linear_head(self.model) if self._known and not flip_averaging else []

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
                raise _unreadable(images, index, why)
            with torch.no_grad():
                rows.append(self.model.features(batch[0]).float().cpu())  # type: ignore[operator]
        return torch.cat(rows).numpy() if rows else np.empty((0, 0), np.float32)

    def explain(self, image: Any, target: str | None = None) -> np.ndarray:
        """Where one image speaks for a class, by default the likeliest: a float32 array of the
        upright image's height and width, from 0 to 1."""
        images = self._prepared(LooseImages(image))
        require(len(images) == 1, f"explain takes one image, not {len(images)}.")
        transform, number = self.restored.transform, self.number_of(target)
        try:
            return explain(
                self.model, images.open(0), transform, number, num_classes=len(self.classes) or None
            )
        except OSError as error:
            raise _unreadable(images, 0, str(error)) from None

    def number_of(self, name: str | None) -> int | None:
        """A class's place among the logits."""
        if name is None or (not self.classes and name.isdecimal()):
            return name if name is None else int(name)
        require(
            name in self.classes,
            f"The model has no class {name!r}.{suggestion(name, self.classes)}",
        )
        return self.classes.index(name)

    def _prepared(self, images: LooseImages) -> LooseImages:
        images.transform = self.restored.transform
        images.intensity_range = self.restored.intensity_range
        return images

    def _batches(self, images: LooseImages) -> Iterator[Any]:
        if not len(images):
            return
        workers = self.num_workers
        loader = build_data_loader(self._prepared(images), self.batch_size, workers, training=False)
        loader.device = self.device
        # All of the steps, even inside a distributed job.
        yield from loader.load(evaluation_steps(len(images), self.batch_size))

    def stream(self, images: LooseImages, top_k: int = 5) -> Iterator[Prediction]:
        require(top_k > 0, f"top_k must be positive, not {top_k}.")
        for batch in self._batches(images):
            done = {n: Prediction(images.path(n), error=why) for n, why in batch.unreadable.items()}
            if batch.indices:
                paths = map(images.path, batch.indices)
                done |= zip(batch.indices, self._predictions(paths, batch, top_k))
            yield from (done[index] for index in sorted(done))

    @torch.no_grad()
    def _run(self, batch: Any) -> tuple[torch.Tensor, list[bool | None]]:
        """The probabilities, and whether each image is unknown."""
        model: Any = self.model
        features = model.features(batch[0]) if self._known else None
        if features is not None and self._head:
            outputs = apply_head(self._head, features)
        else:
            outputs = (self._flipped or model)(batch)
        probabilities = self._task.probabilities(self.restored.calibrated(outputs)).cpu()
        if self._known and features is not None:
            return probabilities, self._known.is_unknown(features).tolist()
        return probabilities, [None] * len(probabilities)

    def _predictions(self, paths: Iterable[str], batch: Any, top_k: int) -> Iterator[Prediction]:
        (probabilities, unknown), name = self._run(batch), self.restored.name
        thresholds = self.restored.thresholds
        best = probabilities.sort(descending=True, stable=True)  # ties go as argmax's do
        decisions = self.restored.decisions(probabilities)
        confidences = self._task.confidence(probabilities, thresholds).tolist()
        for row, (path, order, values) in enumerate(zip(paths, best.indices, best.values)):
            shown = decisions[row, order] | (torch.arange(len(order)) < top_k)
            likeliest = list(map(name, order[shown].tolist())), values[shown].tolist()
            if self._task.is_exclusive and not thresholds:
                yield Prediction(path, *likeliest, None, unknown[row])
            else:
                labels = list(map(name, decisions[row].nonzero()[:, 0].tolist()))
                yield ThresholdedPrediction(
                    path, *likeliest, None, unknown[row], labels, confidences[row]
                )


def _unreadable(images: LooseImages, index: int, why: str) -> UnreadableImage:
    return UnreadableImage(
        f"Image {index} ({images.path(index)}) cannot be read: {why}. Mend it or leave it out; "
        "`predict` names all such images."
    )
