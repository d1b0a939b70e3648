"""The typed contents of a checkpoint. docs/resuming.md lists the keys of the file."""

import base64
import binascii
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import numpy as np
import torch

from classifiers.checkpoint.card import FORMAT_VERSION, ModelCard, Preprocessing, to_mapping
from classifiers.checkpoint.format import EARLIER_DATASETS, DamagedCheckpoint, read_checkpoint
from classifiers.checkpoint.migrations import OldBehaviour, upgrade_run, upgrade_trainer_state
from classifiers.checkpoint.ood_features import DENSE, OODFeatures
from classifiers.utils.errors import UserError
from classifiers.utils.validation import Count, InvalidValue, PathText, Rule, Share, validated

Weights = Mapping[str, torch.Tensor]
_TENSOR_NAME = re.compile(r"(weight|bias|running_mean|running_var|embed|embeddings?)$")


def _holds_tensors(state: Mapping[str, object]) -> bool:
    """A module may keep other values beside its weights, with `get_extra_state`."""
    return all(
        DENSE.holds(value) if torch.is_tensor(value) else not _TENSOR_NAME.search(name)
        for name, value in state.items()
    )


def _holds_hashes(text: str) -> bool:
    try:
        return len(base64.b64decode(text.encode(errors="replace"), validate=True)) % 8 == 0
    except binascii.Error:
        return False


def encode_hashes(hashes: np.ndarray) -> str:
    """Encodes a set of 64-bit hashes as text, which fits in safetensors' metadata too."""
    return base64.b64encode(np.unique(hashes).astype("<u8").tobytes()).decode()


