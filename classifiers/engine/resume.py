"""Finds the checkpoint to resume from, and checks that the config and the data still fit it."""

import logging
from typing import NamedTuple

from classifiers.checkpoint import Checkpoint, CheckpointStore, ModelCard, RunRecord
from classifiers.config.save import UNSET
from classifiers.data.splits import Split
from classifiers.device.distributed import on_main
from classifiers.engine.hooks import Evaluation
from classifiers.engine.run_changes import Change, ChangeKind, as_lines, config_changes
from classifiers.engine.trainer import Trainer
from classifiers.engine.trainer_state import check_trainer_state
from classifiers.utils.errors import UserError, require, some_of
from classifiers.utils.validation import InvalidValue

logger = logging.getLogger(__name__)
_START_ANEW = "or start a new run from these weights with train.init_checkpoint"
# The seed is compared with the one that the run drew, since its config may have left it open.
_IGNORED = (ChangeKind.OUTPUT_DIR, ChangeKind.NEW_KEY, ChangeKind.INPUTS, ChangeKind.SEED)


def latest_checkpoint(store: CheckpointStore) -> Checkpoint | None:
    return Checkpoint.from_dict(*latest) if (latest := store.latest()) else None


def find_start(store: CheckpointStore, config: str, seed: int | None) -> Checkpoint | None:
    """Returns the checkpoint to resume from, or None if the folder has none.

    Logs how `config` differs from the run's, and refuses changes that cannot be applied.
    """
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
    try:
        check_trainer_state(saved.progress.trainer)
        changes = config_changes(run.config, config, _IGNORED, run.old_behaviour)
    except InvalidValue as error:
        raise UserError(
            f"{saved.origin} cannot be resumed: {error}. Restore the file, {_START_ANEW}."
        ) from error
    if seed not in (None, run.seed):
        changes.append(Change("train.seed", run.seed, seed))
    refused = list(filter(_prevents_resuming, changes))
    require(
        not refused,
        f"A run cannot resume with these changes:{as_lines(refused)}\nUndo them, {_START_ANEW}.",
    )
    if changes:
        notes = {ChangeKind.INITIAL_WEIGHTS: " (used only at the start)"}
        lines = as_lines(f"{change}{notes.get(change.kind, '')}" for change in changes)
        logger.warning(f"The config has changed. From here on, these apply:{lines}")
    return saved


def _prevents_resuming(change: Change) -> bool:
    if change.kind is ChangeKind.INITIAL_WEIGHTS:  # they may be left out, but not replaced
        return bool(change.new) and change.new != UNSET
    return change.kind in (ChangeKind.ARCHITECTURE, ChangeKind.SEED)


def check_data(
    run: RunRecord,
    saved_card: ModelCard,
    train: Split,
    current_card: ModelCard,
    allow_changed: bool,
) -> None:
    """Raises unless this job's batch size, task, classes and images are the saved run's."""
    saved_batch, current_batch = run.total_batch_size, train.total_batch_size
    require(
        saved_batch == current_batch or None in (saved_batch, current_batch),
        f"The run has a total batch of {saved_batch}, and this job would have {current_batch}, "
        "which moves its place in the data. "
        f"Set dataloader.train.total_batch_size={saved_batch} and "
        f"dataloader.train.batch_size=null, {_START_ANEW}.",
    )
    require(
        saved_card.task == current_card.task,
        f"The run is {saved_card.task}, not {current_card.task}. Undo that, {_START_ANEW}.",
    )
    changed = set(saved_card.class_names or ()) ^ set(current_card.class_names or ())
    require(
        saved_card.class_names == current_card.class_names,
        f"The dataset's classes have changed ({some_of(sorted(changed)) or 'their order'}). "
        f"Restore them, {_START_ANEW}.",
    )
    require(
        saved_card.targets == current_card.targets,
        "The dataset's columns have changed between classes and numbers. "
        f"Restore label_column and number_column, {_START_ANEW}.",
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
    """The iteration at which training starts."""

    iteration: int = 0
    repeat_hooks: bool = False  # whether the hooks of the previous step must run again


def load(
    saved: Checkpoint,
    trainer: Trainer,
    store: CheckpointStore,
    max_iter: int,
    evaluation: Evaluation | None,
) -> Start | None:
    """Loads the checkpoint's state into `trainer`. Returns None if the run is already finished."""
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
