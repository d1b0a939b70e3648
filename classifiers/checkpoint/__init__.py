"""The checkpoint file, and the checkpoints of an output folder."""

from classifiers.checkpoint.format import (
    FORMAT_VERSION,
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from classifiers.checkpoint.store import CheckpointStore

__all__ = [
    "FORMAT_VERSION",
    "CheckpointStore",
    "DamagedCheckpoint",
    "read_checkpoint",
    "write_checkpoint",
]
