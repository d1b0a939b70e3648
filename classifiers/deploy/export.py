"""ONNX and `torch.export` files, checked against the checkpoint before they are written."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from classifiers.data import EvalTransform
from classifiers.deploy.restore import Restored
from classifiers.errors import UserError, import_extra, require
from classifiers.files import atomic_write
from classifiers.modeling import ClassificationNet
from classifiers.modeling.tasks import task_named
from classifiers.sizes import Size, shape_of

FORMAT_VERSION = 2  # a file has the lowest that holds its card
_TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is more
Runner = Callable[[torch.Tensor], list[torch.Tensor]]  # from images to a file's outputs


class _Standalone(nn.Module):
    def __init__(self, restored: Restored) -> None:
        super().__init__()
        self.net, self.restored = restored.model, restored
        self.outputs = output_names(restored)

    def forward(self, images: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        logits = self.restored.logits((images, None))
        return (logits, predicted(self.restored, logits)) if "predicted" in self.outputs else logits


def output_names(restored: Restored) -> list[str]:
    return ["logits", "predicted"] if restored.thresholds else ["logits"]


def predicted(restored: Restored, logits: torch.Tensor) -> torch.Tensor:
    return restored.decisions(task_named(restored.card.task).probabilities(logits))


def export(restored: Restored, path: Path) -> float:
    """Writes a model from N x 3 x height x width uint8 `images` to its `output_names`.

    Returns the largest difference between its logits and the checkpoint's.
    """
    data, error = convert(restored, path)
    with atomic_write(path) as file:
        file.write(data)
    return error


def convert(restored: Restored, path: Path) -> tuple[bytes, float]:
    """What `export` writes, and what it returns."""
    net, transform, calibration = restored.model, restored.transform, restored.card.calibration
    require(path.suffix in _WRITERS, f"The output must end in .onnx or .pt2, unlike {path}.")
    if not (isinstance(net, ClassificationNet) and type(transform) is EvalTransform):
        raise UserError("Only a ClassificationNet that was evaluated with EvalTransform exports.")
    metadata = {
        "format_version": restored.card.format_version,
        "task": restored.card.task,
        "class_names": restored.classes,
        "image_size": transform.size,
        "resize": transform.resize,
        **{key: getattr(transform, key) for key in ("crop_ratio", "interpolation", "squash")},
        "pad": transform.pad,
        "intensity_range": transform.intensity_range,
        "weights": restored.weights,
        "calibration": calibration and vars(calibration),
    }
    # A fused attention kernel has other strides than its traced form, which breaks BEiT's export.
    with quiet(), sdpa_kernel(SDPBackend.MATH), _explain_failure(path):
        data, run = _WRITERS[path.suffix](
            _Standalone(restored).eval(), _images(2, transform.size), metadata
        )

    worst = 0.0
    for count in (1, 5):  # neither is the size that was traced
        images = _images(count, transform.size)
        with torch.no_grad():
            expected = restored.logits((images, None))
            logits, *masks = run(images)
        error = float((logits - expected).abs().max())
        require(
            error <= _TOLERANCE * max(float(expected.abs().max()), 1),
            f"The exported model's logits differ from the checkpoint's by {error:.3g}, so {path} "
            "was not written. Try the other format (.onnx or .pt2).",
        )
        require(  # from its own logits, since rounding may carry them over a threshold
            all(torch.equal(mask, predicted(restored, logits)) for mask in masks),
            f"The exported model applies the thresholds wrongly, so {path} was not written. "
            "Try the other format (.onnx or .pt2).",
        )
        worst = max(worst, error)
    return data, worst


def _images(count: int, size: Size) -> torch.Tensor:
    """Patches of colour. Pure noise would look alike to a network, and hide differences."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return (255 * F.interpolate(coarse, shape_of(size), mode="bilinear")).to(torch.uint8)


def onnx_packages() -> list[ModuleType]:
    names = ("onnx", "onnxscript", "onnxruntime")
    return [import_extra(name, "export", " ".join(names)) for name in names]


def onnx_runner(data: bytes) -> Runner:
    """On the CPU, with PyTorch's number of threads."""
    *_, runtime = onnx_packages()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows another
    session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return lambda images: list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))


def _onnx(
    model: _Standalone, example: torch.Tensor, metadata: dict[str, Any]
) -> tuple[bytes, Runner]:
    onnx_packages()
    program = torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=model.outputs,
        dynamic_shapes=({0: "batch"},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return (data := proto.SerializeToString()), onnx_runner(data)


def _pt2(
    model: _Standalone, example: torch.Tensor, metadata: dict[str, Any]
) -> tuple[bytes, Runner]:
    program = torch.export.export(
        model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    torch.export.save(
        program, stream := io.BytesIO(), extra_files={"metadata.json": json.dumps(metadata)}
    )
    run = torch.export.load(io.BytesIO(data := stream.getvalue())).module()
    return data, lambda images: list(run(images)) if len(model.outputs) > 1 else [run(images)]


_WRITERS = {".onnx": _onnx, ".pt2": _pt2}


@contextlib.contextmanager
def _explain_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"PyTorch cannot export this network to {path}: {cause}. Try .pt2."
        ) from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn about their own internals."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    # With no handler, their `logging.warning` would add one to the console, for good.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(before)
