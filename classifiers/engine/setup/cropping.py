"""Chooses from the training images whether to crop them, mirror them and start with smaller ones.

A recipe leaves such a key open by writing `${oc.select:suggested.NAME,FALLBACK}`. A value that
the user sets replaces it. The choice is stored with the run's other suggestions.
"""

import copy
import dataclasses
import json
import logging
from collections.abc import Callable
from typing import Annotated, Any, TypedDict

from omegaconf import DictConfig, OmegaConf, read_write
from torch import nn

from classifiers.checkpoint import Checkpoint
from classifiers.config.nodes import calls
from classifiers.config.save import CROPPING_KEYS, SUGGESTED
from classifiers.data import EvalTransform, TrainTransform
from classifiers.data.preprocessing import eval_transform, eval_transform_config
from classifiers.data.splits import Split
from classifiers.engine.job import Job
from classifiers.engine.setup.cropping_evidence import Evidence
from classifiers.engine.setup.resolve import Resolved
from classifiers.modeling.build import can_start_small
from classifiers.utils.sizes import shape_of
from classifiers.utils.validation import Rule, Share, validated

logger = logging.getLogger(__name__)
# With a centre crop in evaluation, training must not squash its images, so it crops them a little.
_LARGE_CROPS = [0.9, 1.0]
# Below this image size, or this number of steps, a smaller start does not repay its test.
_MIN_SIDE_TO_GROW, _MIN_STEPS_TO_GROW = 150, 50
_IS_RANGE = Rule("[low, high]", lambda ends: len(ends) == 2 and 0 < ends[0] <= ends[1])


class Choice(TypedDict, total=False):
    """The chosen value for each of the `CROPPING_KEYS` that the config left open.

    `squash` is true for the whole image, and false for the crop that comes with the weights.
    """

    squash: bool
    scale: Annotated[list[Share], _IS_RANGE] | None
    flip: Share
    start_size: Annotated[int, Rule("from 1 to 65,536", lambda side: 0 < side <= 2**16)] | None


def choose_cropping(
    job: Job,
    run: Resolved,
    get_model: Callable[[], nn.Module],
    weights: Checkpoint | None,
    resume: bool = False,
    evidence: Evidence | None = None,
) -> Resolved:
    """Puts the choice into the run's config, card and loaders. All ranks must call it.

    Args:
        get_model: gives the model with its initial weights, if there is something to measure.
            The model is then moved to the device.
        resume: `weights` are the run's own, whose choice stands. A run of an earlier release has
            none, and gets the recipe's fallbacks, which were that release's values.
        evidence: the test to use, if not the usual one.
    """
    if not (names := open_keys(job.cfg, run)):
        return run
    if resume:
        recorded = (weights.run.suggested if weights and weights.run else None) or {}
        values = {name: recorded[name] for name in names if name in recorded}
        return _apply(validated(Choice, values, "The checkpoint is damaged: suggested"), run)
    keeps_trained_head = bool(weights and weights.card and _suggested(run).get("has_head"))
    keeps_trained_head &= not run.cfg.train.fit_head  # which replaces it
    evidence = evidence or Evidence(job, run, get_model)
    choice, reasons = _decide(names, run, evidence, keeps_trained_head)
    if reasons:
        logger.info(f"Cropping:   {'; '.join(reasons)}. {_as_overrides(choice, run)}")
    return _apply(choice, run)


def open_keys(given: DictConfig, run: Resolved) -> list[str]:
    """The names of those `CROPPING_KEYS` that the config leaves to the training images."""
    names = [name for name, key in CROPPING_KEYS.items() if SUGGESTED in str(_written(given, key))]
    evaluation = "dataloader.test.dataset.transform"
    stated = ["dataloader.crop_ratio", f"{evaluation}.squash_crop_ratio"]
    stated += [f"{evaluation}.crop_ratio", f"{evaluation}.squash"]
    values = [_written(given, key) for key in stated]
    is_stated = any(value is not None and "${" not in str(value) for value in values)
    node, transform = eval_transform_config(run.cfg.dataloader), run.train.transform
    is_stated |= run.test is not None and not calls(node, EvalTransform)  # such as a live object
    is_open = {
        "squash": not (is_stated or run.card.custom_transform or run.card.preprocessing.pad),
        "scale": isinstance(transform, TrainTransform) and not transform.pad,
        "flip": isinstance(transform, TrainTransform),
        "start_size": isinstance(transform, TrainTransform),
    }
    return [name for name in names if is_open[name]]


def _written(cfg: DictConfig, key: str) -> Any:
    """The value of a dotted key, with an interpolation left as its text."""
    node: Any = cfg
    for name in key.split("."):
        node = dict(node.items_ex(False)).get(name) if OmegaConf.is_dict(node) else None
    return node


