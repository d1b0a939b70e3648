"""Loading, overriding, checking and saving configs."""

from classifiers.config.load import get_config, load_config
from classifiers.config.nodes import build, target_of
from classifiers.config.options import TrainOptions, default_train, read_options
from classifiers.config.overrides import apply_overrides
from classifiers.config.save import differences, dump_config, flatten

__all__ = [
    "TrainOptions",
    "apply_overrides",
    "build",
    "default_train",
    "differences",
    "dump_config",
    "flatten",
    "get_config",
    "load_config",
    "read_options",
    "target_of",
]
