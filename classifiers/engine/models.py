"""Building the model of a config, with its weights and the preprocessing that goes with them."""

import logging
from typing import Any

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf
from torch import nn

from classifiers.checkpoint import read_checkpoint
from classifiers.config import build, dump_config
from classifiers.config.nodes import calls
from classifiers.config.save import LIVE_PREFIX
from classifiers.data import EvalTransform
from classifiers.data.labels import labels_of
from classifiers.errors import UserError, require
from classifiers.modeling import ClassificationNet, build_network
from classifiers.modeling.networks import pretrained_classes, pretrained_preprocessing
from classifiers.modeling.weights import head_size, load_weights

logger = logging.getLogger(__name__)
_LOADER_KEYS, _MODEL_KEYS = ("image_size", "crop_ratio", "interpolation", "squash"), ("mean", "std")


def read_weights(path: str | None) -> dict[str, Any] | None:
    """The checkpoint at a path, or at a URL as detectron2 takes them. Its `origin` is added."""
    if not path:
        return None
    try:
        file = PathManager.get_local_path(path) if "://" in path else path
    except (OSError, AssertionError) as error:
        raise UserError(
            f"Could not download {path}: {error}. Give a local file instead."
        ) from error
    return read_checkpoint(file) | {"origin": path}


def _inner(cfg: DictConfig) -> DictConfig | None:
    inner = cfg.model.get("model") if isinstance(cfg.model, DictConfig) else None
    return inner if isinstance(inner, DictConfig) else None


def named_network(cfg: DictConfig) -> DictConfig | None:
    return _inner(cfg) if calls(_inner(cfg), build_network) else None


def network_of(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, ClassificationNet) else model


def inherited_preprocessing(cfg: DictConfig, weights: dict[str, Any] | None) -> dict[str, Any]:
    """That of our checkpoint, or else of the published weights that the config names."""
    if weights and weights.get("preprocessing"):
        return weights["preprocessing"]
    network = named_network(cfg)
    return pretrained_preprocessing(network.name, network.get("pretrained")) if network else {}


def adopt_preprocessing(cfg: DictConfig, inherited: dict[str, Any]) -> list[str]:
    """Fills the keys that the config leaves null. Returns those that it sets to something else."""
    places = [("dataloader", key) for key in _LOADER_KEYS if key in cfg.dataloader]
    if calls(cfg.model, ClassificationNet):
        places += [("model", key) for key in _MODEL_KEYS]
    overridden = []
    for group, key in places:
        value, theirs = cfg[group].get(key), inherited.get(key)
        if value is None:
            cfg[group][key] = theirs
        elif theirs is not None and not np.all(np.asarray(value) == np.asarray(theirs)):
            overridden.append(f"{group}.{key}={value} (theirs is {theirs})")
    if "train_image_size" in cfg.dataloader and cfg.dataloader.train_image_size is None:
        cfg.dataloader.train_image_size = cfg.dataloader.get("image_size")
    if (network := named_network(cfg)) and network.get("image_size") is None:
        network.image_size = cfg.dataloader.get("image_size")
    return overridden


def build_model(
    cfg: DictConfig,
    num_classes: int | None,
    weights: dict[str, Any] | None,
    head: str = "keep",
    train_loader: Any = None,
) -> nn.Module:
    """Builds `cfg.model` and loads `weights`; `head` is as in `load_weights`."""
    inner, network = _inner(cfg), named_network(cfg)
    if inner and (network or "num_classes" in inner) and inner.get("num_classes") is None:
        inner.num_classes = num_classes
    if weights and network:
        network.pretrained = False  # the download would only be overwritten
    if calls(cfg.model, ClassificationNet) and cfg.model.get("class_weights") == "balanced":
        cfg.model.class_weights = _balancing_weights(train_loader, num_classes)
    model = build(cfg.model)
    require(isinstance(model, nn.Module), "`model` in the config must give a torch.nn.Module.")
    if weights:
        name = (weights.get("network") or {}).get("name")
        hint = (
            f"They are for model.model.name={name}, with its classes and options." if name else ""
        )
        load_weights(model, weights["model"], weights["origin"], head, hint)
    logger.debug(f"Model:\n{model}")
    return model


