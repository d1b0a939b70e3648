"""Reads and writes checkpoints, describes the model in them, and manages those of a run."""

from classifiers.checkpoint.card import (
    FORMAT_VERSION,
    Calibration,
    ModelCard,
    Network,
    Preprocessing,
)
from classifiers.checkpoint.contents import Checkpoint, DatasetRecord, RunRecord, open_checkpoint
from classifiers.checkpoint.format import DamagedCheckpoint, read_checkpoint, write_checkpoint
from classifiers.checkpoint.ood_features import OODFeatures
from classifiers.checkpoint.store import CheckpointStore
from classifiers.checkpoint.targets import Target

__all__ = [
    "FORMAT_VERSION",
    "Calibration",
    "Checkpoint",
    "CheckpointStore",
    "DamagedCheckpoint",
    "DatasetRecord",
    "ModelCard",
    "Network",
    "OODFeatures",
    "Preprocessing",
    "RunRecord",
    "Target",
    "open_checkpoint",
    "read_checkpoint",
    "write_checkpoint",
]
