"""`Model` returns classes and probabilities, or numbers, for new images."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .cores import usable_cores
from .errors import UnreadableImage, UserError, require
from .images.deep import GivenRange, as_range
from .images.extent import check_picture
from .images.files import absolute_path, files_at
from .images.framing import OVERSAMPLING
from .images.inputs import InputReader, Item
from .images.picture import Picture, open_picture
from .images.render import Renderer, pillow_resize
from .metadata import read_metadata
from .outputs import result_of
from .providers import Runner, metadata_texts, open_runner
from .results import MultiOutputPrediction, NumberPrediction, Prediction

_READER = InputReader(absolute_path, files_at, open_picture)
_RENDERER = Renderer(pillow_resize)
_RESULT_TYPES = {"regression": NumberPrediction, "multi_output": MultiOutputPrediction}


class Model:
    """Runs an ONNX file that `classifiers export` wrote. Several threads may use it at once.

    Args:
        file: the file's path, or its content.
        reject_unknown: set each result's `unknown` to whether the image is unlike the training
            images. None does so if the file holds what that needs.
        flip_averaging: average the results for each image and its mirror image.
        intensity_range: the values of black and white in images of more than 8 bits, such as `[0,
            4095]`, or `image` to use each image's own range. By default, it is the model's.
        provider: `cpu`, another of ONNX Runtime's providers such as `cuda` or `coreml`, `openvino`,
            or `openvino-bf16`.
        batch_size: the most images in one forward pass.
        num_threads: how many cores to use. By default, it is all that the process may use.

    Attributes:
        classes, task, weights: as in `classifiers.Predictor`.
        rejects_unknown: whether the results have `unknown`.

    Raises:
        UserError: if the file cannot be read, or lacks something that the arguments need.
    """

    def __init__(
        self,
        file: str | os.PathLike[str] | bytes,
        *,
        reject_unknown: bool | None = False,
        flip_averaging: bool = False,
        intensity_range: GivenRange = None,
        provider: str = "cpu",
        batch_size: int = 4,
        num_threads: int | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.num_threads = usable_cores() if num_threads is None else num_threads
        require(
            min(self.batch_size, self.num_threads) > 0,
            "batch_size and num_threads must be positive.",
        )
        name, data = ("The model", file) if isinstance(file, bytes) else (str(file), _read(file))
        self.metadata = metadata = read_metadata(metadata_texts(data, name), name)
        self.classes, self.task, self.weights = metadata.classes, metadata.task, metadata.weights
        require(
            metadata.known or not reject_unknown,
            f"{name} holds no features of its training images, which rejecting unknown images "
            "needs. Export it again, from a checkpoint with which `classifiers predict "
            "--reject-unknown` works.",
        )
        self._known = metadata.known if reject_unknown or reject_unknown is None else None
        self.rejects_unknown, self._averages_flips = self._known is not None, flip_averaging
        self._stated_range = as_range(intensity_range)
        data += self._known.declaration if self._known else b""
        self._runner = open_runner(data, provider, self.num_threads)
        # With enough images, a forward pass on each core is faster than one pass on all cores.
        is_split = provider.lower().startswith("cpu") and self.num_threads > 1
        self._for_one_core: bytes | Runner = data if is_split else self._runner
        self._lock = threading.Lock()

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
            UserError: if `top_k` is invalid, or an image's intensity range is in doubt.
        """
        require(top_k > 0, f"top_k must be positive, not {top_k}.")
        items = _READER.items(inputs)
        if len(items) < 2:
            return self.predict_batch(items, top_k)
        size = min(self.batch_size, -(-len(items) // self.num_threads))
        batches = (items[start : start + size] for start in range(0, len(items), size))
        is_busy = len(items) >= self.num_threads
        with ThreadPoolExecutor(self.num_threads) as pool:
            parts = pool.map(lambda batch: self.predict_batch(batch, top_k, is_busy), batches)
            return [result for part in parts for result in part]

    __call__ = predict

    def predict_batch(
        self, items: Sequence[Item], top_k: int, is_busy: bool = False
    ) -> list[Prediction]:
        """Decodes these images in the calling thread, and runs them in one forward pass.

        Args:
            is_busy: whether the other cores have batches of their own.
        """
        images = np.empty((len(items), 3, *self.metadata.framing.size), np.uint8)
        results: dict[int, Prediction] = {}
        readable: list[int] = []
        for index, (name, open_image) in enumerate(items):
            try:
                self.draw(self.ranged(name, open_image()), images[len(readable)])
                readable.append(index)
            except UnreadableImage as error:
                results[index] = _RESULT_TYPES.get(self.task, Prediction)(name, error=str(error))
        if readable:
            scores, distances = self.run(images[: len(readable)], is_busy)
            for row, index in enumerate(readable):
                result = result_of(self.metadata.outputs, items[index][0], scores[row], top_k)
                if self._known and distances is not None:
                    result.unknown = bool(distances[row] > self._known.threshold)
                results[index] = result
        return [results[index] for index in range(len(items))]

    def run(
        self, images: np.ndarray, is_busy: bool = False
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Takes N x 3 x height x width uint8 images that are already cropped and resized.

        Returns:
            Their scores, and their distances from the training images if `rejects_unknown`.
        """
        runner = self._one_core_runner() if is_busy else self._runner
        outputs = runner(images)
        scores = outputs[0]
        if self._averages_flips:
            scores = (scores + runner(images[..., ::-1].copy())[0]) / 2
        return scores, self._known.distances(outputs[-1]) if self._known else None

    def _one_core_runner(self) -> Runner:
        with self._lock:
            if isinstance(self._for_one_core, bytes):  # it is loaded on first use, to save memory
                self._for_one_core = open_runner(self._for_one_core, "cpu", 1)
            return self._for_one_core

    def ranged(self, name: str, picture: Picture) -> Picture:
        """Applies the intensity range. Raises `UserError` if it is in doubt for this picture."""
        if self._stated_range is None:
            check_picture(name, picture, self.metadata.intensity_range)
        return picture.ranged(self._stated_range or self.metadata.intensity_range)

    def draw(self, picture: Picture, out: np.ndarray) -> None:
        """Writes the cropped and resized picture into `out`, a 3 x height x width array."""
        framing, interpolation = self.metadata.framing, self.metadata.interpolation
        crop, window = framing.crop(*picture.size), framing.window(picture, out)
        _RENDERER.render(picture, crop, window, interpolation, OVERSAMPLING)


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
