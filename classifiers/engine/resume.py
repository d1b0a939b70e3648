"""Whether a run may go on under today's config and data."""

import logging
from typing import Any

from classifiers.config import differences
from classifiers.config.save import UNSET
from classifiers.errors import require, some_of

logger = logging.getLogger(__name__)
_START_ANEW = "or start a new run from these weights with train.init_checkpoint"
# The checkpoint's state was made under these, and does not carry over to other values.
_FIXED = ("model._target_", "model.model._target_", "model.model.name", "optimizer._target_")
# These act only at the start. Leaving them out of the command later does no harm.
_AT_START = ("train.init_checkpoint", "model.model.pretrained", "model.model.zero_init_residual")


def check_config(saved: dict[str, Any], config: str, seed: int | None) -> None:
    """Shows what changed, and refuses what cannot be applied."""
    changes = differences(saved["config"], config)
    changes.pop("train.output_dir", None)
    changes.pop("train.seed", None)
    if seed not in (None, saved["seed"]):
        changes["train.seed"] = (saved["seed"], seed)
    lines = {key: f"\n  {key}: {old!r} -> {new!r}" for key, (old, new) in changes.items()}
    refused = [
        key
        for key, (_, new) in changes.items()
        if key in (*_FIXED, "train.seed") or (key in _AT_START and new and new != UNSET)
    ]
    require(
        not refused,
        f"A run cannot resume with these changes:{''.join(lines[key] for key in refused)}\n"
        f"Undo them, {_START_ANEW}.",
    )
    if changes:
        notes = (
            line + " (used only at the start)" * (key in _AT_START) for key, line in lines.items()
        )
        logger.warning(f"The config has changed. From here on, these apply:{''.join(notes)}")


def check_data(saved: dict[str, Any], now: dict[str, Any], allow_changed_data: bool) -> None:
    """`now` holds this job's values of the checkpoint's keys."""
    before, after = saved["total_batch_size"], now["total_batch_size"]
    require(
        before == after or None in (before, after),
        f"The run has a total batch of {before}, and this job would have {after}, which moves its "
        f"place in the data. Set dataloader.train.total_batch_size={before} and "
        f"dataloader.train.batch_size=null, {_START_ANEW}.",
    )
    changed = set(saved["class_names"] or ()) ^ set(now["class_names"] or ())
    require(
        saved["class_names"] == now["class_names"],
        f"The dataset's classes have changed ({some_of(sorted(changed)) or 'their order'}). "
        f"Restore them, {_START_ANEW}.",
    )
    old, new = saved["dataset"], now["dataset"]
    if old.get("fingerprint") != new.get("fingerprint"):
        message = (
            f"The training dataset has changed since the checkpoint: it had {old.get('size')} "
            f"images and has {new.get('size')}, with other names, labels or file sizes."
        )
        require(
            allow_changed_data,
            f"{message} Restore it, or set train.allow_changed_data=true to go on anyway.",
        )
        logger.warning(f"{message} Going on with it as it is.")
