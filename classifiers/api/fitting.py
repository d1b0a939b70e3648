"""`fit`: from a folder of images to a finished run, in the caller's process."""

import logging
import os
import signal
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from classifiers.api import reuse
from classifiers.api.guest import as_guest
from classifiers.api.result import Run, version_of
from classifiers.api.tables import as_root
from classifiers.checkpoint.store import FINAL
from classifiers.config import apply_overrides, read_options
from classifiers.config.overrides import Overrides, keys_of
from classifiers.data.sources.opening import name_root, scanning_once
from classifiers.data.sources.store import is_url
from classifiers.engine.folder import RunFolder
from classifiers.engine.job import read_config
from classifiers.engine.run import run_job
from classifiers.errors import Stopped, require
from classifiers.logs import log_to_console
from classifiers.outputs import Place

logger = logging.getLogger(__name__)
_ROOT, _OUTPUT = "dataloader.train.dataset.root", "train.output_dir"


@as_guest
def fit(
    root: Place | Any = None,
    recipe: Place | DictConfig = "fewshot",
    output_dir: Place | None = None,
    overrides: Overrides | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
) -> Run:
    """Trains on the images in `root`. The same call again continues the run, or returns it.

    Args:
        root: a dataset in any layout, a `datasets.Dataset` or `DatasetDict`, or a pandas table of
            paths and labels. None keeps the recipe's.
        recipe: a shipped recipe's name, a config file, or a config, which is left unchanged.
        output_dir: by default the recipe's, with a number added if another run is there.
        overrides: values by dotted key, or the command line's `key=value` strings.
        resume: continue the run in `output_dir` even under a changed config, such as more epochs.
        overwrite: replace the run in `output_dir`, and other files that are in the way.

    Raises:
        UserError: for a mistake in the arguments, the config or the data.
        KeyboardInterrupt: when interrupted, after saving what has been trained.
    """
    require(not (resume and overwrite), "overwrite=True starts a new run. Drop it or resume=True.")
    overrides = overrides or ()
    with log_to_console(), scanning_once():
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
        is_known = reuse.stamp_inputs(cfg)
        path = _absolute(read_options(cfg.train).output_dir)
        if output_dir is not None or _OUTPUT in keys_of(overrides):
            folder = RunFolder(str(path))
        else:
            folder = _choose_folder(path, cfg, is_known, resume or overwrite)
        apply_overrides(cfg, {_OUTPUT: folder.path})
        file = None if isinstance(recipe, DictConfig) else os.fspath(recipe)
        try:
            return _train(cfg, file, folder, is_known, resume, overwrite)
        except Stopped as stop:
            saved = f" and saved {stop.saved}" if stop.saved else ""
            logger.info(f"Stopped{saved}. The same call continues the run.")
            number = stop.number
    if number != signal.SIGINT:
        signal.raise_signal(number)  # it was meant for the caller, whose handler is back
    raise KeyboardInterrupt


def _absolute(place: Place) -> Path:
    return Path(place).expanduser().absolute()


def _is_finished(folder: RunFolder) -> bool:
    return (folder.path / FINAL).is_file()


def _choose_folder(base: Path, cfg: DictConfig, is_known: bool, wants_used: bool) -> RunFolder:
    used, free = reuse.numbered_runs(base)
    for folder in reversed(used):
        if not reuse.changes(folder, cfg) and (is_known or not _is_finished(folder)):
            return folder
    if not (wants_used and used):
        return free
    require(len(used) == 1, f"There are runs in {base} and beside it. Name one with output_dir.")
    return used[0]


def _train(
    cfg: DictConfig,
    file: str | None,
    folder: RunFolder,
    is_known: bool,
    resume: bool,
    overwrite: bool,
) -> Run:
    other, finished = "", version_of(folder.path / FINAL)
    if folder.holds_run():
        other = reuse.changes(folder, cfg)
        if finished and not (is_known or resume):
            other = other or "with objects in its config that may have changed since"
        require(
            not other or resume or overwrite,
            f"{folder.path} already holds a run, {other}. Choose another output_dir, or add "
            "overwrite=True to replace that run or resume=True to continue it.",
        )
        if not (other or (finished and overwrite)):
            resume, overwrite = True, False
    if number := run_job(cfg, config_file=file, resume=resume, overwrite=overwrite):
        raise Stopped(number)

    run = Run(folder.path, cfg)
    had_nothing_to_do = finished and finished == version_of(run.checkpoint)
    if had_nothing_to_do and other != reuse.FOREIGN:
        require(
            not other,
            f"The run in {folder.path} is finished, {other}, so resuming it would change nothing. "
            "Raise train.epochs, choose another output_dir, or use overwrite=True instead.",
        )
    # `--eval-only` notes the weights, and may have scored others, or other images.
    is_in_doubt = other or not is_known or "weights" in run.metrics or not run.metrics
    if had_nothing_to_do and is_in_doubt and cfg.dataloader.get("test") is not None:
        run_job(cfg, config_file=file, resume=True, eval_only=True)
        return Run(folder.path, cfg)
    return run
