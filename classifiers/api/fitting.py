"""`fit` trains a classifier on a dataset, in the caller's process."""

import logging
import os
import signal
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from classifiers.api.isolation import isolated
from classifiers.api.result import Run
from classifiers.api.tables import as_root
from classifiers.config import apply_overrides
from classifiers.config.overrides import Overrides, keys_of
from classifiers.data.datasets.opening import name_root
from classifiers.engine.job import read_config
from classifiers.engine.reuse import train_or_reuse
from classifiers.outputs import Place
from classifiers.utils.errors import Stopped, require
from classifiers.utils.logs import log_to_console
from classifiers.utils.urls import is_url

logger = logging.getLogger(__name__)
_ROOT, _OUTPUT = "dataloader.train.dataset.root", "train.output_dir"


@isolated
def fit(
    root: Place | Any = None,
    recipe: Place | DictConfig = "fewshot",
    output_dir: Place | None = None,
    overrides: Overrides | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
) -> Run:
    """Trains a classifier on the images in `root`.

    Repeating the same call continues an interrupted run, or returns the finished one.

    Args:
        root: a dataset in any layout, a `datasets.Dataset` or `DatasetDict`, or a pandas table of
            paths and labels. None keeps the recipe's.
        recipe: a shipped recipe's name, a config file, or a config, which is left unchanged.
        output_dir: by default the recipe's, with a number added if another run is there.
        overrides: values by dotted key, or the command line's `key=value` strings.
        resume: continue the run in `output_dir` even under a changed config, such as more epochs.
        overwrite: replace the run in `output_dir`, and other files that are in the way.

    Returns:
        A `Run`, with the scores, the paths of the files, a predictor and `export`.

    Raises:
        UserError: for a mistake in the arguments, the config or the data.
        KeyboardInterrupt: when interrupted, after saving what has been trained.
    """
    require(not (resume and overwrite), "overwrite=True starts a new run. Drop it or resume=True.")
    overrides = overrides or ()
    with log_to_console():
        cfg, root = read_config(recipe, overrides), as_root(root)
        for name, key, place in (("root", _ROOT, root), ("output_dir", _OUTPUT, output_dir)):
            if place is not None:
                require(
                    isinstance(place, str | os.PathLike) and os.fspath(place),
                    f"{name} must be a path, not {place!r:.80}.",
                )
                require(key not in keys_of(overrides), f"{name} is also among the overrides.")
                is_remote = key == _ROOT and is_url(url := name_root(place))
                apply_overrides(cfg, {key: url if is_remote else _absolute(place)})
        is_folder_fixed = output_dir is not None or _OUTPUT in keys_of(overrides)
        file = None if isinstance(recipe, DictConfig) else os.fspath(recipe)
        try:
            return Run(train_or_reuse(cfg, file, is_folder_fixed, resume, overwrite), cfg)
        except Stopped as stop:
            saved = f" and saved {stop.saved}" if stop.saved else ""
            logger.info(f"Stopped{saved}. The same call continues the run.")
            number = stop.number
    if number != signal.SIGINT:
        signal.raise_signal(number)  # it was meant for the caller, whose handler is back
    raise KeyboardInterrupt


def _absolute(place: Place) -> Path:
    return Path(place).expanduser().absolute()
