"""Makes the `config.yaml` of release 0.1 or 0.2 read its dataset as its run did."""

import contextlib
from pathlib import Path

from omegaconf import DictConfig

from classifiers.checkpoint import Checkpoint, DatasetRecord
from classifiers.checkpoint.migrations import OldBehaviour
from classifiers.checkpoint.store import CheckpointStore
from classifiers.config.load import saved_format
from classifiers.data import splits
from classifiers.device.distributed import on_main
from classifiers.outputs import Place
from classifiers.utils.errors import UserError


def upgrade_reading(cfg: DictConfig, file: Place | None) -> bool:
    """Adds dataset keys to `cfg` if an earlier release saved its `file`. All ranks must call it.

    Only the run's checkpoint, beside the file, tells what that release guessed. Without one, the
    dataset is read like any other, and is refused if it is ambiguous.

    Returns:
        Whether `cfg` has changed.
    """
    record = on_main(lambda: _earlier_record(Path(file).expanduser())) if file else None
    return record is not None and splits.keep_earlier_reading(cfg.dataloader.get("train"), record)


def _earlier_record(file: Path) -> DatasetRecord | None:
    with contextlib.suppress(UserError, OSError):  # the job reports those that matter to it
        version = saved_format(file)
        is_earlier = version is not None and OldBehaviour.of_format(version).old_split
        if is_earlier and (latest := CheckpointStore(file.parent).latest()):
            run = Checkpoint.from_dict(*latest).run
            return run.dataset if run else None
    return None
