"""Exports an int8 ONNX model, after comparing its score with that of the float32 model."""

import dataclasses
import json
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from classifiers.data import Batch, ImageDataset, build_data_loader
from classifiers.data.loading.sampler import scramble
from classifiers.deploy.decoding import ClassDecoder, Decoder, decoder_for
from classifiers.deploy.export import convert, import_onnx, runtime_model
from classifiers.deploy.export_check import check_runtime
from classifiers.deploy.gain import truth_of
from classifiers.deploy.int8_choice import choose_layers
from classifiers.deploy.int8_graph import quantized
from classifiers.deploy.restore import Restored
from classifiers.inference.loop import readable_batches
from classifiers.runtime import Model
from classifiers.utils.errors import require
from classifiers.utils.files import atomic_write

CALIBRATION_IMAGES, SCORED_IMAGES = 128, 2000  # at most
_BATCH_SIZE, _TIMED_RUNS = 8, 15


@dataclass(frozen=True)
class Measured:
    """One model's size in bytes, its time in seconds for one image, and its score from 0 to 1."""

    size: int
    seconds: float
    score: float


class Comparison(NamedTuple):
    """One score of both models.

    Attributes:
        metric: the name of the score, after the name of its output if there are several.
        num_images: the number of images whose label is known.
        num_changed: how many of them got another class from the int8 model. None for a number.
    """

    metric: str
    original: float
    int8: float
    num_images: int
    num_changed: int | None = None

    @property
    def loss(self) -> float:
        """The drop in score, in percentage points."""
        return round(100 * (self.original - self.int8), 6)

    def row(self) -> tuple[str, ...]:
        remark = f" on {self.num_images:,} images"
        if self.num_changed is not None:
            remark = f"; {self.num_changed:,} of {self.num_images:,} predictions changed"
        change = f"{0 - self.loss:+.2f} points{remark}"
        return self.metric, f"{self.original:.2%}", f"{self.int8:.2%}", change


@dataclass(frozen=True)
class Int8Report:
    """Compares the int8 model with the float32 original.

    Attributes:
        metric: the name of the score. Of several scores, it is the one that drops most.
        num_images: the number of images that were scored.
        num_changed: how many of them got another class from the int8 model. None for a number.
        num_threads: the number of CPU threads used for timing.
        comparisons: every score.
        layers: how many layers are in int8, and how many could have been.
    """

    original: Measured
    int8: Measured
    metric: str
    num_images: int
    num_changed: int | None
    num_threads: int
    comparisons: Sequence[Comparison]
    layers: tuple[int, int] = (0, 0)

    @property
    def loss(self) -> float:
        """The drop in score, in percentage points."""
        return round(100 * (self.original.score - self.int8.score), 6)

    def __str__(self) -> str:
        before, after = self.original, self.int8
        rows: list[tuple[str, ...]] = [
            ("", "float32", "int8", ""),
            (
                "size",
                *(f"{model.size / 1e6:,.2f} MB" for model in (before, after)),
                f"{after.size / before.size:.0%} of the size, with {self.layers[0]} of "
                f"{self.layers[1]} layers in int8",
            ),
            (
                "an image",
                *(f"{1000 * model.seconds:,.2f} ms" for model in (before, after)),
                f"{before.seconds / after.seconds:.1f} times the speed, on this CPU with "
                f"{self.num_threads} thread{'s' * (self.num_threads > 1)}",
            ),
            *(comparison.row() for comparison in self.comparisons),
        ]
        width = max(len(row[0]) for row in rows) + 1
        return "\n".join(f"{a:{width}}{b:>11}{c:>11}   {d}".rstrip() for a, b, c, d in rows)


def export_int8(
    restored: Restored, path: Path, train: ImageDataset, val: ImageDataset, max_loss: float
) -> tuple[float, Int8Report]:
    """Quantises on `train`, scores on `val`, and writes the int8 model.

    Returns:
        The largest error in the float32 export's logits, and the comparison of the two models.

    Raises:
        UserError: if a score drops by more than `max_loss` percentage points.
    """
    original, error = convert(restored, path)
    training = (batch[0].numpy() for batch in _batches(train, CALIBRATION_IMAGES, "calibrating"))
    model = import_onnx().load_from_string(original)
    choice = choose_layers(
        model, np.concatenate(list(training)), decoder_for(restored.card), max_loss
    )
    model = quantized(model, choice.layers, choice.statistics)
    model.metadata_props.add(key="quantization", value=json.dumps("int8"))
    scored = _batches(val, SCORED_IMAGES, "scoring")
    report, shift = _compare(restored, (original, model.SerializeToString()), scored)
    report = dataclasses.replace(report, layers=(len(choice.layers), choice.num_layers))
    require(
        report.loss <= max_loss,
        f"int8 loses {report.loss:.2f} points of {report.metric}, more than the {max_loss:g} "
        f"allowed, so {path} was not written.\n{report}\nTo accept that, set --max-loss "
        f"(max_loss= in Python) to {math.ceil(10 * report.loss) / 10:g}.",
    )
    for entry in (entry for entry in model.metadata_props if entry.key == "unknown"):
        known = json.loads(entry.value)
        entry.value = json.dumps(known | {"threshold": known["threshold"] + shift})
    check_runtime(restored, runtime_model(data := model.SerializeToString()), path, is_exact=False)
    with atomic_write(path) as file:
        file.write(data)
    return error, report


