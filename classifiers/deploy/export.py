"""ONNX and `torch.export` files, checked against the checkpoint before they are written."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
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
from classifiers.sizes import Size, shape_of

FORMAT_VERSION = 2  # a file has the lowest that holds its card
_TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is more
Runner = Callable[[torch.Tensor], torch.Tensor]


class _Standalone(nn.Module):
    def __init__(self, restored: Restored) -> None:
        super().__init__()
        self.net, self.restored = restored.model, restored

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.restored.logits((images, None))


def export(restored: Restored, path: Path) -> float:
    """Writes a model from N x 3 x height x width uint8 `images` to `logits`.

    Returns the largest difference between its logits and the checkpoint's.
    """
    net, transform = restored.model, restored.transform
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
    }
    # A fused attention kernel has other strides than its traced form, which breaks BEiT's export.
    with _quiet(), sdpa_kernel(SDPBackend.MATH), _explain_failure(path):
        data, run = _WRITERS[path.suffix](
            _Standalone(restored).eval(), _images(2, transform.size), metadata
        )

    worst = 0.0
    for count in (1, 5):  # neither is the size that was traced
        images = _images(count, transform.size)
        with torch.no_grad():
            expected = restored.logits((images, None))
            error = float((run(images) - expected).abs().max())
        require(
            error <= _TOLERANCE * max(float(expected.abs().max()), 1),
            f"The exported model's logits differ from the checkpoint's by {error:.3g}, so {path} "
            "was not written. Try the other format (.onnx or .pt2).",
        )
        worst = max(worst, error)
    with atomic_write(path) as file:
        file.write(data)
    return worst


def _images(count: int, size: Size) -> torch.Tensor:
    """Patches of colour. Pure noise would look alike to a network, and hide differences."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return (255 * F.interpolate(coarse, shape_of(size), mode="bilinear")).to(torch.uint8)


def _onnx(
    model: nn.Module, example: torch.Tensor, metadata: dict[str, Any]
) -> tuple[bytes, Runner]:
    names = ("onnx", "onnxscript", "onnxruntime")
    *_, runtime = (import_extra(name, "export", " ".join(names)) for name in names)
    program = torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=["logits"],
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
    session = runtime.InferenceSession(
        data := proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return data, lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _pt2(model: nn.Module, example: torch.Tensor, metadata: dict[str, Any]) -> tuple[bytes, Runner]:
    program = torch.export.export(
        model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    torch.export.save(
        program, stream := io.BytesIO(), extra_files={"metadata.json": json.dumps(metadata)}
    )
    return stream.getvalue(), torch.export.load(io.BytesIO(stream.getvalue())).module()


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
def _quiet() -> Iterator[None]:
    """The exporters warn about their own internals."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
