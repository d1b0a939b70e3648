"""Checks that our preprocessing matches the image processor of published weights."""

import numpy as np
from omegaconf import DictConfig

from classifiers.checkpoint import Checkpoint, Preprocessing
from classifiers.config.nodes import calls
from classifiers.data.preprocessing import eval_transform, eval_transform_config
from classifiers.data.transforms.geometry import EvalTransform
from classifiers.modeling.config import named_config
from classifiers.modeling.providers import provider_named
from classifiers.modeling.providers.generic import Processor
from classifiers.runtime.images.picture import DecodedPicture
from classifiers.utils.errors import require
from classifiers.utils.sizes import shape_of

_SHAPES = ((240, 360), (400, 200))  # one wide and one tall
_ROUNDING = 1.5  # in grey levels


def require_known_preprocessing(
    cfg: DictConfig, weights: Checkpoint | None, inherited: Preprocessing
) -> None:
    """Stops if we cannot do what the processor does, unless the config says what to do instead.

    Call it before the config's null keys are filled in. Our own checkpoints need no check, since
    they record the preprocessing that they were trained with.
    """
    network = named_config(cfg.model)
    if not network or not network.get("pretrained") or (weights and weights.card):
        return
    provider = provider_named(network.name)
    if not provider.has_processors:
        return
    states_scale = None not in (cfg.model.get("mean"), cfg.model.get("std"))
    scale_keys = "model.mean=[R,G,B] and model.std=[R,G,B], on a scale of 0 to 1"
    if inherited.mean is None:
        require(
            states_scale,
            f"{network.name} has no preprocessor_config.json, so how its images are normalised is "
            f"unknown. Add that file, or set {scale_keys}. ImageNet's are [0.485,0.456,0.406] and "
            "[0.229,0.224,0.225]. Set dataloader.image_size too, if its config.json has none.",
        )
        return
    states_geometry = _states_geometry(cfg.dataloader)
    if states_scale and states_geometry:
        return
    processor = provider.processor(network.name)
    missing = []
    if not states_geometry and not (processor and _same_geometry(processor, inherited)):
        missing.append(
            "dataloader.image_size, with one of dataloader.squash=true (stretch the image), "
            "dataloader.pad=true (pad it) or dataloader.crop_ratio=0.875 (crop its centre)"
        )
    if not states_scale and not (processor and _same_scale(processor, inherited)):
        missing.append(scale_keys)
    require(
        not missing,
        f"The image processor of {network.name} prepares images in a way that cannot be "
        f"reproduced here. Say how to prepare them instead: set {'; and '.join(missing)}.",
    )


def _states_geometry(dataloader: DictConfig) -> bool:
    """Whether the user has said how to resize and crop, by keys or by a custom transform."""
    if dataloader.get("test") is not None and not calls(
        eval_transform_config(dataloader), EvalTransform
    ):
        return True
    has_method = any(dataloader.get(key) for key in ("squash", "pad", "crop_ratio"))
    return has_method and dataloader.get("image_size") is not None


def _same_scale(processor: Processor, preprocessing: Preprocessing) -> bool:
    for colour in ((40, 120, 230), (210, 70, 20)):
        processed = processor(np.full((240, 240, 3), colour, np.uint8))
        centre = processed[:, processed.shape[1] // 2, processed.shape[2] // 2, None, None]
        if not np.abs(_grey_levels(centre, preprocessing).ravel() - colour).max() <= _ROUNDING:
            return False
    return True


def _same_geometry(processor: Processor, preprocessing: Preprocessing) -> bool:
    """Whether the processor resizes and crops as we do.

    In the test images, red grows to the right and green downwards, so each pixel shows where it
    came from.
    """
    if preprocessing.image_size is None:
        return False
    pixels = np.empty((3, *shape_of(preprocessing.image_size)), np.uint8)
    one_pixel = 255 / min(pixels.shape[1:])  # a crop may be rounded the other way
    for height, width in _SHAPES:
        red, green = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
        image = np.stack([red, green, np.full_like(red, 128)], 2).round().astype(np.uint8)
        eval_transform(preprocessing).draw(DecodedPicture(image), 0, pixels)
        processed = _grey_levels(processor(image), preprocessing)
        if processed.shape != pixels.shape:
            return False
        if not np.abs(processed - pixels).mean((1, 2)).max() <= _ROUNDING + one_pixel:
            return False
    return True


def _grey_levels(normalised: np.ndarray, scale: Preprocessing) -> np.ndarray:
    mean, std = np.array([scale.mean, scale.std]).reshape(2, 3, 1, 1)
    return 255 * (normalised * std + mean)
