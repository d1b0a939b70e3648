"""The output folder of `auto`: the saved state of its search, and the winner's files."""

import dataclasses
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from classifiers.auto.cross_validation import HeldOut
from classifiers.auto.planning import Plan, Trial, Workload
from classifiers.checkpoint.store import CHECKPOINT, FINAL, POINTER
from classifiers.config import apply_overrides, dump_config
from classifiers.engine.folder import RunFolder
from classifiers.engine.tester import PROBABILITIES
from classifiers.outputs import (
    RUN_FILE,
    Output,
    claim,
    entry_of,
    has_content,
    run_output,
    set_aside,
)
from classifiers.utils.errors import require
from classifiers.utils.files import atomic_write, write_json, write_text
from classifiers.utils.validation import Finite, parse_json

LEADERBOARD = "leaderboard.json"
_RESULTS = (
    "metrics.json",
    "eval.json",
    "predictions.csv",
    "suspects.csv",
    PROBABILITIES,
    "report.html",
)
_RUN_NAME = re.compile(r"(final|so_far|fold_\d+)(-teacher)?")


@dataclasses.dataclass
class State:
    """What a later call needs in order to continue. It is saved as search/state.json.

    Attributes:
        request: the digest of the arguments and the data.
        spent: the seconds that have been used.
        plan: set once the ranking has ended, together with the fields that follow it.
        frozen, held_out: for a cross-validated dataset, the best frozen plan, and the outputs that
            score the plan which is best so far.
        has_folds: whether the folds of `plan` have been trained.
    """

    request: str
    minutes: Finite
    spent: Finite = 0.0
    is_finished: bool = False
    plan: Plan | None = None
    work: Workload | None = None
    cropping: dict[str, bool | Finite | list[Finite] | None] = dataclasses.field(
        default_factory=dict
    )
    finalists: list[Trial] = dataclasses.field(default_factory=list)
    dropped: list[Trial] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    frozen: Plan | None = None
    held_out: HeldOut | None = None
    has_folds: bool = False


class Workspace:
    """Only rank 0 calls the methods that write.

    Attributes:
        search: the subfolder for the state, and for the runs that the search trains.
    """

    def __init__(self, path: Path) -> None:
        self.folder, self.search = RunFolder(str(path)), path / "search"
        self._state_file = self.search / "state.json"

    def saved_state(self) -> State | None:
        if not (has_content(self._state_file) and entry_of(self._state_file)):
            return None
        return parse_json(State, self._state_file.read_bytes(), str(self._state_file))

    def is_free_for(self, request: str, minutes: float) -> bool:
        """Whether it holds no run, or a search that this call repeats or continues."""
        if not (state := self.saved_state()):
            return not (self.folder.holds_run() or self.folder.holds_scores())
        return state.request == request and not (state.is_finished and state.minutes != minutes)

    def open(
        self, request: str, minutes: float, overwrite: bool, inputs: Any, images: Any
    ) -> State:
        """Claims the files, and returns the state to go on from."""
        require(
            overwrite or self.is_free_for(request, minutes),
            lambda say: f"{self.folder.path} already holds a run with other arguments or data. "
            f"Choose another output folder, or add {say.overwrite} to replace that run.",
        )
        if not overwrite and (state := self.saved_state()):
            state.minutes = minutes
            return state
        self.folder.claim_for_training(True, overwrite, inputs, images)
        files = dict.fromkeys([self.folder.path / LEADERBOARD, self._state_file], RUN_FILE)
        claim(files, overwrite, inputs)
        for run in self._runs():  # the earlier winner stays until there is a new one
            run.clear()
        self.save(state := State(request, minutes))
        return state

    def save(self, state: State) -> None:
        write_json(run_output(self._state_file), dataclasses.asdict(state))

    def _runs(self) -> Iterator[RunFolder]:
        paths = self.search.iterdir() if self.search.is_dir() else ()
        return (RunFolder(str(path)) for path in paths if _RUN_NAME.fullmatch(path.name))

    def adopt(self, run: Path, cfg: DictConfig) -> None:
        """Makes the output folder a copy of a finished run, as if that had been trained here."""
        path = self.folder.path
        self.folder.begin(dump_config(apply_overrides(cfg, {"train.output_dir": path})))
        set_aside(path, [path / LEADERBOARD])
        entry = entry_of(run / FINAL)
        outputs = {
            FINAL: Output(path / FINAL, CHECKPOINT, "set aside", entry.label if entry else "")
        }
        outputs |= {name: run_output(path / name) for name in _RESULTS if has_content(run / name)}
        for name, output in outputs.items():
            with open(run / name, "rb") as source, atomic_write(output) as copy:
                shutil.copyfileobj(source, copy, 1 << 22)
        write_text(run_output(path / POINTER), FINAL)

    def tidy(self, keeps_teacher: bool) -> None:
        """Deletes the search's checkpoints and results. The winner's config names its teacher."""
        for run in self._runs():
            if not (keeps_teacher and run.path.name == "final-teacher"):
                run.clear()