def thaw_random_statistics(model: nn.Module, saved: dict[str, Any] | None) -> bool:
    """Lets BatchNorm learn, despite `freeze_batch_norm`, if the run began with no statistics.

    Returns whether it did begin so, which a resumed run can no longer see.
    """
    means = [buffer for name, buffer in model.named_buffers() if name.endswith("running_mean")]
    is_blank = saved.get("blank_start", False) if saved else not any(m.any() for m in means)
    if is_blank and isinstance(model, ClassificationNet):
        model.freeze_batch_norm = False
    return is_blank


def _balancing_weights(loader: Any, num_classes: int | None) -> list[float] | None:
    """Inverse to each class's size, and one on average over the images."""
    if loader is None:
        return None
    counts = np.bincount(labels_of(getattr(loader, "dataset", None)), minlength=num_classes or 0)
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()


def check_outputs(model: nn.Module, classes: list[str] | None, *loaders: Any) -> None:
    """Tries one image of each size, to fail now rather than in a device-side assertion."""
    sizes = {loader.transform.size for loader in loaders if getattr(loader, "transform", None)}
    if not isinstance(model, ClassificationNet):
        return
    for size in sizes:
        try:
            with torch.no_grad():
                logits = model.eval()((torch.zeros(2, 3, size, size, dtype=torch.uint8), None))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"The network does not take images of {size} x {size}: {error}. "
                "Set dataloader.image_size and dataloader.train_image_size."
            ) from error
        outputs, weights = logits.shape[1], model.class_weights
        require(
            outputs >= len(classes or ()),
            f"The network has {outputs} outputs, but there are {len(classes or ())} classes. "
            "Set model.model.num_classes=null to follow the dataset.",
        )
        require(
            weights is None or len(weights) == outputs,
            f"model.class_weights must have {outputs} numbers, one for each class.",
        )


def classes_of_weights(
    cfg: DictConfig, weights: dict[str, Any] | None, in_data: list[str] | None
) -> tuple[list[str] | None, int | None]:
    """The names and the number of the outputs of the weights that are to be scored."""
    network = named_network(cfg)
    if weights and weights.get("class_names"):
        names = weights["class_names"]
        return names, (weights.get("network") or {}).get("num_classes") or len(names)
    if weights is None:
        if not network or not network.get("pretrained"):
            raise UserError(
                "There are no weights to score, only random ones. Set train.init_checkpoint=FILE, "
                "add --resume for the run in train.output_dir, or set model.model.pretrained=true."
            )
        names = pretrained_classes(network.name, network.pretrained)
        require(names, f"{network.name} has no ImageNet head to score. Fine-tune it first.")
        require(
            network.get("num_classes") in (None, len(names or ())),
            "model.model.num_classes would replace the pretrained head. Set it to null.",
        )
        return names, None
    if not network:
        return None, len(in_data) if in_data else None
    blank = build(network, pretrained=False)
    outputs = head_size(blank, weights["model"])
    imagenet = pretrained_classes("resnet50", True) or []
    if in_data and outputs == len(imagenet) and set(in_data) <= set(imagenet):
        return imagenet, outputs
    require(
        not in_data or outputs in (None, len(in_data)),
        f"{weights['origin']} has {outputs} outputs and no class names, but the dataset has "
        f"{len(in_data or ())} classes, so they cannot be matched. Use its own dataset.",
    )
    return in_data, outputs


def describe_model(cfg: DictConfig, model: nn.Module, *loaders: Any) -> dict[str, Any]:
    """What a checkpoint needs in order to be used without its config."""
    network, preprocessing = None, None
    if (node := named_network(cfg)) and type(model) is ClassificationNet:
        values: Any = OmegaConf.to_container(node, resolve=True)
        network = {key: values.get(key) for key in ("name", "num_classes", "image_size", "options")}
        if LIVE_PREFIX in dump_config(DictConfig(network, flags={"allow_objects": True})):
            network = None  # an option is an object, which only the config can make again
    train, test = (getattr(loader, "transform", None) for loader in loaders)
    if train and loaders[1] is None:  # nothing was evaluated: record what would have been used
        keys = {key: cfg.dataloader.get(key) for key in _LOADER_KEYS}
        test = EvalTransform(keys.pop("image_size") or train.size, **keys)
    if type(test) is EvalTransform and isinstance(model, ClassificationNet):
        preprocessing = {
            "image_size": test.size,
            **{key: getattr(test, key) for key in _LOADER_KEYS[1:]},
            **{key: getattr(model.normalize, key) for key in _MODEL_KEYS},
        }
    return {"network": network, "preprocessing": preprocessing}
