"""What a checkpoint holds, typed. docs/resuming.md lists the keys of the file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from classifiers.checkpoint.card import ModelCard, Preprocessing, from_mapping, to_mapping
from classifiers.checkpoint.format import read_checkpoint
from classifiers.checkpoint.known import KnownImages
from classifiers.errors import UserError

Weights = Mapping[str, torch.Tensor]


class ImageSample(NamedTuple):
    """Enough of one image to know it again."""

    name_hash: int
    checksum: int | None  # of the file. None if a pack has encoded it again
    size: tuple[int, int]
    colours: list[int]  # the picture at a few pixels a side


@dataclass(frozen=True)
class DatasetRecord:
    """What a run trained on. The fields from `root` on are known only for an `ImageDataset`.

    Attributes:
        keys: its `stated` keys, which read the root and make groups and folds.
        corrections: the label that each corrected image had, as in their CSV, by its name.
        names: hashes of the names of the images that were trained on, where `split` and `holdout`
            do not say it all. They stay true when the data changes, and its folds with it.
    """

    size: int | None = None
    fingerprint: str | None = None  # of the split's names, labels and file sizes
    root: str | None = None
    split: str = "train"
    holdout: float = 0.0
    catalog: str | None = None  # the fingerprint of the names and labels in all of the root
    samples: list[ImageSample] = field(default_factory=list)
    keys: dict[str, Any] | None = None
    corrections: dict[str, str] | None = None
    names: str | None = None

    @property
    def format_version(self) -> int:
        """Release 0.1 would work out the split from `holdout` alone."""
        return 1 if self.names is None else 2


@dataclass(frozen=True)
class RunRecord:
    """What stays the same throughout a run, and what a resume checks or restores.

    Attributes:
        config: the text of `config.yaml`.
        inherited: the preprocessing that came with the initial weights.
        blank_start: the initial weights had no BatchNorm statistics.
        defaults: 1 for a run that release 0.1 began, which keeps that release's ways.
        suggested: the settings that were suggested for the initial weights.
    """

    seed: int
    config: str
    total_batch_size: int | None
    dataset: DatasetRecord
    inherited: Preprocessing
    blank_start: bool = False
    channels_last: bool = False
    defaults: int = 2
    suggested: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        parts = {"dataset": to_mapping(self.dataset), "inherited": to_mapping(self.inherited)}
        return vars(self) | parts

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "RunRecord":
        samples = [ImageSample(*sample) for sample in content["dataset"].get("samples", ())]
        parts = {
            "dataset": from_mapping(DatasetRecord, {**content["dataset"], "samples": samples}),
            "inherited": from_mapping(Preprocessing, content["inherited"]),
        }
        return from_mapping(cls, {"defaults": 1, **content, **parts})


@dataclass(frozen=True)
class Progress:
    """How far a run has come.

    `status` is `hooks_pending` amid the hooks of a step, `running` after them, or `finished`.
    """

    iteration: int
    status: str
    trainer: dict[str, Any]  # `Trainer.state_dict()`


@dataclass(frozen=True)
class Checkpoint:
    """Another program's file has only `origin` and `model`, and weights with their card have no
    `run` or `progress`. `known` goes with `model`, and `ema_known` with `ema`."""

    origin: str
    model: Weights
    ema: Weights | None = None
    card: ModelCard | None = None
    run: RunRecord | None = None
    progress: Progress | None = None
    known: KnownImages | None = None
    ema_known: KnownImages | None = None

    @classmethod
    def from_dict(cls, origin: str | os.PathLike[str], content: Mapping[str, Any]) -> "Checkpoint":
        if "format_version" not in content:
            return cls(str(origin), content["model"])
        run = progress = None
        if "dataset" in content:
            run = RunRecord.from_dict(content)
        if "iteration" in content:  # people drop the trainer's state, to make a file smaller
            progress = from_mapping(Progress, {"trainer": {}, **content})
        card, weights = ModelCard.from_dict(content), (content["model"], content.get("ema"))
        known = (KnownImages.from_dict(content.get(key)) for key in ("known", "ema_known"))
        return cls(str(origin), *weights, card, run, progress, *known)


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """The checkpoint or weight file at a path, or at a URL as detectron2 takes them."""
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
