"""Decides whether a call of `fit` starts a run, continues one, or returns a finished one."""

import enum
import itertools
import signal
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from classifiers.checkpoint.store import FINAL
from classifiers.config import apply_overrides, dump_config, read_options
from classifiers.config.save import INPUTS_KEY
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.engine.earlier_config import upgrade_reading
from classifiers.engine.folder import RunFolder
from classifiers.engine.inputs_digest import add_inputs_digest
from classifiers.engine.launch.signals import StopRequest
from classifiers.engine.run import run_job
from classifiers.engine.run_changes import Change, ChangeKind, config_changes
from classifiers.engine.tester import is_of_eval_only
from classifiers.utils.errors import Stopped, require, some_of
from classifiers.utils.validation import InvalidValue


class Match(enum.Enum):
    """How the run in a folder relates to a call of `fit`. The values are for messages."""

    SAME = "from the same call"
    CHANGED = "with other {keys}"
    COMMAND_LINE = "from the command line"
    DAMAGED = "whose config.yaml is damaged"
    UNVERIFIABLE = "with objects in its config that may have changed since"


@dataclass(frozen=True)
class Comparison:
    match: Match
    changes: tuple[Change, ...] = ()

    def __str__(self) -> str:
        keys = (
            "images, labels or weights (or code beside the config)"
            if change.kind is ChangeKind.INPUTS
            else change.key
            for change in self.changes
        )
        return self.match.value.format(keys=some_of(keys))


def compare_with_folder(folder: RunFolder, cfg: DictConfig, can_verify: bool = True) -> Comparison:
    """Compares `cfg` with the run in `folder`. If not `can_verify`, no finished run is the same."""
    saved = folder.config.read_text("utf-8", "replace") if folder.config.is_file() else ""
    if f"\n{INPUTS_KEY}: " not in saved:
        return Comparison(Match.COMMAND_LINE)
    try:
        changes = config_changes(saved, dump_config(cfg), [ChangeKind.OUTPUT_DIR])
    except InvalidValue:
        return Comparison(Match.DAMAGED)
    if changes:
        return Comparison(Match.CHANGED, tuple(changes))
    is_finished = (folder.path / FINAL).is_file()
    return Comparison(Match.UNVERIFIABLE if is_finished and not can_verify else Match.SAME)


def train_or_reuse(
    cfg: DictConfig, config_file: str | None, is_folder_fixed: bool, resume: bool, overwrite: bool
) -> Path:
    """Brings the run that `cfg` describes to its end, doing only the work that is missing.

    Args:
        cfg: gets the digest of its inputs and the chosen `train.output_dir`.
        is_folder_fixed: if false, a number is added to a folder that holds another run.

    Returns:
        The run's folder.

    Raises:
        Stopped: after a signal.
    """
    upgrade_reading(cfg, config_file)
    opener = DatasetOpener()  # so that the run reads the very data that the digest describes
    can_verify = add_inputs_digest(cfg, opener)
    folder = RunFolder(str(Path(read_options(cfg.train).output_dir).expanduser().absolute()))
    if not is_folder_fixed:
        folder = _choose_folder(folder, cfg, can_verify, resume or overwrite)
    apply_overrides(cfg, {"train.output_dir": folder.path})

    comparison, final_version = Comparison(Match.SAME), version_of(folder.path / FINAL)
    if folder.holds_run():
        comparison = compare_with_folder(folder, cfg, can_verify or resume)
        require(
            comparison.match is Match.SAME or resume or overwrite,
            f"{folder.path} already holds a run, {comparison}. Choose another output_dir, or add "
            "overwrite=True to replace that run or resume=True to continue it.",
        )
        if comparison.match is Match.SAME and not (final_version and overwrite):
            resume, overwrite = True, False
    stop = StopRequest(on_second_interrupt=signal.default_int_handler)  # the caller lives on
    run_job(
        cfg, config_file=config_file, resume=resume, overwrite=overwrite, stop=stop, opener=opener
    )
    if stop.number:  # the signal came too late to stop the job
        raise Stopped(stop.number)

    if final_version and final_version == version_of(folder.path / FINAL):  # nothing was trained
        require(
            comparison.match in (Match.SAME, Match.COMMAND_LINE),
            f"The run in {folder.path} is finished, {comparison}, so resuming it would change "
            "nothing. Raise train.epochs, choose another output_dir, or use overwrite=True "
            "instead.",
        )
        scores = folder.read_scores()
        has_final_scores = bool(scores) and not is_of_eval_only(scores)
        are_scores_current = comparison.match is Match.SAME and can_verify and has_final_scores
        if not are_scores_current and cfg.dataloader.get("test") is not None:
            run_job(
                cfg, config_file=config_file, resume=True, eval_only=True, stop=stop, opener=opener
            )
    return folder.path


def _choose_folder(
    base: RunFolder, cfg: DictConfig, can_verify: bool, wants_existing: bool
) -> RunFolder:
    """Looks through `base`, `base-2` and so on for the same run, or else for a free folder."""
    numbered = (RunFolder(f"{base.path}-{number}") for number in itertools.count(2))
    used, free = [], base
    while free.holds_run():
        used.append(free)
        free = next(numbered)
    for folder in reversed(used):
        if compare_with_folder(folder, cfg, can_verify).match is Match.SAME:
            return folder
    if not (wants_existing and used):
        return free
    require(
        len(used) == 1, f"There are runs in {base.path} and beside it. Name one with output_dir."
    )
    return used[0]


def version_of(file: Path) -> tuple[int, int] | None:
    """The file's size and time of modification, or None if it does not exist."""
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None
