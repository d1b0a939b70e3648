"""Exports a model to ONNX or `torch.export`, and checks the result before writing it."""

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

from classifiers.checkpoint import FORMAT_VERSION
from classifiers.data import EvalTransform
from classifiers.deploy.decoding import Decoder, NumberDecoder, decoder_for
from classifiers.deploy.restore import Restored
from classifiers.modeling import ClassificationNet
from classifiers.utils.errors import UserError, import_extra, require
from classifiers.utils.files import atomic_write
from classifiers.utils.sizes import Size, shape_of

_TOLERANCE = 1e-3  # relative to the largest logit, or to 1 if that is larger
_ROUNDING = 2 * torch.finfo(torch.float32).eps  # of a value in the user's units, relative to it
Runner = Callable[[torch.Tensor], list[torch.Tensor]]  # runs an exported model on images


class _Standalone(nn.Module):
    """The module that is exported: uint8 images in, calibrated scores and any decisions out."""

    def __init__(self, restored: Restored) -> None:
        super().__init__()
        self.net, self.decoder = restored.model, decoder_for(restored.card)
        self.outputs = output_names(restored)

    def forward(self, images: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        scores = self.decoder.calibrated(self.net((images, None)))
        return (scores, self.decoder.decisions(scores)) if len(self.outputs) > 1 else scores


def output_names(restored: Restored) -> list[str]:
    decoder = decoder_for(restored.card)
    return [decoder.export_name, *(["predicted"] if decoder.calibration.thresholds else [])]


def export(restored: Restored, path: Path) -> float:
    """Writes a model that maps N x 3 x height x width uint8 `images` to its `output_names`.

    Returns:
        The largest difference between the exported model's logits and the checkpoint's. For a
        number, it is in standard deviations of the training values.

    Raises:
        UserError: if the model cannot be exported, or the export gives different results.
    """
    data, error = convert(restored, path)
    with atomic_write(path) as file:
        file.write(data)
    return error


def convert(restored: Restored, path: Path) -> tuple[bytes, float]:
    """Exports in memory. Returns the file's bytes and the largest difference in logits."""
    net, transform, calibration = restored.model, restored.transform, restored.card.calibration
    require(path.suffix in _WRITERS, f"The output must end in .onnx or .pt2, unlike {path}.")
    if not (isinstance(net, ClassificationNet) and type(transform) is EvalTransform):
        raise UserError("Only a ClassificationNet that was evaluated with EvalTransform exports.")
    metadata = {
        "format_version": FORMAT_VERSION,
        "task": restored.card.task,
        "class_names": restored.classes,
        "image_size": transform.size,
        "resize": transform.resize,
        **{key: getattr(transform, key) for key in ("crop_ratio", "interpolation", "squash")},
        "pad": transform.pad,
        "intensity_range": transform.intensity_range,
        "weights": restored.weights,
        "calibration": calibration and calibration.to_dict(),
    }
    if targets := restored.card.targets:
        metadata["targets"] = [target.to_dict() for target in targets]
    # A fused attention kernel has other strides than its traced form, which breaks BEiT's export.
    with quiet(), sdpa_kernel(SDPBackend.MATH), _explain_failure(path):
        data, run = _WRITERS[path.suffix](
            _Standalone(restored).eval(), _images(2, transform.size), metadata
        )

    worst, decoder = 0.0, decoder_for(restored.card)
    for count in (1, 5):  # batch sizes other than the traced one
        images = _images(count, transform.size)
        with torch.no_grad():
            expected = decoder.calibrated(net((images, None)))
            scores, *masks = run(images)
        error, largest = _difference(decoder, scores, expected)
        require(
            error <= _TOLERANCE * max(largest, 1),
            f"The exported model's logits differ from the checkpoint's by {error:.3g}, so {path} "
            "was not written. Try the other format (.onnx or .pt2).",
        )
        require(  # use the export's logits, since rounding may cross a threshold
            all(torch.equal(mask, decoder.decisions(scores)) for mask in masks),
            f"The exported model applies the thresholds wrongly, so {path} was not written. "
            "Try the other format (.onnx or .pt2).",
        )
        worst = max(worst, error)
    return data, worst


def _difference(
    decoder: Decoder, scores: torch.Tensor, expected: torch.Tensor
) -> tuple[float, float]:
    """Returns the largest difference in logits, and the largest expected logit.

    Numbers are standardised again, so that the check does not depend on their units.
    """
    errors, sizes = (scores - expected).abs(), expected.abs()
    for output in decoder.outputs:
        if isinstance(output, NumberDecoder):
            columns, target = output.part.logits, output.part.task.targets[0]
            beyond_rounding = errors[:, columns] - _ROUNDING * abs(target.mean)
            errors[:, columns] = beyond_rounding.clamp(min=0) / target.std
            sizes[:, columns] = (expected[:, columns] - target.mean).abs() / target.std
    return float(errors.max()), float(sizes.max())


def _images(count: int, size: Size) -> torch.Tensor:
    """Returns test images of smooth colour patches.

    Images of pure noise would all look alike to a network, which would hide differences.
    """
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return (255 * F.interpolate(coarse, shape_of(size), mode="bilinear")).to(torch.uint8)


def onnx_packages() -> list[ModuleType]:
    names = ("onnx", "onnxscript", "onnxruntime")
    return [import_extra(name, "export", " ".join(names)) for name in names]


def onnx_runner(data: bytes) -> Runner:
    """Returns a function that runs the ONNX model on the CPU, with PyTorch's number of threads."""
    *_, runtime = onnx_packages()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads must not spin, because that would slow down another session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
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
    _remove_annotations(proto)
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return (data := proto.SerializeToString()), onnx_runner(data)


def _remove_annotations(message: Any) -> None:
    """Removes the exporter's annotations, whose stack traces contain local paths.

    They can be on any part of an ONNX model, including the nodes of a branch or a function.
    """
    for field in message.DESCRIPTOR.fields:
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            parts = getattr(message, field.name)
            if not hasattr(parts, "DESCRIPTOR"):
                for part in parts:
                    _remove_annotations(part)
            elif message.HasField(field.name):
                _remove_annotations(parts)


def _pt2(
    model: _Standalone, example: torch.Tensor, metadata: dict[str, Any]
) -> tuple[bytes, Runner]:
    program = torch.export.export(
        model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    for module in program.graph_module.modules():  # branches and loops have graphs of their own
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it contains local paths and source code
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
    """Silences the warnings that the exporters give about their own internals."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    # If the root logger had no handler, their `logging.warning` calls would add a permanent one for
    # the console.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(before)
