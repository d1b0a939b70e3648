"""The checkpoint file, the model's card in it, and the checkpoints of an output folder."""

from classifiers.checkpoint.card import Calibration, ModelCard, Network, Preprocessing
from classifiers.checkpoint.contents import Checkpoint, DatasetRecord, RunRecord, open_checkpoint
from classifiers.checkpoint.format import (
    FORMAT_VERSION,
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from classifiers.checkpoint.known import KnownImages
from classifiers.checkpoint.store import CheckpointStore

__all__ = [
    "FORMAT_VERSION",
    "Calibration",
    "Checkpoint",
    "CheckpointStore",
    "DamagedCheckpoint",
    "DatasetRecord",
    "KnownImages",
    "ModelCard",
    "Network",
    "Preprocessing",
    "RunRecord",
    "open_checkpoint",
    "read_checkpoint",
    "write_checkpoint",
]
