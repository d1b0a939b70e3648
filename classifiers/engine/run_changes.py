"""Compares a saved run with the run that a config and a dataset would give now.

Resuming, cross-validation and `fit` all ask "is this the same run?". They get the same list of
typed changes, and each decides which kinds of change it accepts.
"""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from classifiers.checkpoint.migrations import OldBehaviour
from classifiers.config import differences
from classifiers.config.save import INPUTS_KEY, UNSET, without_suggestions


class ChangeKind(enum.Enum):
    """What a changed key means for a run."""

    OUTPUT_DIR = enum.auto()  # the run's folder was moved or is spelt differently
    EXECUTION = enum.auto()  # how the work is done, such as the number of workers
    NEW_KEY = enum.auto()  # the saved config lacks the key, and it is null now
    INPUTS = enum.auto()  # the digest that `fit` takes of the images, labels and weights
    SEED = enum.auto()
    INITIAL_WEIGHTS = enum.auto()  # has an effect only when a run starts
    ARCHITECTURE = enum.auto()  # the saved weights or optimizer state would no longer fit
    SETTING = enum.auto()  # any other key


_KEY_PATTERNS = {
    ChangeKind.OUTPUT_DIR: r"train\.output_dir",
    ChangeKind.EXECUTION: r"train\.(device|log_period|checkpointer\..*)"
    r"|.*\.(num_workers|evaluator\.(probabilities|scratch_gb))",
    ChangeKind.INPUTS: INPUTS_KEY,
    ChangeKind.SEED: r"train\.seed",
    ChangeKind.INITIAL_WEIGHTS: r"train\.init_checkpoint"
    r"|model\.model\.(pretrained|zero_init_residual)",
    ChangeKind.ARCHITECTURE: r"(model|model\.model|optimizer)\._target_|model\.model\.name",
}


@dataclass(frozen=True)
class Change:
    """One key whose value differs. A key that a config lacks has the value `UNSET`."""

    key: str
    old: Any
    new: Any

    @property
    def kind(self) -> ChangeKind:
        if (self.old, self.new) == (UNSET, None):
            return ChangeKind.NEW_KEY
        matches = (kind for kind, keys in _KEY_PATTERNS.items() if re.fullmatch(keys, self.key))
        return next(matches, ChangeKind.SETTING)

    def __str__(self) -> str:
        return f"{self.key}: {self.old!r} -> {self.new!r}"


def config_changes(
    saved_config: str,
    current_config: str,
    ignore: Iterable[ChangeKind] = (),
    old_behaviour: OldBehaviour | None = None,
) -> list[Change]:
    """Lists the keys that differ between two dumped configs.

    Args:
        ignore: the kinds of change to leave out.
        old_behaviour: what the saved run keeps from an earlier release, if it will be resumed.

    Raises:
        InvalidValue: if `saved_config` is damaged.
    """
    has_fixed_settings = old_behaviour is not None and old_behaviour.fixed_settings
    if has_fixed_settings:
        current_config = without_suggestions(current_config)
    pairs = differences(saved_config, current_config)
    if has_fixed_settings:  # `resolve` keeps it off
        pairs.pop("optimizer.params.freeze_below", None)
    changes, ignored = [Change(key, *pair) for key, pair in pairs.items()], set(ignore)
    return [change for change in changes if change.kind not in ignored]


def as_lines(changes: Iterable[object]) -> str:
    """Formats changes for a message, each on an indented line of its own."""
    return "".join(f"\n  {change}" for change in changes)
