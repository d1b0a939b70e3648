"""`Predictor` returns classes and probabilities, or numbers, for new images."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from classifiers.config.overrides import Overrides
from classifiers.data import build_data_loader
from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.data.loading.sampler import evaluation_steps
from classifiers.deploy.decoding import Decoder, decoder_for
from classifiers.deploy.restore import restore
from classifiers.device import select_device
from classifiers.inference.feature_cache import apply_head, linear_head
from classifiers.inference.flipping import FlipAveraged
from classifiers.inference.heatmaps import explain
from classifiers.inference.loop import run_batches
from classifiers.modeling.tuning import uses_channels_last
from classifiers.runtime.images.deep import GivenRange
from classifiers.runtime.results import MultiOutputPrediction, Prediction
from classifiers.utils.errors import UnreadableImage, require, some_of, suggestion


class Predictor:
    """Runs a checkpoint in fp32, with the preprocessing that was used to evaluate it.

    Args:
        checkpoint: a checkpoint that training wrote.
        config_file, overrides: the run's config and overrides for it. They are needed only for a
            custom network or a custom transform.
        ema: use the EMA weights instead of the live ones.
        device: the device to run on, such as `cpu` or `cuda`. `auto` chooses one.
        batch_size: the number of images in a forward pass.
        num_workers: the number of workers that load images. None chooses it automatically.
        reject_unknown: set each result's `unknown` to whether the image is unlike the training
            images.
        flip_averaging: average the results for each image and its mirror image.
        intensity_range: the values of black and white in images of more than 8 bits, such as `[0,
            4095]`, or `image` to use each image's own range. By default, it is the model's.

    Attributes:
        classes: the class names, in the order of the logits. A number or a 0/1 column has its
            column's name, and a class among several outputs has `COLUMN=CLASS`.
        weights: `live` or `ema`.
        task: `single_label`, `multi_label` if an image can have several labels, `regression` for a
            number, or `multi_output` for several outputs.

    Raises:
        UserError: if the checkpoint cannot be read, or lacks something that the arguments need.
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
        intensity_range: GivenRange = None,
    ) -> None:
        self.device = select_device(str(device))
        self.restored = restore(checkpoint, config_file, overrides, ema, intensity_range)
        self._is_range_stated = intensity_range is not None
        model, run = self.restored.model, self.restored.run
        self.model = self.device.place(model, uses_channels_last(None, self.device, model, run))
        self.classes, self.weights = self.restored.classes, self.restored.weights
        self.task = self.restored.card.task
        self.decoder = decoder_for(self.restored.card)
        self.batch_size, self.num_workers = batch_size, num_workers
        require(
            self.restored.ood_features or not reject_unknown,
            f"{checkpoint} holds no features of its training images, which rejecting unknown "
            "images needs. A run puts them into model_final.pth and model_best.pth as it finishes, "
            "unless train.store_known_images is off. Finish the run with --resume, or train again.",
        )
        self._ood_features = self.restored.ood_features if reject_unknown else None
        self._flipped = FlipAveraged(self.model) if flip_averaging else None
        # With a linear head, one forward pass gives both the features and the logits.
        self._head = linear_head(self.model) if self._ood_features and not flip_averaging else []

    def predict(self, inputs: Any, top_k: int = 5) -> list[Prediction]:
        """Predicts the classes or the numbers of images.

        Args:
            inputs: a file, a folder, a Pillow image, an H x W or H x W x 3 array (uint8, 16 bits or
                floats), encoded bytes, or any iterable of these.
            top_k: how many of the most probable classes each result lists.

        Returns:
            One `Prediction` for each image, in order. An unreadable image's has an `error`. A
            number is in its `value`, and several outputs are in its `outputs`, by column.

        Raises:
            UserError: if `inputs` or `top_k` is invalid.
        """
        return list(self.stream(LooseImages(inputs), top_k))

    __call__ = predict

    def embed(self, inputs: Any) -> np.ndarray:
        """Computes the features that the head receives.

        Args:
            inputs: images in any form that `predict` takes.

        Returns:
            A float32 array with one row for each image, in the same order as `predict`.

        Raises:
            UnreadableImage: if an image cannot be read. No row is ever left out.
        """
        require(hasattr(self.model, "features"), "Only a ClassificationNet gives features.")
        images, rows = LooseImages(inputs), []
        model: Any = self.model
        batches = self._batches(images)
        for batch, features in run_batches(lambda batch: model.features(batch[0]), batches):
            for index, why in sorted(batch.unreadable.items()):
                raise _unreadable(images, index, why)
            rows.append(features.float().cpu())
        return torch.cat(rows).numpy() if rows else np.empty((0, 0), np.float32)

    def explain(self, image: Any, target: str | None = None) -> np.ndarray:
        """Computes a heatmap of the parts of an image that support a class, or raise a number.

        Args:
            image: one image, in any form that `predict` takes.
            target: the name of the class. By default, it is the most probable one. A model with
                several outputs needs the name of a column, or `COLUMN=CLASS`.

        Returns:
            A float32 array from 0 to 1, with the height and width of the upright image.

        Raises:
            UnreadableImage: if the image cannot be read.
            UserError: if the class is unknown, or the network has no feature map.
        """
        images = self._prepared(LooseImages(image))
        require(len(images) == 1, f"explain takes one image, not {len(images)}.")
        number, output = self.heatmap_subject(target)
        if output:
            (result,) = self.stream(images)
            if result.error is not None:
                raise _unreadable(images, 0, result.error)
            number = self.explained_logit(result, output)
        try:
            picture, transform = images.open(0), self.restored.transform
            return explain(
                self.model, picture, transform, number, num_classes=len(self.classes) or None
            )
        except OSError as error:
            raise _unreadable(images, 0, str(error)) from None

    def heatmap_subject(self, target: str | None) -> tuple[int | None, Decoder | None]:
        """Returns the logit that `target` names, or else the output whose prediction it asks for.

        Both are None if the model has one output and there is no `target`.
        """
        outputs = {each.part.name: each for each in self.decoder.outputs}
        if self.decoder in outputs.values() or target in self.classes:
            return self.number_of(target), None
        hint = suggestion(target, [*outputs, *self.classes]) if target else ""
        require(
            target in outputs,
            (
                f"The model has no output {target!r}.{hint}"
                if target
                else "The model has several outputs."
            )
            + f" Name the one to explain with --explain-target (target= in Python): one of "
            f"{some_of(outputs)}, or COLUMN=CLASS for a given class.",
        )
        return None, outputs[str(target)]

    def explained_logit(self, result: Prediction, output: Decoder | None) -> int:
        """Returns the logit behind a result's prediction, for that output if there are several."""
        output = output or self.decoder
        if isinstance(result, MultiOutputPrediction):
            result = result.outputs[output.part.name]
        return (output.part.logits.start or 0) + output.explained_logit(result)

    def number_of(self, name: str | None) -> int | None:
        """Returns the index of a class among the logits, or None for None."""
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
        images.checks_range = not self._is_range_stated
        return images

    def _batches(self, images: LooseImages, rank: int = 0, num_ranks: int = 1) -> Iterator[Any]:
        if not len(images):
            return
        workers = self.num_workers
        loader = build_data_loader(self._prepared(images), self.batch_size, workers, training=False)
        loader.device = self.device
        # By default, load every batch here, even inside a distributed job.
        yield from loader.load(evaluation_steps(len(images), self.batch_size, rank, num_ranks))

    def stream(
        self, images: LooseImages, top_k: int = 5, rank: int = 0, num_ranks: int = 1
    ) -> Iterator[Prediction]:
        """Yields the same results as `predict`, one at a time, for this rank's turns of batches."""
        require(top_k > 0, f"top_k must be positive, not {top_k}.")
        for batch, outputs in run_batches(self._run, self._batches(images, rank, num_ranks)):
            done = {
                index: self.decoder.result_type(images.path(index), error=why)
                for index, why in batch.unreadable.items()
            }
            if batch.indices:
                scores, marks = outputs
                results = self.decoder.decode(list(map(images.path, batch.indices)), scores, top_k)
                for index, result, is_unknown in zip(batch.indices, results, marks):
                    done[index], result.unknown = result, is_unknown
            yield from (done[index] for index in sorted(done))

    def _run(self, batch: Any) -> tuple[torch.Tensor, list[bool | None]]:
        """Returns the calibrated scores, and whether each image is unlike the training images."""
        model: Any = self.model
        features = model.features(batch[0]) if self._ood_features else None
        if features is not None and self._head:
            outputs = apply_head(self._head, features)
        else:
            outputs = (self._flipped or model)(batch)
        scores = self.decoder.calibrated(outputs).cpu()
        if self._ood_features and features is not None:
            return scores, self._ood_features.is_unknown(features).tolist()
        return scores, [None] * len(scores)


def _unreadable(images: LooseImages, index: int, why: str) -> UnreadableImage:
    return UnreadableImage(
        f"Image {index} ({images.path(index)}) cannot be read: {why}. Mend it or leave it out; "
        "`predict` names all such images."
    )