def _batches(dataset: ImageDataset, limit: int, title: str) -> Iterator[Batch]:
    """Yields the readable images of a fixed random sample of at most `limit` images."""
    chosen, count = scramble(0, np.arange(len(dataset))).argsort()[:limit], 0
    loader = build_data_loader(dataset, _BATCH_SIZE, training=False)
    for batch in readable_batches(loader, chosen, title):
        count += 1
        yield batch
    loader.require_readable(loader.failed, len(chosen))
    require(count, f"None of these can be read: {dataset}. `classifiers check` says why.")


def _compare(
    restored: Restored, files: Sequence[bytes], batches: Iterator[Batch]
) -> tuple[Int8Report, float]:
    """Scores both models. Also returns how much further from the training images int8 puts the
    most distant validation images, which decide the threshold for unknown ones."""
    decoder, models = decoder_for(restored.card), list(map(runtime_model, files))
    parts, distances = [], []
    for images, labels in batches:
        scores, of_batch = zip(*(model.run(images.numpy()) for model in models))
        parts.append((labels, *map(torch.from_numpy, scores)))
        distances.append(of_batch)
    labels, *all_scores = map(torch.cat, zip(*parts))
    rows = [row for output in decoder.outputs for row in _score(output, labels, all_scores)]
    worst = max(rows, key=lambda comparison: comparison.loss)
    # Alternate between the models, so that a busy machine slows both equally.
    rounds = [[_seconds(model, images[:1]) for model in models] for _ in range(_TIMED_RUNS)]
    seconds = map(statistics.median, zip(*rounds))
    original, int8 = map(Measured, map(len, files), seconds, (worst.original, worst.int8))
    counts = worst.num_images, worst.num_changed, torch.get_num_threads()
    shift = 0.0
    if restored.ood_features:
        furthest = np.sort(np.concatenate(distances, 1))[:, -max(len(labels) // 10, 1) :]
        shift = float((furthest[1] - furthest[0]).mean())
    return Int8Report(original, int8, worst.metric, *counts, rows), shift


def _score(
    output: Decoder, labels: torch.Tensor, scores: Sequence[torch.Tensor]
) -> Iterator[Comparison]:
    """Scores one output of both models, on the images whose label for it is known."""
    part = output.part
    labels = part.labels_in(labels)
    is_known = ~labels.reshape(len(labels), -1).isnan().all(1)
    labels, count = labels[is_known], int(is_known.sum())
    original, int8 = (each[is_known, part.logits] for each in scores)
    prefix = "" if part.column is None else f"{part.name}: "
    if isinstance(output, ClassDecoder):
        require(count, _cannot_score(part.name))
        truth = truth_of(output.task, labels, original)
        masks = [output.decisions(each) for each in (original, int8)]
        before, after = (output.task.score_decisions(m & ~truth.isnan(), truth == 1) for m in masks)
        num_changed = int((masks[0] != masks[1]).any(1).sum())
        yield Comparison(prefix + output.task.decision_metric, before, after, count, num_changed)
        return
    require(len(labels.unique()) > 1, _cannot_score(part.name))
    errors = torch.stack([(each.flatten() - labels.flatten()).abs() for each in (original, int8)])
    before, after = (
        1 - errors.double().square().mean(1) / labels.double().var(correction=0)
    ).tolist()
    yield Comparison(f"{prefix}R²", before, after, count)
    if (margin := output.calibration.margin) is not None:
        before, after = (errors <= margin).double().mean(1).tolist()
        yield Comparison(f"{prefix}interval coverage", before, after, count)


def _cannot_score(name: str) -> str:
    return (
        f"The int8 model cannot be scored, since the validation images have no labels for {name}, "
        "or only one value. Give --int8 (int8= in Python) a dataset that has more."
    )


def _seconds(model: Model, images: torch.Tensor) -> float:
    start = time.perf_counter()
    model.run(images.numpy())
    return time.perf_counter() - start
