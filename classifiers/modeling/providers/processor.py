"""Converts a Hugging Face image processor into a `Preprocessing`."""

import math
from typing import Any

import numpy as np
from PIL.Image import Resampling, fromarray

from classifiers.checkpoint import Preprocessing
from classifiers.modeling.providers import hub
from classifiers.modeling.providers.generic import Processor
from classifiers.utils.errors import UserError, require
from classifiers.utils.sizes import as_size, shape_of

_PROCESSOR_FILE = "preprocessor_config.json"
_COMBINED_FILE = "processor_config.json"  # used by models that also take text
# Only these settings are passed to transformers. Some others name files to open or download.
_SETTINGS = (
    *("do_resize", "size", "default_to_square", "resample"),
    *("do_center_crop", "crop_size", "crop_pct"),
    *("do_rescale", "rescale_factor", "rescale_offset", "do_flip_channel_order"),
    *("do_normalize", "image_mean", "image_std", "include_top"),
    *("do_pad", "pad_size", "do_thumbnail", "do_align_long_axis", "size_divisor"),
)
_LENGTHS = ("size", "crop_size", "pad_size", "size_divisor")
_MAX_SIDE = 4096  # limits the memory that a model's file can make its processor allocate


def processor_settings(name: str) -> dict[str, Any]:
    """Returns the supported settings, with defaults filled in. Empty if there is no processor."""
    return _settings_of(_build_processor(name))


def processor_preprocessing(name: str) -> Preprocessing:
    """Returns the closest match to the model's processor, or an empty one if it has none."""
    if (processor := _build_processor(name)) is None:
        return Preprocessing()
    settings = _settings_of(processor)
    try:
        return Preprocessing(**_geometry(type(processor).__name__, settings), **_pixels(settings))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise UserError(f"The image processor of {name} is not valid: {error}") from error


def real_processor(name: str, network_flips: bool) -> Processor | None:
    """Returns a function that runs the model's own image processor.

    Returns None if the processor's class is not supported, or if it would make huge images.

    Args:
        network_flips: whether the network itself converts RGB to BGR, instead of the processor.
    """
    processor = _build_processor(name)
    if not type(processor).__name__.endswith("ImageProcessor"):
        return None
    settings = _settings_of(processor)
    lengths = [settings.get(key) or 0 for key in _LENGTHS]
    sides = [s for n in lengths for s in (n.values() if isinstance(n, dict) else np.ravel(n)) if s]
    if max(sides, default=0) > _MAX_SIDE * min(settings.get("crop_pct") or 1, 1):
        return None

    def prepare(image: np.ndarray) -> np.ndarray:
        try:
            pixels = processor(fromarray(image), return_tensors="pt").pixel_values[0]
        except Exception as error:  # each processor refuses settings in its own way
            raise UserError(f"The image processor of {name} is not valid: {error}") from error
        return (pixels.flip(0) if network_flips else pixels).float().numpy()

    return prepare


def _settings_of(processor: Any) -> dict[str, Any]:
    settings = {} if processor is None else processor.to_dict()
    return {key: settings[key] for key in _SETTINGS if key in settings}


def _build_processor(name: str) -> Any:
    """Builds the processor from the numeric settings in its file. Returns None if it has none."""
    if (stated := _stated_settings(name)) is None:
        return None
    values = {key: stated[key] for key in _SETTINGS if stated.get(key) is not None}
    for key, value in values.items():
        require(
            _holds_only_numbers(value),
            f"The image processor of {name} is not valid: its {key} must hold only numbers.",
        )
    with hub.quiet_transformers() as transformers:
        processor_class = _processor_class(transformers, name, stated)
        try:  # the class knows the defaults of what the file leaves out
            return processor_class(**{"do_rescale": True, **values})
        except Exception as error:
            raise UserError(f"The image processor of {name} is not valid: {error}") from error


