"""Exports a model as a folder that timm or transformers loads by itself."""

import copy
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from classifiers.data import EvalTransform
from classifiers.deploy.decoding import decoder_for
from classifiers.deploy.export_check import check_scores
from classifiers.deploy.native_card import model_card
from classifiers.deploy.restore import Restored
from classifiers.inference.feature_cache import linear_head
from classifiers.modeling import ClassificationNet
from classifiers.modeling.providers import hub
from classifiers.outputs import claim_model
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import atomic_write
from classifiers.utils.sizes import shape_of

_PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_PILLOW_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
Forward = Callable[[torch.Tensor], torch.Tensor]  # from normalised images to scores


class Library(NamedTuple):
    """`write` saves a network into a folder, and returns what the library loads from there."""

    name: str
    write: Callable[[Restored, Any, Path], Forward]


def export_native(restored: Restored, folder: Path, overwrite: bool) -> tuple[str, float]:
    """Writes the folder. Returns the library's name, and the largest difference in logits.

    Raises:
        UserError: if that library cannot describe the model, or gives other results.
    """
    net, library = restored.model, _library_for(restored)
    assert isinstance(net, ClassificationNet)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        try:
            forward = library.write(restored, _calibrated_network(restored), scratch)
            error = check_scores(restored, lambda images: [forward(net.normalize(images))], folder)
        except UserError:
            raise
        except (RuntimeError, ValueError, TypeError, AssertionError) as failure:
            cause = str(failure).strip().partition("\n")[0]
            raise UserError(
                f"{library.name} cannot run this model by itself: {cause} Export it to .onnx."
            ) from failure
        (scratch / "README.md").write_text(model_card(restored, library.name), "utf-8")
        files = sorted(scratch.iterdir())
        for file in files:
            claim_model(folder / file.name, overwrite)
        for file in files:
            with atomic_write(folder / file.name) as target:
                target.write(file.read_bytes())
    return library.name, error


def _library_for(restored: Restored) -> Library:
    network, transform = restored.card.network, restored.transform
    library = _LIBRARIES.get(network.name.partition("/")[0] if network else "")
    if not library:
        raise UserError(
            "Only a network whose name starts with timm/ or hf/ has a native form, unlike "
            f"{network.name if network else 'a custom one'}. Export it to .onnx or .safetensors."
        )
    is_plain = type(transform) is EvalTransform and getattr(restored.model, "channels", 0) == 3
    if is_plain:
        size, resize = shape_of(transform.size), shape_of(transform.resize)
        is_plain = not transform.pad and resize >= size and (transform.squash or size[0] == size[1])
    require(
        is_plain,
        f"{library.name} cannot describe this model's preprocessing, which is padded, grey, custom "
        "or a crop that is not square. Export it to .onnx.",
    )
    return library


def _calibrated_network(restored: Restored) -> nn.Module:
    """Returns a copy whose head also applies the temperature, and gives numbers in their units."""
    net: Any = copy.deepcopy(restored.model)
    if restored.card.calibration or restored.card.targets:
        head, decoder = linear_head(net), decoder_for(restored.card)
        require(
            head and all(layer.bias is not None for layer in head),
            "This model's head is not a linear layer with a bias, so it cannot hold a temperature "
            "or units. Export it to .onnx.",
        )
        zeros = torch.zeros(1, len(head[0].weight))
        shift = decoder.calibrated(zeros)[0]
        scale = (decoder.calibrated(zeros + 2**40)[0] - shift) / 2**40  # large, against rounding
        for layer in head:
            layer.weight.data *= scale.view(-1, *[1] * (layer.weight.dim() - 1))
            layer.bias.data = layer.bias.data * scale + shift
    return net.model


def _write_timm(restored: Restored, network: Any, folder: Path) -> Forward:
    import timm

    transform, published, card = restored.transform, network.pretrained_cfg, restored.card
    assert card.network
    net: Any = restored.model
    size, arguments = shape_of(transform.size), dict(card.network.options or {})
    if published.get("fixed_input_size"):
        arguments["img_size"] = card.network.image_size or transform.size
    kept = ("first_conv", "classifier", "fixed_input_size", "license")
    config = {
        "architecture": published["architecture"],
        "num_classes": network.num_classes,
        **({"label_names": restored.classes} if restored.classes else {}),
        "model_args": arguments,
        "pretrained_cfg": {
            **{key: published[key] for key in kept if key in published},
            "input_size": [3, *size],
            "interpolation": transform.interpolation,
            "crop_mode": "squash" if transform.squash else "center",
            "crop_pct": transform.squash_crop_ratio if transform.squash else transform.crop_ratio,
            "mean": net.normalize.mean,
            "std": net.normalize.std,
            "num_classes": network.num_classes,
        },
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = {key: value.contiguous() for key, value in network.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _write_transformers(restored: Restored, network: Any, folder: Path) -> Forward:
    transform, config = restored.transform, copy.deepcopy(network.config)
    net: Any = restored.model
    if restored.classes:
        config.id2label = dict(enumerate(restored.classes))
        config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type, config.name_or_path = _PROBLEM_TYPES.get(restored.card.task), ""
    size, resize = (
        dict(zip(("height", "width"), shape_of(each)))
        for each in (transform.size, transform.resize)
    )
    with hub.quiet_transformers() as transformers:
        _plain_copy(network, config, shape_of(transform.size)).save_pretrained(folder)
        transformers.BitImageProcessor(  # the one that resizes, crops and normalises as told
            size=resize if transform.squash else {"shortest_edge": resize["height"]},
            crop_size=size,
            resample=_PILLOW_FILTERS[transform.interpolation],
            image_mean=net.normalize.mean,
            image_std=net.normalize.std,
        ).save_pretrained(folder)
        loaded = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    return lambda images: loaded(images).logits


def _plain_copy(network: Any, config: Any, size: tuple[int, int]) -> Any:
    """Returns the network as transformers builds it, with position embeddings for this size."""
    resizer = next((m for m in network.modules() if hasattr(m, "interpolate_pos_encoding")), None)
    if resizer and size[0] == size[1]:
        getattr(config, "vision_config", config).image_size = size[0]
    plain, weights = type(network)(config), network.state_dict()
    for key, value in plain.state_dict().items():
        if resizer and key in weights and weights[key].shape != value.shape:
            table = resizer.interpolate_pos_encoding(torch.zeros(1, *value.shape[-2:]), *size)
            weights[key] = table.reshape(value.shape)
    plain.load_state_dict(weights, strict=False)  # training drops the unused mask token
    return plain


_LIBRARIES = {
    "timm": Library("timm", _write_timm),
    "hf": Library("transformers", _write_transformers),
}