def decode_hashes(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


class _DatasetKeys(TypedDict, total=False):
    """Arguments of `ImageDataset`. One that is not listed here may be any plain value."""

    layout: str
    label_pattern: str
    path_column: str | int
    label_column: str | int | Sequence[str | int]
    number_column: str | int | bool | Sequence[str | int]
    decimal_mark: str
    split_column: str | int | bool
    group_column: str | int | bool
    multi_label: bool
    label_separator: str
    encoding: str
    label_file: str | Sequence[str]
    image_folder: str | Sequence[str]
    image_suffix: str
    sheet: str
    zip_encoding: str
    # In a config, the key `_target_` would turn the map into a call.
    label_map: Annotated[dict[str, str | None], Rule("labels", lambda to: "_target_" not in to)]
    join_copies: bool
    group_pattern: str
    folds: int
    fold: int
    keep_copies: bool


StateDict = Annotated[Mapping[str, object], Rule("ordinary tensors by name", _holds_tensors)]
Hashes = Annotated[str, Rule("64-bit hashes in base64", _holds_hashes)]
Thumbnail = Annotated[list[Count], Rule("48 numbers or none", lambda rgb: len(rgb) in (0, 48))]
DatasetKeys = Annotated[
    dict[str, Any],
    Rule("a dataset's keys", lambda keys: validated(_DatasetKeys, keys, "dataset.keys") == keys),
]


class ImageSample(NamedTuple):
    """A few facts about one training image, by which a copy of the dataset is recognised."""

    name_hash: int
    checksum: int | None  # of the file, or None if packing has re-encoded it
    size: tuple[int, int]
    colours: Thumbnail  # the RGB values of the image, shrunk to 4 x 4 pixels


@dataclass(frozen=True)
class DatasetRecord:
    """What a run trained on. Only an `ImageDataset` has the fields from `root` to `names`.

    Attributes:
        keys: the dataset options that say how the root is read, grouped and divided into folds.
        corrections: the corrected label of each image, by its name, as written in their CSV file.
        names: hashes of the training images' names, by which resized copies are recognised.
            Earlier releases wrote none if `split` and `holdout` determine the images.
        digests: hashes of the training images' content. It is None in the files of earlier
            releases, and for a dataset that gives no access to its files.
    """

    size: Count | None = None
    fingerprint: str | None = None  # of the split's names, labels and file sizes
    root: PathText | None = None
    split: str = "train"
    holdout: Share = 0.0
    catalog: str | None = None  # the fingerprint of the names and labels in all of the root
    samples: list[ImageSample] = field(default_factory=list)
    keys: DatasetKeys | None = None
    corrections: dict[PathText, str] | None = None
    names: Hashes | None = None
    digests: Hashes | None = None


@dataclass(frozen=True)
class RunRecord:
    """What stays the same throughout a run, and what a resume checks or restores.

    Attributes:
        config: the text of `config.yaml`.
        inherited: the preprocessing that came with the initial weights.
        blank_start: the initial weights had no BatchNorm statistics.
        defaults: the newest format of the release that began the run. See `old_behaviour`.
        suggested: the settings that were suggested for the initial weights.
    """

    seed: int
    config: str
    total_batch_size: Count | None
    dataset: DatasetRecord
    inherited: Preprocessing
    blank_start: bool = False
    channels_last: bool = False
    defaults: int = FORMAT_VERSION
    suggested: dict[str, Any] | None = None

    @property
    def old_behaviour(self) -> OldBehaviour:
        """What the run keeps from the release that began it."""
        return OldBehaviour.of_format(self.defaults)

    def to_dict(self) -> dict[str, Any]:
        parts = {"dataset": to_mapping(self.dataset), "inherited": to_mapping(self.inherited)}
        return vars(self) | parts

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "RunRecord":
        return validated(cls, upgrade_run(content))


@dataclass(frozen=True)
class Progress:
    """How far a run has come.

    `status` is `hooks_pending` if the step's hooks have not all run yet, `running` if they have,
    and `finished` at the end of the run.
    """

    iteration: Count
    status: Literal["hooks_pending", "running", "finished"]
    # `Trainer.state_dict()`. It is validated only on resuming, since nothing else reads it.
    trainer: dict[str, object]


@dataclass(frozen=True)
class Checkpoint:
    """The validated contents of a checkpoint or weight file.

    Another program's file has only `origin` and `model`. A safetensors export has a card, but no
    `run` or `progress`.

    Attributes:
        origin: the path or URL that it was read from.
        model: the weights.
        ema: their moving average, if the run kept one.
        card: the classes, network and preprocessing.
        run: what stays the same throughout the run.
        progress: how far the run had come.
        ood_features: what detects out-of-distribution images with `model`.
        ema_ood_features: the same for `ema`.
        earlier_datasets: all that the weights were trained on besides `run.dataset`, by the runs
            that they descend from, or by this run before its data changed.
    """

    origin: str
    model: Weights
    ema: Weights | None = None
    card: ModelCard | None = None
    run: RunRecord | None = None
    progress: Progress | None = None
    ood_features: OODFeatures | None = None
    ema_ood_features: OODFeatures | None = None
    earlier_datasets: Sequence[DatasetRecord] = ()

    @property
    def training_data(self) -> list[DatasetRecord]:
        return [*([self.run.dataset] if self.run else []), *self.earlier_datasets]

    @classmethod
    def from_dict(cls, origin: str | os.PathLike[str], content: Mapping[str, Any]) -> "Checkpoint":
        """Upgrades and validates what `read_checkpoint` returns, or raises `DamagedCheckpoint`."""
        try:
            return cls._from_dict(str(origin), content)
        except InvalidValue as error:
            raise DamagedCheckpoint(f"{origin} is damaged: {error}.") from error

    @classmethod
    def _from_dict(cls, origin: str, content: Mapping[str, Any]) -> "Checkpoint":
        model = validated(StateDict, content.get("model"), "model")
        if "format_version" not in content:
            return cls(origin, model)
        ema = validated(StateDict | None, content.get("ema"), "ema")
        run = RunRecord.from_dict(content) if "dataset" in content else None
        progress = None
        if "iteration" in content:
            # People drop the trainer's state to make a file smaller.
            trainer = upgrade_trainer_state(content.get("trainer", {}))
            progress = validated(Progress, {**content, "trainer": trainer})
        ood_features, ema_ood_features = (
            validated(OODFeatures | None, content.get(key), key) for key in ("known", "ema_known")
        )
        earlier = validated(
            list[DatasetRecord], content.get(EARLIER_DATASETS, []), EARLIER_DATASETS
        )
        card = ModelCard.from_dict(content)
        return cls(origin, model, ema, card, run, progress, ood_features, ema_ood_features, earlier)


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads and validates a checkpoint of any release, or another program's weight file.

    Args:
        path: a file, or a URL that detectron2's `PathManager` can download.

    Returns:
        The contents, in today's form.

    Raises:
        UserError: the file is missing, damaged, or from a later release.
    """
    file = os.fspath(path)
    if "://" in file:
        from detectron2.utils.file_io import PathManager

        try:
            file = PathManager.get_local_path(file)
        except (OSError, AssertionError) as error:
            raise UserError(
                f"Could not download {path}: {error}. Give a local file instead."
            ) from error
    return Checkpoint.from_dict(path, read_checkpoint(file))
