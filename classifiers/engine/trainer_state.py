"""Validates the trainer's state in a checkpoint before a run resumes from it."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import torch

from classifiers.checkpoint.ood_features import DENSE
from classifiers.utils.validation import Count, Positive, validated


class _GradScaler(TypedDict):
    scale: float
    growth_factor: Positive
    backoff_factor: Positive
    growth_interval: Count
    _growth_tracker: Count


class _Unlogged(TypedDict):
    sums: dict[str, float]
    count: Count
    lr: float


class _Evaluation(TypedDict):
    metric: str
    data: str | None
    best: float | None
    best_iteration: int
    since_best: Count
    lower_is_better: bool
    best_scores: dict[str, float]
    chose_best: bool
    last_ranked: int


class _Averaging(TypedDict):
    updates: Count


class _BlendWithStart(TypedDict):
    start: Mapping[str, Annotated[torch.Tensor, DENSE]] | None


_HOOKS = {"Evaluation": _Evaluation, "Averaging": _Averaging, "BlendWithStart": _BlendWithStart}


def check_trainer_state(state: dict[str, Any]) -> None:
    """Raises `InvalidValue` for damaged state. The state of a user's hook may have any form."""
    validated(Count, state.get("iteration"), "trainer.iteration")
    optimizer = validated(dict[str, object], state.get("optimizer"), "trainer.optimizer")
    validated(dict[object, dict[object, object]], optimizer.get("state"), "trainer.optimizer.state")
    name = "trainer.optimizer.param_groups"
    for group in validated(list[dict[str, object]], optimizer.get("param_groups"), name):
        validated(list[int], group.get("params"), f"params in {name}")
    if state.get("grad_scaler") != {}:  # which it is without float16
        validated(_GradScaler, state.get("grad_scaler"), "trainer.grad_scaler")
    unlogged = validated(_Unlogged, state.get("unlogged"), "trainer.unlogged")
    if unlogged["sums"]:
        validated(Positive, unlogged["count"], "trainer.unlogged.count")
    hooks = validated(dict[str, object], state.get("hooks", {}), "trainer.hooks")
    for name in hooks.keys() & _HOOKS.keys():
        validated(_HOOKS[name], hooks[name], f"trainer.hooks.{name}")
