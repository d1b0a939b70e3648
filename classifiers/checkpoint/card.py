"""`ModelCard` describes a model: its classes, network, preprocessing and calibration.

The same description is used in memory, in checkpoints and in exports.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from classifiers.checkpoint.calibration import Calibration
from classifiers.checkpoint.migrations import upgrade_card
from classifiers.checkpoint.targets import Target
from classifiers.utils.validation import (
    Finite,
    InvalidValue,
    PathText,
    Positive,
    Rule,
    validated,
)

T = TypeVar("T")
FORMAT_VERSION = 3  # Checkpoints and exports are written in this format. Earlier ones are read too.
SINGLE_LABEL, MULTI_LABEL = "single_label", "multi_label"
REGRESSION, MULTI_OUTPUT = "regression", "multi_output"
GEOMETRY = ("image_size", "crop_ratio", "interpolation", "squash")  # keys under `dataloader`
# Further keys under `dataloader`. They are copied to the transforms, which do not refer to them.
PIXELS = ("pad", "intensity_range")
NORMALIZATION = ("mean", "std")  # keys under `model`

# The values that a card in a file may have.
Side = Annotated[int, Rule("from 1 to 16,384", lambda side: 0 < side <= 16_384)]
ImageSize = Side | Annotated[Sequence[Side], Rule("[height, width]", lambda size: len(size) == 2)]
NumClasses = Annotated[int, Rule("from 1 to 10,000,000", lambda count: 0 < count <= 10_000_000)]
THREE_CHANNELS = Rule("three numbers", lambda values: len(values) == 3)
LOW_AND_HIGH = Rule("[low, high]", lambda ends: len(ends) == 2 and ends[0] < ends[1])


def from_mapping(kind: type[T], values: Mapping[str, Any]) -> T:
    """Builds the dataclass `kind` from `values`, ignoring keys that are not its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names})


def to_mapping(record: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass that are not None."""
    return {name: value for name, value in vars(record).items() if value is not None}


@dataclass(frozen=True)
class Network:
    """The arguments of `build_network` that decide a network's shape."""

    name: PathText
    num_classes: NumClasses | None = None
    image_size: ImageSize | None = None
    options: Mapping[str, Any] | None = None
    architecture: Mapping[str, Any] | None = None  # of a Hugging Face model

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields. Only a Hugging Face network has the key `architecture`."""
        return {key: value for key, value in vars(self).items() if value or key != "architecture"}


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the network's input in evaluation. None means not recorded."""

    image_size: ImageSize | None = None
    crop_ratio: Positive | None = None
    interpolation: str | int | None = None  # a custom transform may take Pillow's number
    squash: bool | None = None
    squash_crop_ratio: Positive | None = None
    mean: Annotated[Sequence[Finite], THREE_CHANNELS] | None = None
    std: Annotated[Sequence[Positive], THREE_CHANNELS] | None = None
    pad: bool | None = None  # True or None
    intensity_range: Annotated[Sequence[Finite], LOW_AND_HIGH] | Literal["image"] | None = None


@dataclass(frozen=True)
class ModelCard:
    """All that prediction needs besides the weights, unless the user's code built a part.

    Attributes:
        class_names: in the order of the logits. None if the data names no classes.
        network: None for a network or a model class that only its config can build.
        preprocessing: how images are resized and normalised for evaluation.
        custom_transform: evaluation used a transform that only its config can build.
            `preprocessing` then holds the values of the config's keys.
        task: the name of the task, such as `single_label`.
        calibration: the temperature, thresholds and intervals, if the model was calibrated.
        is_ema: the file holds only one set of weights, which were a run's EMA weights.
        targets: the predicted columns, for numbers and for several outputs. `class_names` then
            holds their `logit_names`.
    """

    class_names: tuple[str, ...] | None
    network: Network | None
    preprocessing: Preprocessing
    custom_transform: bool = False
    task: str = SINGLE_LABEL
    calibration: Calibration | None = None
    is_ema: bool = False
    targets: tuple[Target, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Returns the card as the keys that a checkpoint stores."""
        preprocessing_key = "custom_preprocessing" if self.custom_transform else "preprocessing"
        return {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "class_names": None if self.class_names is None else list(self.class_names),
            "network": self.network.to_dict() if self.network else None,
            "preprocessing": None,
            preprocessing_key: to_mapping(self.preprocessing),
            **({"calibration": self.calibration.to_dict()} if self.calibration else {}),
            **({"is_ema": True} if self.is_ema else {}),
            **({"targets": [target.to_dict() for target in self.targets]} if self.targets else {}),
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "ModelCard":
        """Reads the card from a checkpoint of any release.

        Raises:
            InvalidValue: the card is damaged.
        """
        values = {**upgrade_card(content), "custom_transform": not content.get("preprocessing")}
        if values.get("preprocessing") is None:
            values["preprocessing"] = values["custom_preprocessing"]
        card = validated(cls, values)
        classes = card.class_names or None
        if card.calibration:
            card.calibration.check(len(classes or ()))
        outputs = card.network.num_classes if card.network else None
        if outputs and len(classes or ()) > outputs:
            raise InvalidValue("class_names has more items than the network has outputs")
        logit_names = tuple(name for target in card.targets for name in target.logit_names)
        if logit_names and logit_names != classes:
            raise InvalidValue("class_names must name the logits of the targets")
        return dataclasses.replace(card, class_names=classes)
