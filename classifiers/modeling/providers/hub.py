"""The files of a Hugging Face model, in a folder or on the hub, and what its processor says."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Resampling
from tqdm.auto import tqdm

from classifiers.checkpoint import Preprocessing
from classifiers.errors import UserError, import_extra, require
from classifiers.sizes import as_size, shape_of

PREFIX = "hf/"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its progress bars and reports."""
    transformers = import_extra("transformers", "hf", "transformers")
    log = logging.getLogger("transformers")
    level, set_hook = log.level, transformers.logging.set_tqdm_hook
    log.setLevel(logging.ERROR)
    hook = set_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        yield transformers
    finally:
        set_hook(hook)
        log.setLevel(level)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Could not read {file}: {error}") from error
    require(isinstance(content, dict), f"{file} does not hold a model's settings.")
    return content


def find(name: str, file: str) -> Path | None:
    """None if the model has no such file. The hub is asked only about what is not in the cache,
    and for the revision that the cached config.json is of."""
    source = name.removeprefix(PREFIX)
    if source and os.path.isdir(folder := os.path.expanduser(source)):
        return Path(folder, file) if Path(folder, file).is_file() else None
    import huggingface_hub as hub
    from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(source)
    except HFValidationError:
        raise UserError(
            f"{source!r} is neither a folder nor a name on the Hugging Face hub. Give hf/FOLDER, "
            "hf//ABSOLUTE/FOLDER or a name such as hf/facebook/dinov2-small."
        ) from None
    config = hub.try_to_load_from_cache(source, "config.json")
    revision = Path(config).parent.name if isinstance(config, str) else None
    if (cached := hub.try_to_load_from_cache(source, file, revision=revision)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        bar: Any = functools.partial(tqdm, disable=file.endswith(".json") or None, leave=False)
        return Path(hub.hf_hub_download(source, file, revision=revision, tqdm_class=bar))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client raises errors of several libraries
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{source} is not a folder, and its {file} could not be downloaded from the Hugging "
            f"Face hub: {reason}\nCheck the name, or fetch the model on another machine and set "
            "model.model.name=hf/FOLDER."
        ) from error


def config_file(name: str) -> Path:
    if not (file := find(name, "config.json")):
        raise UserError(f"{name} has no config.json, which `save_pretrained` writes for a model.")
    return file


def weights_folder(name: str) -> Path:
    """With all the files of the weights in it."""
    for whole in _WEIGHTS:
        if file := find(name, whole):
            return file.parent
        if index := find(name, f"{whole}.index.json"):
            for part in sorted(set(read_json(index).get("weight_map", {}).values())):
                require(Path(part).name == part and find(name, part), f"{name} lacks {part}.")
            return index.parent
    raise UserError(
        f"{name} has no {' or '.join(_WEIGHTS)}. Set model.model.pretrained=false to do without."
    )


def processor_settings(name: str) -> dict[str, Any]:
    """Empty for a model without a processor."""
    folder = config_file(name).parent
    if not any(find(name, file) for file in _PROCESSORS):
        return {}
    with quiet_transformers() as transformers:
        try:  # its class knows the defaults of what the file leaves out
            processor = transformers.AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except (OSError, ValueError, TypeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"Could not read the image processor of {name}: {reason}") from error
    return processor.to_dict()


def as_preprocessing(settings: dict[str, Any]) -> Preprocessing:
    return Preprocessing(**_geometry(settings), **_pixels(settings))


def _geometry(settings: dict[str, Any]) -> dict[str, Any]:
    size = (settings.get("do_resize") and settings.get("size")) or {}
    crop = (settings.get("do_center_crop") and settings.get("crop_size")) or {}
    final: Any
    edge, share = size.get("shortest_edge"), settings.get("crop_pct")
    shape = (size["height"], size["width"]) if size.get("height") else None
    if edge and share and not crop:  # ConvNeXt's, which squashes from 384 on
        final, squash, ratio = edge, edge >= 384, edge / int(edge / share) if edge < 384 else 1
    elif edge or shape or crop:
        final = (crop["height"], crop["width"]) if crop else shape or edge
        resized = shape[0] if shape else edge or min(shape_of(final))
        resized = int(resized / share) if share else resized  # PoolFormer's
        squash, ratio = (
            bool(shape),
            (shape_of(final)[0] if shape else min(shape_of(final))) / resized,
        )
    else:
        return {}
    return {
        "image_size": as_size(final),
        "crop_ratio": ratio,
        "squash": squash,
        "squash_crop_ratio": ratio if squash and ratio != 1 else None,
    }


def _pixels(settings: dict[str, Any]) -> dict[str, Any]:
    top = 255 * settings["rescale_factor"] if settings.get("do_rescale") else 255
    mean, std = np.zeros(3), np.ones(3)
    if settings.get("do_normalize"):
        mean, std = mean + settings["image_mean"], std * settings["image_std"]
    if settings.get("include_top"):  # EfficientNet's divides twice
        std = std * settings["image_std"]
    if settings.get("do_rescale") and settings.get("rescale_offset"):
        mean = mean + 1
    resample = settings.get("resample")
    return {
        "interpolation": None if resample is None else Resampling(resample).name.lower(),
        "mean": (mean / top).round(9).tolist(),
        "std": (std / top).round(9).tolist(),
    }
