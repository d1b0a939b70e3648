"""ONNX with 8-bit weights and activations, scored beside the original before it is written."""

import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from classifiers.data import Batch, ImageDataset, build_data_loader
from classifiers.data.sampler import scramble
from classifiers.deploy.export import Runner, convert, onnx_packages, onnx_runner, predicted, quiet
from classifiers.deploy.restore import Restored
from classifiers.errors import require
from classifiers.evaluation.passes import readable_batches
from classifiers.files import atomic_write, explain_write_errors
from classifiers.modeling.tasks import task_named

CALIBRATION_IMAGES, SCORED_IMAGES = 256, 2000  # at most
_BATCH_SIZE, _TIMED_RUNS = 8, 15
_PRODUCTS = ("Gemm", "MatMul")
_AFTER_CONVOLUTIONS = ("Add", "Clip", "Concat", "MaxPool", "Relu")


@dataclass(frozen=True)
class Measured:
    """`score` is from 0 to 1, and `seconds` is for one image."""

    size: int
    seconds: float
    score: float


@dataclass(frozen=True)
class Int8Report:
    """`num_changed` of the `num_images` that were scored have another prediction in int8."""

    original: Measured
    int8: Measured
    metric: str
    num_images: int
    num_changed: int
    num_threads: int

    @property
    def loss(self) -> float:
        """In percentage points."""
        return round(100 * (self.original.score - self.int8.score), 6)

    def __str__(self) -> str:
        before, after = self.original, self.int8
        rows = [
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
            (
                self.metric,
                *(f"{model.score:.2%}" for model in (before, after)),
                f"{0 - self.loss:+.2f} points; {self.num_changed:,} of {self.num_images:,} "
                "predictions changed",
            ),
        ]
        return "\n".join("{:9}{:>11}{:>11}   {}".format(*row).rstrip() for row in rows)


def export_int8(
    restored: Restored, path: Path, train: ImageDataset, val: ImageDataset, max_loss: float
) -> tuple[float, Int8Report]:
    """Returns what `export` does, for the float32 model, and how the two compare."""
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
    """The readable images of a random sample, which is the same every time."""
    chosen, count = scramble(0, np.arange(len(dataset))).argsort()[:limit], 0
    loader = build_data_loader(dataset, _BATCH_SIZE, training=False)
    for batch in readable_batches(loader, chosen, title):
        count += 1
        yield batch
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
                    "CalibMovingAverage": True,  # or one odd image would widen every range
                    # The logits keep their precision, and are never clipped.
                    "OpTypesToExcludeOutputQuantization": list(_PRODUCTS),
                },
            )
        model = onnx.load(file)
    onnx.helper.set_model_props(model, metadata | {"quantization": json.dumps("int8")})
    return model.SerializeToString()


def _nodes_to_quantize(graph: Any) -> list[str]:
    """The layers with weights, and what lies between convolutions. A transformer's attention,
    norms and residual stream have outliers that 8 bits do not hold."""
    constants = {tensor.name for tensor in graph.initializer}
    names: list[str] = []
    in_8_bits: set[str] = set()
    for node in graph.node:
        has_weights = len(node.input) > 1 and node.input[1] in constants
        follows = in_8_bits.issuperset(node.input[:1] if node.op_type == "Clip" else node.input)
        if node.op_type in _PRODUCTS and has_weights:
            names.append(node.name)
        elif node.op_type == "Conv" or (node.op_type in _AFTER_CONVOLUTIONS and follows):
            names.append(node.name)
            in_8_bits.update(node.output)
    return names


def _compare(restored: Restored, files: Sequence[bytes], batches: Iterator[Batch]) -> Int8Report:
    task, runners = task_named(restored.card.task), list(map(onnx_runner, files))
    right, possible = torch.zeros(2, 2, dtype=torch.int64)
    num_images = num_changed = 0
    for images, labels in batches:
        logits = [run(images)[0] for run in runners]
        masks = torch.stack([predicted(restored, each) for each in logits])
        truth = task.soft(task.targets(labels, logits[0]), logits[0]).bool()
        if task.is_exclusive:
            right += (masks == truth).all(2).sum(1)
            possible += len(truth)
        else:
            right += 2 * (masks & truth).sum((1, 2))
            possible += masks.sum((1, 2)) + truth.sum()
        num_images += len(truth)
        num_changed += int((masks[0] != masks[1]).any(1).sum())
    # In turns, so that a busy machine slows both alike.
    rounds = [[_seconds(run, images[:1]) for run in runners] for _ in range(_TIMED_RUNS)]
    scores = (right.double() / possible.clamp(min=1)).tolist()
    original, int8 = map(Measured, map(len, files), map(statistics.median, zip(*rounds)), scores)
    metric = "accuracy" if task.is_exclusive else "micro F1"
    return Int8Report(original, int8, metric, num_images, num_changed, torch.get_num_threads())


def _seconds(run: Runner, images: torch.Tensor) -> float:
    start = time.perf_counter()
    run(images)
    return time.perf_counter() - start
