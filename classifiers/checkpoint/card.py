"""`ModelCard`: the one description of a model, in memory, in checkpoints and in exports."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml

from classifiers.errors import require
from classifiers.sizes import GivenSize

T = TypeVar("T")
SINGLE_LABEL, MULTI_LABEL = "single_label", "multi_label"
LABEL_SEPARATOR = ";"  # between an image's labels in one cell of a CSV file
GEOMETRY = ("image_size", "crop_ratio", "interpolation", "squash")  # keys under `dataloader`
PIXELS = (
    "pad",
    "intensity_range",
)  # further ones, which reach the transforms with no interpolation
NORMALIZATION = ("mean", "std")  # keys under `model`


def from_mapping(kind: type[T], values: Mapping[str, Any]) -> T:
    """A dataclass from those of `values` that are its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names})


def to_mapping(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not None."""
    return {name: value for name, value in vars(record).items() if value is not None}


@dataclass(frozen=True)
class Network:
    """The arguments of `build_network` that decide a network's shape."""

    name: str
    num_classes: int | None = None
    image_size: GivenSize | None = None
    options: Mapping[str, Any] | None = None
    architecture: Mapping[str, Any] | None = None  # of a Hugging Face model

    def to_dict(self) -> dict[str, Any]:
        """Format 1 has all the keys but `architecture`."""
        return {k: v for k, v in vars(self).items() if v or k != "architecture"}


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the network's input in evaluation. None is "not known"."""

    image_size: GivenSize | None = None
    crop_ratio: float | None = None
    interpolation: str | None = None
    squash: bool | None = None
    squash_crop_ratio: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    pad: bool | None = None  # True or None
    intensity_range: Sequence[float] | str | None = None


@dataclass(frozen=True)
class Calibration:
    """What `classifiers calibrate` has fitted.

    Attributes:
        temperature: the logits are divided by it.
        thresholds: the probability from which each class is predicted. With None, a class is
            decided as usual. `Task.decisions` has the rule.
        aim: what the thresholds were chosen for, in words.
    """

    temperature: float = 1.0
    thresholds: Sequence[float | None] | None = None
    aim: str | None = None

    def __str__(self) -> str:
        thresholds = f", and thresholds for {self.aim}" if self.aim else ""
        return f"temperature {self.temperature:g}{thresholds}"


@dataclass(frozen=True)
class ModelCard:
    """With the weights, this is all that prediction needs, unless a part is the user's own code.

    Attributes:
        class_names: in the order of the logits. None if the data names no classes.
        network: None for a network or a model class that only its config can build.
        custom_transform: evaluation had a transform that only its config can build.
            `preprocessing` then holds the values of the config's keys.
        is_ema: the file holds only one set of weights, which were a run's EMA weights.
    """

    class_names: tuple[str, ...] | None
    network: Network | None
    preprocessing: Preprocessing
    custom_transform: bool = False
    task: str = SINGLE_LABEL
    calibration: Calibration | None = None
    is_ema: bool = False

    @property
    def format_version(self) -> int:
        """The lowest that holds this card, so that earlier releases open all that they can."""
        known = self.preprocessing
        sizes = known.image_size, self.network and self.network.image_size
        is_new = (
            (known.crop_ratio or 1) > 1
            or known.squash_crop_ratio
            or known.pad
            or known.intensity_range
            or any(isinstance(size, Sequence) for size in sizes)
            or (self.network and self.network.architecture)
            or self.task != SINGLE_LABEL
            or self.calibration
        )
        return 2 if is_new else 1

    def to_dict(self) -> dict[str, Any]:
        """The card's keys in a checkpoint."""
        where = "custom_preprocessing" if self.custom_transform else "preprocessing"
        return {
            "format_version": self.format_version,
            "task": self.task,
            "class_names": None if self.class_names is None else list(self.class_names),
            "network": self.network.to_dict() if self.network else None,
            "preprocessing": None,
            where: to_mapping(self.preprocessing),
            **({"calibration": vars(self.calibration)} if self.calibration else {}),
            **({"is_ema": True} if self.is_ema else {}),
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "ModelCard":
        """The card in a checkpoint of any release."""
        names, network, standard = (content[k] for k in ("class_names", "network", "preprocessing"))
        if network and str(network.get("name")).startswith("hf/"):
            require(  # or a file could make us look its name up, or a config's interpolation
                network.get("architecture") and "${" not in str(network),
                f"The checkpoint's settings for {network['name']} are missing or damaged.",
            )
        values = standard or content.get("custom_preprocessing")
        fitted = content.get("calibration")
        return cls(
            tuple(names) if names else None,
            from_mapping(Network, network) if network else None,
            from_mapping(Preprocessing, _from_saved_config(content) if values is None else values),
            custom_transform=not standard,
            task=content.get("task", SINGLE_LABEL),
            calibration=from_mapping(Calibration, fitted) if fitted else None,
            is_ema=content.get("is_ema", False),
        )


def _from_saved_config(content: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 recorded no preprocessing beside a custom transform. It was what the config
    stated, or else that of the initial weights."""
    config, values = yaml.safe_load(content["config"]), dict(content["inherited"])
    for group, keys in (("dataloader", GEOMETRY), ("model", NORMALIZATION)):
        for key in keys if isinstance(config[group], dict) else ():
            if (value := config[group].get(key)) is not None:
                values[key] = None if "${" in str(value) else value
    return values
