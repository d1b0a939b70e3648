"""Where a run starts, and whether it may go on under today's config and data."""

import logging
from typing import NamedTuple

from classifiers.checkpoint import Checkpoint, CheckpointStore, ModelCard, RunRecord
from classifiers.config import differences
from classifiers.config.save import INPUTS_KEY, UNSET, without_suggestions
from classifiers.data.splits import Split
from classifiers.device.distributed import on_main
from classifiers.engine.hooks import Evaluation
from classifiers.engine.trainer import Trainer
from classifiers.errors import UserError, require, some_of

logger = logging.getLogger(__name__)
_START_ANEW = "or start a new run from these weights with train.init_checkpoint"
# The checkpoint's state was made under these, and does not carry over to other values.
_FIXED = ("model._target_", "model.model._target_", "model.model.name", "optimizer._target_")
# These act only at the start. Leaving them out of the command later does no harm.
_AT_START = ("train.init_checkpoint", "model.model.pretrained", "model.model.zero_init_residual")


def latest_checkpoint(store: CheckpointStore) -> Checkpoint | None:
    return Checkpoint.from_dict(*latest) if (latest := store.latest()) else None


def find_start(store: CheckpointStore, config: str, seed: int | None) -> Checkpoint | None:
    """The checkpoint to resume from. Shows how `config` differs, and refuses what cannot apply."""
    if not (saved := latest_checkpoint(store)):
        logger.info(f"There is no checkpoint in {store.folder} yet: starting from the beginning")
        return None
    if not ((run := saved.run) and saved.progress):
        why = (
            "holds only weights and their card" if saved.card else "was written by another trainer"
        )
        raise UserError(
            f"{saved.origin} {why}, so it cannot be resumed. Start from its weights with "
            "train.init_checkpoint, in another train.output_dir."
        )
    changes = differences(run.config, without_suggestions(config) if run.defaults == 1 else config)
    # A key that this release has added is no change.
    changes = {key: pair for key, pair in changes.items() if pair != (UNSET, None)}
    if run.defaults == 1:  # `resolve` keeps it off
        changes.pop("optimizer.params.freeze_below", None)
    changes.pop("train.output_dir", None)
    changes.pop(INPUTS_KEY, None)
    changes.pop("train.seed", None)
    if seed not in (None, run.seed):
        changes["train.seed"] = (run.seed, seed)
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
    lines |= {key: f"{lines[key]} (used only at the start)" for key in _AT_START if key in lines}
    if lines:
        logger.warning(
            f"The config has changed. From here on, these apply:{''.join(lines.values())}"
        )
    return saved


def check_data(
    run: RunRecord,
    card: ModelCard,
    train: Split,
    now: ModelCard,
    allow_changed: bool,
) -> None:
    """`run` and `card` are the checkpoint's, and `train` and `now` this job's."""
    before, after = run.total_batch_size, train.total_batch_size
    require(
        before == after or None in (before, after),
        f"The run has a total batch of {before}, and this job would have {after}, which moves its "
        f"place in the data. Set dataloader.train.total_batch_size={before} and "
        f"dataloader.train.batch_size=null, {_START_ANEW}.",
    )
    require(
        card.task == now.task, f"The run is {card.task}, not {now.task}. Undo that, {_START_ANEW}."
    )
    changed = set(card.class_names or ()) ^ set(now.class_names or ())
    require(
        card.class_names == now.class_names,
        f"The dataset's classes have changed ({some_of(sorted(changed)) or 'their order'}). "
        f"Restore them, {_START_ANEW}.",
    )
    if train.differs_from(run.dataset):
        message = (
            f"The training dataset has changed since the checkpoint: it had {run.dataset.size} "
            f"images and has {train.size}, with other names, labels or files."
        )
        old, new = (
            (record.keys or {}) | {"corrections": record.corrections}
            for record in (run.dataset, train.record)
        )
        if keys := [key for key in old | new if old.get(key) != new.get(key)]:
            message += f" It differs in dataloader.train.dataset.{' and .'.join(keys)}."
        require(
            allow_changed,
            f"{message} Restore it, or set train.allow_changed_data=true to go on anyway.",
        )
        logger.warning(f"{message} Going on with it as it is.")


class Start(NamedTuple):
    iteration: int = 0
    repeat_hooks: bool = False  # as in `Trainer.train`


def load(
    saved: Checkpoint,
    trainer: Trainer,
    store: CheckpointStore,
    max_iter: int,
    evaluation: Evaluation | None,
) -> Start | None:
    """Puts `trainer` where the checkpoint was. None if the run has nothing left to do."""
    progress = saved.progress
    assert progress is not None
    trainer.load_state_dict(progress.trainer)
    done = progress.iteration + 1
    require(
        done <= max_iter,
        f"The run has done {done:,} iterations, more than the {max_iter:,} now asked for. "
        "Raise train.max_iter or train.epochs.",
    )
    at_end = done == max_iter or bool(evaluation and evaluation.is_out_of_patience)
    if at_end and progress.status == "finished":
        on_main(lambda: store.make_final(saved.origin))
        logger.info(f"The run is already finished, after {done:,} iterations. Nothing to do.")
        return None
    on_main(lambda: store.reopen(saved.origin, progress.iteration))
    logger.info(f"Resuming from {saved.origin} at iteration {done}")
    if not trainer.split.can_seek:
        logger.warning(
            "dataloader.train is not from classifiers.build_data_loader, so its data order starts "
            "again and the run will differ from an uninterrupted one."
        )
    return Start(done, at_end or progress.status == "hooks_pending")
