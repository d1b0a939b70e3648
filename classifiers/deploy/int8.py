"""Exports an int8 ONNX model, after comparing its score with that of the float32 model."""

import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from classifiers.data import Batch, ImageDataset, build_data_loader
from classifiers.data.loading.sampler import scramble
from classifiers.deploy.decoding import ClassDecoder, Decoder, decoder_for
from classifiers.deploy.export import Runner, convert, onnx_packages, onnx_runner, quiet
from classifiers.deploy.gain import truth_of
from classifiers.deploy.restore import Restored
from classifiers.inference.loop import readable_batches, run_batches
from classifiers.utils.errors import require
from classifiers.utils.files import atomic_write, explain_write_errors

CALIBRATION_IMAGES, SCORED_IMAGES = 256, 2000  # at most
_BATCH_SIZE, _TIMED_RUNS = 8, 15
_PRODUCTS = ("Gemm", "MatMul")
_AFTER_CONVOLUTIONS = ("Add", "Clip", "Concat", "MaxPool", "Relu")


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
    """

    original: Measured
    int8: Measured
    metric: str
    num_images: int
    num_changed: int | None
    num_threads: int
    comparisons: Sequence[Comparison]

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
                f"{after.size / before.size:.0%} of the size",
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
    quantized = _quantize(original, _batches(train, CALIBRATION_IMAGES, "calibrating"))
    report = _compare(restored, (original, quantized), _batches(val, SCORED_IMAGES, "scoring"))
    require(
        report.loss <= max_loss,
        f"int8 loses {report.loss:.2f} points of {report.metric}, more than the {max_loss:g} "
        f"allowed, so {path} was not written.\n{report}\nTo accept that, set --max-loss "
        f"(max_loss= in Python) to {math.ceil(10 * report.loss) / 10:g}.",
    )
    with atomic_write(path) as file:
        file.write(quantized)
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


def _quantize(original: bytes, batches: Iterator[Batch]) -> bytes:
    onnx, *_ = onnx_packages()
    from onnxruntime import quantization

    images = ({"images": batch[0].numpy()} for batch in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(images, None)

    model = onnx.load_from_string(original)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    with explain_write_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        with quiet():
            quantization.quantize_static(
                model,
                file := Path(folder, "int8.onnx"),
                Reader(),
                op_types_to_quantize=["Conv", *_PRODUCTS, *_AFTER_CONVOLUTIONS],
                nodes_to_quantize=_nodes_to_quantize(model.graph),
                per_channel=True,
                reduce_range=True,  # x86 without VNNI adds pairs of products in 16 bits
                activation_type=quantization.QuantType.QUInt8,
                extra_options={
                    "CalibMovingAverage": True,  # otherwise one outlier would widen every range
                    # The logits keep their precision, and are never clipped.
                    "OpTypesToExcludeOutputQuantization": list(_PRODUCTS),
                },
            )
        model = onnx.load(file)
    onnx.helper.set_model_props(model, metadata | {"quantization": json.dumps("int8")})
    return model.SerializeToString()


def _nodes_to_quantize(graph: Any) -> list[str]:
    """Returns the nodes that have weights, and the nodes between convolutions.

    A transformer's attention, normalisation and residual stream stay in float, because their
    outliers do not fit in 8 bits.
    """
    constants = {tensor.name for tensor in graph.initializer}
    names: list[str] = []
    in_8_bits: set[str] = set()
    for node in graph.node:
        has_weights = len(node.input) > 1 and node.input[1] in constants
        has_int8_inputs = in_8_bits.issuperset(
            node.input[:1] if node.op_type == "Clip" else node.input
        )
        if node.op_type in _PRODUCTS and has_weights:
            names.append(node.name)
        elif node.op_type == "Conv" or (node.op_type in _AFTER_CONVOLUTIONS and has_int8_inputs):
            names.append(node.name)
            in_8_bits.update(node.output)
    return names


def _compare(restored: Restored, files: Sequence[bytes], batches: Iterator[Batch]) -> Int8Report:
    decoder, runners = decoder_for(restored.card), list(map(onnx_runner, files))

    def forward(batch: Batch) -> list[torch.Tensor]:
        return [run(batch[0])[0] for run in runners]

    parts = []
    for batch, scores in run_batches(forward, batches):
        images, labels = batch
        parts.append((labels, *scores))
    labels, *scores = map(torch.cat, zip(*parts))
    comparisons = [row for output in decoder.outputs for row in _score(output, labels, scores)]
    worst = max(comparisons, key=lambda comparison: comparison.loss)
    # Alternate between the models, so that a busy machine slows both equally.
    rounds = [[_seconds(run, images[:1]) for run in runners] for _ in range(_TIMED_RUNS)]
    seconds = map(statistics.median, zip(*rounds))
    original, int8 = map(Measured, map(len, files), seconds, (worst.original, worst.int8))
    counts = worst.num_images, worst.num_changed, torch.get_num_threads()
    return Int8Report(original, int8, worst.metric, *counts, comparisons)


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


def _seconds(run: Runner, images: torch.Tensor) -> float:
    start = time.perf_counter()
    run(images)
    return time.perf_counter() - start