def _stated_settings(name: str) -> dict[str, Any] | None:
    """Reads the processor's settings, contacting the hub only if none are on this machine.

    If both files are present, the combined file takes precedence, as it does in transformers.
    """
    searches = [(hub.find_locally, _COMBINED_FILE), (hub.find_locally, _PROCESSOR_FILE)]
    searches += [(hub.find, _PROCESSOR_FILE), (hub.find, _COMBINED_FILE)]
    for find, file_name in searches:
        if not (file := find(name, file_name)):
            continue
        content = hub.read_json(file)
        settings = content.get("image_processor") if file_name == _COMBINED_FILE else content
        if settings is not None:
            require(isinstance(settings, dict), f"{file} does not hold a processor's settings.")
            return settings
    return None


def _holds_only_numbers(value: Any) -> bool:
    """Returns whether the value is a flag, a number, or a list or mapping of those."""
    items = value.values() if isinstance(value, dict) else value
    return all(
        item is None or isinstance(item, int) or (isinstance(item, float) and math.isfinite(item))
        for item in (items if isinstance(value, dict | list) else [value])
    )


def _processor_class(transformers: Any, name: str, stated: dict[str, Any]) -> Any:
    """Returns the class to build the processor with.

    `AutoImageProcessor` would construct any transformers class that the file names, and some of
    those download files. This returns only the processors of classification models.
    """
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    by_family = {
        family: backends.get("torchvision")
        for family, backends in IMAGE_PROCESSOR_MAPPING_NAMES.items()
    }
    config = hub.read_json(hub.config_file(name))
    class_name = str(
        stated.get("image_processor_type")
        or stated.get("feature_extractor_type")
        or config.get("image_processor_type")
        or by_family.get(str(config.get("model_type")))
    )
    class_name = class_name.replace("FeatureExtractor", "ImageProcessor")
    class_name = class_name.removesuffix("Fast").removesuffix("Pil")
    require(
        class_name in by_family.values(),
        f"The image processor of {name} is {class_name!r}, which transformers does not have. "
        "A model's own code is never run.",
    )
    if class_name in map(by_family.get, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES):
        return getattr(transformers, class_name)
    return transformers.TorchvisionBackend  # the base class applies the settings literally


def _geometry(class_name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the `Preprocessing` fields that describe resizing and cropping."""
    size = (settings.get("do_resize") and settings.get("size")) or {}
    crop = (settings.get("do_center_crop") and settings.get("crop_size")) or {}
    final: Any
    edge, share = size.get("shortest_edge"), settings.get("crop_pct")
    shape = (size["height"], size["width"]) if size.get("height") else None
    if class_name == "DonutImageProcessor" and shape:
        return {"image_size": as_size(shape), "crop_ratio": 1, "squash": False, "pad": True}
    if class_name == "LevitImageProcessor" and edge:
        edge = int(256 / 224 * edge)
    if edge and share and not crop:  # ConvNeXt squashes instead of cropping from size 384 up
        final, squash, ratio = edge, edge >= 384, edge / int(edge / share) if edge < 384 else 1
    elif edge or shape or crop:
        final = (crop["height"], crop["width"]) if crop else shape or edge
        resized = shape[0] if shape else edge or min(shape_of(final))
        resized = int(resized / share) if share else resized  # PoolFormer has a crop_pct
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
    """Returns the `Preprocessing` fields that describe interpolation and normalisation."""
    max_value = 255 * settings["rescale_factor"] if settings.get("do_rescale") else 255
    mean, std = np.zeros(3), np.ones(3)
    if settings.get("do_normalize"):
        mean, std = mean + settings["image_mean"], std * settings["image_std"]
    if settings.get("include_top"):  # EfficientNet divides by the std twice
        std = std * settings["image_std"]
    if settings.get("do_rescale") and settings.get("rescale_offset"):
        mean = mean + 1
    resample = settings.get("resample")
    return {
        "interpolation": None if resample is None else Resampling(resample).name.lower(),
        "mean": (mean / max_value).round(9).tolist(),
        "std": (std / max_value).round(9).tolist(),
    }
