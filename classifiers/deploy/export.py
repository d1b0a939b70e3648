"""Exports a model to ONNX or `torch.export`, and checks the result before writing it."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from classifiers.checkpoint import FORMAT_VERSION, OODFeatures
from classifiers.data import EvalTransform
from classifiers.deploy.decoding import decoder_for
from classifiers.deploy.export_check import Runner, check_runtime, check_scores, sample_images
from classifiers.deploy.restore import Restored
from classifiers.inference.feature_cache import apply_head, linear_head
from classifiers.modeling import ClassificationNet
from classifiers.runtime import Model
from classifiers.runtime.metadata import KnownImages
from classifiers.runtime.providers import import_onnxruntime, open_runner
from classifiers.utils.errors import UserError, import_extra, require
from classifiers.utils.files import atomic_write

FEATURES = "features"  # the tensor of an ONNX graph that tells unknown images


class _Standalone(nn.Module):
    """The module that is exported: uint8 images in, calibrated scores and any decisions out.

    Args:
        ood_features: if given, the input of the head is a further output.
    """

    def __init__(self, restored: Restored, ood_features: OODFeatures | None) -> None:
        super().__init__()
        self.net: Any = restored.model
        self.decoder, self.ood_features = decoder_for(restored.card), ood_features
        self.outputs = [*output_names(restored), *[FEATURES] * bool(ood_features)]
        # With a linear head, one forward pass gives both the features and the logits.
        self.head = linear_head(self.net) if ood_features else []

    def forward(self, images: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        features = [self.net.features(images)] if FEATURES in self.outputs else []
        logits = apply_head(self.head, features[0]) if self.head else self.net((images, None))
        scores = self.decoder.calibrated(logits)
        masks = [self.decoder.decisions(scores)] if "predicted" in self.outputs else []
        return (scores, *masks, *features) if len(self.outputs) > 1 else scores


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
    model = _Standalone(restored, restored.ood_features if path.suffix == ".onnx" else None).eval()
    # A fused attention kernel has other strides than its traced form, which breaks BEiT's export.
    with quiet(), sdpa_kernel(SDPBackend.MATH), _explain_failure(path):
        data, run = _WRITERS[path.suffix](model, sample_images(2, transform.size), metadata)
    error = check_scores(restored, run, path)
    if path.suffix == ".onnx":
        check_runtime(restored, runtime_model(data), path)
    return data, error


def import_onnx() -> ModuleType:
    """Imports all that an export to ONNX needs, and returns `onnx`."""
    import_onnxruntime()
    names = ("onnxscript", "onnx")
    return [import_extra(name, "export", " ".join(names)) for name in names][-1]


def runtime_model(data: bytes) -> Model:
    """Opens an ONNX model on the CPU, with PyTorch's number of threads."""
    return Model(data, reject_unknown=None, num_threads=torch.get_num_threads())


def _onnx(
    model: _Standalone, example: torch.Tensor, metadata: dict[str, Any]
) -> tuple[bytes, Runner]:
    onnx, ood_features = import_onnx(), model.ood_features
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
    if ood_features:
        declaration = onnx.ModelProto(graph={"output": [proto.graph.output.pop()]})
        features = ood_features.features.float().numpy()
        known = KnownImages(features, ood_features.threshold, declaration.SerializeToString())
        metadata = metadata | {"unknown": known.to_dict()}
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    run = open_runner(data := proto.SerializeToString(), "cpu", torch.get_num_threads())
    return data, lambda images: list(map(torch.from_numpy, run(images.numpy())))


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
