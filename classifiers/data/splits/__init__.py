"""Opens a run's training, validation and test data from their configs, as `Split` objects."""

from classifiers.data.splits.opening import (
    classes_at,
    follow_training,
    has_class_numbers,
    keep_earlier_reading,
    open_test_split,
    open_training,
    open_validation,
)
from classifiers.data.splits.split import Split, inputs_of, length_of

__all__ = [
    "Split",
    "classes_at",
    "follow_training",
    "has_class_numbers",
    "inputs_of",
    "keep_earlier_reading",
    "length_of",
    "open_test_split",
    "open_training",
    "open_validation",
]