def _suggested(run: Resolved) -> dict[str, Any]:
    return dict(run.cfg.get("suggested") or {})


def _decide(
    names: list[str], run: Resolved, evidence: Evidence, keeps_trained_head: bool
) -> tuple[Choice, list[str]]:
    """Returns the choice, and the reason for each part of it."""
    choice, reasons, preprocessing = Choice(), [], run.card.preprocessing
    uses_whole_image = bool(preprocessing.squash and not preprocessing.squash_crop_ratio)
    objection = None
    if "squash" in names:
        if keeps_trained_head or uses_whole_image:
            reason = "as the initial weights were trained"
            objection = "training follows evaluation" if uses_whole_image else None
        else:
            objection = evidence.against("squash")
            reason = f"since {objection or 'it did no harm'}"
        choice["squash"] = uses_whole_image = bool(objection)
        reasons.append(f"{'the whole image' if uses_whole_image else 'a centre crop'}, {reason}")
    trains = run.length.trains
    if "scale" in names:
        objection = objection or (evidence.against("scale") if trains else "nothing is trained")
        choice["scale"] = list(run.cfg.dataloader.train.dataset.transform.scale)
        if objection:
            choice["scale"] = None if uses_whole_image else _LARGE_CROPS
        if trains:
            kind = "no small random crops" if objection else "random crops"
            reasons.append(f"{kind}, since {objection or 'they did no harm'}")
    if "flip" in names:
        objection = evidence.against("flip") if trains else "nothing is trained"
        choice["flip"] = 0.0 if objection else run.cfg.dataloader.train.dataset.transform.flip
        if trains:
            kind = "no mirroring" if objection else "mirroring"
            reasons.append(f"{kind}, since {objection or 'it did no harm'}")
    if "start_size" in names and (side := _small_start(run, evidence.get_model)):
        objection = evidence.against_start(side)
        choice["start_size"] = None if objection else side
        kind = "the full size throughout" if objection else "smaller images at first"
        reasons.append(f"{kind}, since {objection or 'they kept the labels'}")
    return choice, reasons


def _small_start(run: Resolved, get_model: Callable[[], nn.Module]) -> int | None:
    """Returns half of the training size, or None if starting with that would save little time."""
    is_short = run.length.max_iter < _MIN_STEPS_TO_GROW
    if is_short or run.cfg.train.compile:  # each size would be compiled anew
        return None
    return small_start(run.train.transform, get_model)


def small_start(transform: Any, get_model: Callable[[], nn.Module]) -> int | None:
    """Returns the size for a run to start at, or None if its network or size suits none."""
    if (side := min(shape_of(transform.size))) < _MIN_SIDE_TO_GROW:
        return None
    growing = transform.starting_at(half_size(side))
    sizes = [growing.size_at(stage / 4) for stage in range(3)]
    return half_size(side) if can_start_small(get_model(), sizes) else None


def half_size(side: int) -> int:
    return side // 16 * 8


def _as_overrides(choice: Choice, run: Resolved) -> str:
    """Formats the choice as overrides. Training's keys are omitted if nothing is trained."""
    values: dict[str, Any] = {
        CROPPING_KEYS[name]: value
        for name, value in choice.items()
        if name == "squash" or run.length.trains
    }
    if "squash" in choice and (ratio := run.card.preprocessing.squash_crop_ratio):
        values[CROPPING_KEYS["squash"]] = True  # these weights squash the image and then crop it
        key = "dataloader.test.dataset.transform.squash_crop_ratio"
        values[key] = 1 if choice["squash"] else ratio
    keys = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in values.items())
    return " ".join(keys)


def _apply(choice: Choice, run: Resolved) -> Resolved:
    cfg, card = run.cfg, run.card
    with read_write(cfg):
        cfg.suggested = _suggested(run) | dict(choice)  # the recipe's keys refer to these
        if choice.get("squash"):
            cfg.dataloader.squash = True
            if calls(node := eval_transform_config(cfg.dataloader), EvalTransform):
                node.squash = True
                node.pop("squash_crop_ratio", None)
    if choice.get("squash"):
        whole = dataclasses.replace(card.preprocessing, squash=True, squash_crop_ratio=None)
        card = dataclasses.replace(card, preprocessing=whole)
        if run.test:
            _set_transform(run.test, eval_transform(whole))
    if isinstance(run.train.transform, TrainTransform):
        transform = copy.copy(run.train.transform)
        transform.scale = tuple(choice.get("scale", transform.scale) or ())
        transform.flip = choice.get("flip", transform.flip)
        if side := choice.get("start_size"):
            transform = transform.starting_at(side)
        _set_transform(run.train, transform)
    return dataclasses.replace(run, card=card)


def _set_transform(split: Split, transform: Any) -> None:
    split.transform = split.loader.transform = split.dataset.transform = transform
