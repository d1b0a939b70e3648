"""Finds the settings in which two runs differ, comparing values rather than their spelling.

A stored config is treated as data. References between its keys are followed here by name, and no
resolver such as `oc.env` is ever called.
"""

import contextlib
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from classifiers import data, modeling, solver
from classifiers.checkpoint import Checkpoint, CheckpointStore
from classifiers.config import TrainOptions, dump_config, flatten
from classifiers.config.nodes import parameters_of
from classifiers.config.save import INPUTS_KEY, SUGGESTED, UNSET, is_tracker_key
from classifiers.evaluation.accuracy import ClassificationAcc
from classifiers.utils.errors import UserError
from classifiers.utils.validation import parse_yaml

Values = dict[str, Any]  # by dotted key
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?(?P<key>[\w.]+)(?:,(?P<fallback>[^{}]*))?\}")
_ROOT, _LENGTH_KEYS = "dataloader.train.dataset.root", ("train.epochs", "train.max_iter")
_PREPROCESSING = ("image_size", "crop_ratio", "interpolation", "squash", "pad", "intensity_range")
_LONGEST_CHAIN = 20  # limits how far references are followed, since they may form a cycle
# The targets whose defaults are known. One that a stored config names is never imported.
_RECIPE_TARGETS = (
    *(data.build_data_loader, data.ImageDataset, data.TrainTransform, data.EvalTransform),
    *(modeling.ClassificationNet, modeling.build_network, ClassificationAcc),
    *(solver.parameter_groups, solver.with_warmup, torch.optim.SGD, torch.optim.AdamW),
)


class _Settings:
    """The settings of one run.

    Attributes:
        written: the values as they stand in config.yaml.
        decided: the values that the run chose for unset keys, as far as its checkpoint records.
    """

    def __init__(self, run: Path) -> None:
        text = (file := run / "config.yaml").read_text("utf-8", "replace")
        parse_yaml(text, str(file))  # validates it, so that an error names the file
        stated = flatten(text)
        self.written = _train_defaults(dataclasses.asdict(TrainOptions())) | stated
        self._defaults = _argument_defaults(stated)
        self.decided: Values = {}
        self.iteration: int | None = None
        with contextlib.suppress(UserError):  # runs can be compared without checkpoints
            if latest := CheckpointStore(run, None).latest():
                checkpoint = Checkpoint.from_dict(*latest)
                self.decided = _decided_values(checkpoint)
                self.iteration = checkpoint.progress.iteration if checkpoint.progress else None

    def value(self, key: str) -> Any:
        value = self.written.get(key, self._defaults.get(key, UNSET))
        if isinstance(value, list):
            return [self._follow(f"{key}.{n}", item) for n, item in enumerate(value)]
        return self._follow(key, value)

    def _follow(self, key: str, value: Any) -> Any:
        for _ in range(_LONGEST_CHAIN):
            if key == _ROOT or value in (None, UNSET):
                return self.decided.get(key, value)
            if not (match := _REFERENCE.fullmatch(value) if isinstance(value, str) else None):
                break
            key = _absolute(match["key"], key)
            if key in self.written or key in self.decided:
                value = self.written.get(key)
            else:
                fallback = match["fallback"]
                return value if fallback is None else _literal(fallback)
        return value


def differing_settings(run_a: Path, run_b: Path) -> dict[str, tuple[Any, Any]]:
    """Returns both values of each key that differs. Both folders must have a config.yaml."""
    a, b = _Settings(run_a), _Settings(run_b)
    differences = {}
    for key in sorted({*a.written, *b.written} - {"train.output_dir"}):
        written = a.written.get(key, UNSET), b.written.get(key, UNSET)
        values = a.value(key), b.value(key)
        # A key that is written the same in both runs can differ only through another key, which is
        # shown instead. The exceptions are suggested values and a root from the environment.
        may_vary = bool(a.decided and b.decided) and (key == _ROOT or SUGGESTED in str(written[0]))
        is_same_length = key in _LENGTH_KEYS and a.iteration == b.iteration and bool(a.decided)
        if not (
            values[0] == values[1]
            or (written[0] == written[1] and not may_vary)
            or all(value in (None, UNSET) for value in written)
            or (is_same_length and None in values)
            or (key == INPUTS_KEY and UNSET in written)
            or is_tracker_key(key)
        ):
            differences[key] = values
    return differences


def _train_defaults(options: Values, prefix: str = "train") -> Values:
    """Returns the defaults by dotted key, for the keys that an older config.yaml lacks."""
    values: Values = {}
    for name, value in options.items():
        key = f"{prefix}.{name}"
        values |= _train_defaults(value, key) if isinstance(value, dict) else {key: value}
    return values


def _argument_defaults(written: Values) -> Values:
    """Returns the defaults by dotted key, for the arguments of each known target in a config."""
    return {
        key.removesuffix("_target_") + name: default
        for key, target in written.items()
        if key.endswith("._target_") and isinstance(target, str)
        for name, default in _defaults_by_target().get(target, {}).items()
    }


@functools.cache
def _defaults_by_target() -> dict[str, Values]:
    """Returns each known target's defaults, with both written as config.yaml would have them."""
    by_target = {}
    for target in _RECIPE_TARGETS:
        parameters = parameters_of(target).values()
        call = {p.name: p.default for p in parameters if p.default is not p.empty}
        node = OmegaConf.create(call | {"_target_": target}, flags={"allow_objects": True})
        defaults = flatten(dump_config(node))
        by_target[defaults.pop("_target_")] = defaults
    return by_target


def _decided_values(checkpoint: Checkpoint) -> Values:
    if not ((run := checkpoint.run) and (card := checkpoint.card)):
        return {}
    suggested, preprocessing = run.suggested or {}, card.preprocessing
    values = {f"dataloader.{name}": getattr(preprocessing, name) for name in _PREPROCESSING}
    values |= {
        _ROOT: run.dataset.root,
        "dataloader.pad": bool(preprocessing.pad),
        "dataloader.train.dataset.holdout": run.dataset.holdout,
        "dataloader.train.total_batch_size": run.total_batch_size,
        "model.mean": preprocessing.mean,
        "model.std": preprocessing.std,
        "model.task": card.task,
        "model.model.num_classes": len(card.class_names) if card.class_names else None,
        "suggested.network": card.network.name if card.network else None,
        "train.seed": run.seed,
        "train.channels_last": run.channels_last,
        "train.fit_head": suggested.get("fit_head", False),
        "train.score_start": bool(suggested.get("fit_head") or suggested.get("has_head")),
    }
    values = {key: value for key, value in values.items() if value is not None}
    values |= {f"suggested.{name}": value for name, value in suggested.items()}
    return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}


def _literal(text: str) -> Any:
    """Parses a number, a boolean or null, as a config would. Anything else stays text."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"null": None, "true": True, "false": False}.get(text.strip().lower(), text.strip())


def _absolute(reference: str, key: str) -> str:
    """Each dot in front of `reference` goes up one level from `key`, as in OmegaConf."""
    name = reference.lstrip(".")
    levels = len(reference) - len(name)
    return ".".join([*key.split(".")[:-levels], name]) if levels else name
