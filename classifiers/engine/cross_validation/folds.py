"""Plans the folds of a cross-validation: their configs and folders, and which can be resumed.

The folds' checkpoints are the only saved state. Each holds its config, its seed and a record of
its data.
"""

import copy
import logging
import re
import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np
from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import DatasetRecord, ModelCard, RunRecord
from classifiers.checkpoint.store import FINAL
from classifiers.config import build, dump_config, read_options
from classifiers.config.nodes import calls, literal
from classifiers.config.save import UNSET
from classifiers.data import ImageDataset, build_data_loader, inherit_options
from classifiers.data.datasets import identity
from classifiers.data.datasets.labels import class_sizes
from classifiers.data.datasets.opening import DatasetOpener, sharing_opener
from classifiers.engine.cross_validation.pooling import FILES
from classifiers.engine.folder import RunFolder, overwrite_advice, record_log
from classifiers.engine.resume import latest_checkpoint
from classifiers.engine.run_changes import Change, ChangeKind, as_lines, config_changes
from classifiers.engine.tester import PROBABILITIES, claim_probabilities, holds_probabilities
from classifiers.evaluation import ClassificationAcc
from classifiers.evaluation.accuracy import builtin_evaluators
from classifiers.outputs import RUN_FILE, claim, entry_of, is_ours, set_aside
from classifiers.utils.errors import UserError, require, some_of

logger = logging.getLogger(__name__)
DEFAULT_FOLDS = 5
# These changes are allowed between two attempts at a cross-validation.
_HARMLESS = (ChangeKind.OUTPUT_DIR, ChangeKind.EXECUTION, ChangeKind.NEW_KEY)
# `keep_earlier_split` states these, with these values.
_EARLIER_KEYS = {"keep_copies": True, "group_column": False, "score_training_images": True}


class FoldState(NamedTuple):
    """The state of a fold, according to its latest checkpoint."""

    run: RunRecord
    is_finished: bool


class FoldChanges(NamedTuple):
    """How a saved fold differs from the planned one. Its data is compared if the configs agree."""

    config: list[Change]
    has_other_data: bool = False

    @property
    def is_same(self) -> bool:
        return not (self.config or self.has_other_data)


class Plan:
    """The folds' configs and folders. Only rank 0 calls `prepare`, `check_data` and `clear`."""

    def __init__(self, given: DictConfig, folds: int | None) -> None:
        OmegaConf.set_readonly(cfg := copy.deepcopy(given), None)
        options, loaders = read_options(cfg.train), cfg.dataloader
        require(
            loaders.get("evaluator") is not None
            and all(
                calls(loader, build_data_loader) and calls(loader.get("dataset"), ImageDataset)
                for loader in (loaders.get("train"), loaders.get("test"))
            ),
            "Cross-validation needs dataloader.evaluator, and an ImageDataset in a "
            "build_data_loader for both dataloader.train and dataloader.test, as in the recipes.",
        )
        train, test = loaders.train.dataset, loaders.test.dataset
        require(
            train.get("split", "train") == "train" and train.get("fold") is None,
            "Cross-validation goes through every fold of the training images. Leave out "
            "dataloader.train.dataset.fold and .split.",
        )
        require(
            identity.same_place(train.root, test.root),
            "Each fold is scored on its part of the training images, so leave out "
            f"dataloader.test.dataset.root, or set it to {train.root}.",
        )
        if options.patience:
            logger.warning(
                "train.patience is off: it would choose the weights by the fold's score."
            )
        self.cfg, self.folder = cfg, RunFolder(options.output_dir)
        self.folds = folds or train.get("folds") or DEFAULT_FOLDS
        cfg.train.patience, cfg.train.allow_changed_data = None, False
        cfg.train.eval_period, cfg.train.seed = options.eval_period or 0, options.seed
        cfg.train.store_known_images, test.split = False, "val"
        self._opener = DatasetOpener()
        self._opener.fetch_together([train.root])
        self._earlier_reading: list[str] = []

    def open_data(self, earlier_record: DatasetRecord | None = None) -> None:
        """Opens the dataset, which all methods that look at the data need.

        With `earlier_record`, it is read and split as release 0.2 did it, so that new folds match
        the started ones.
        """
        if earlier_record:
            with sharing_opener(dataset := self.cfg.dataloader.train.dataset, self._opener):
                keys = inherit_options.keep_earlier_reading(dataset, earlier_record)
                inherit_options.keep_earlier_split(dataset)
            self._earlier_reading = [f"dataloader.train.dataset.{key}." for key in keys]
            self.cfg.train.score_training_images = True
        self.whole = self._undivided(self._opener)
        self._fingerprint = self.whole.fingerprint()

    def _undivided(self, opener: DatasetOpener | None = None) -> ImageDataset:
        with sharing_opener(dataset := self.cfg.dataloader.train.dataset, opener):
            return build(dataset, transform=None, folds=None, holdout=0.0)

    def earlier_record(self) -> DatasetRecord | None:
        """Returns the dataset of the first fold, if release 0.2 began that fold."""
        begun = self._begun(0) if RunFolder(str(self.path(0))).holds_run() else None
        return begun.run.dataset if begun and begun.run.old_behaviour.old_split else None

    def check_data(self) -> None:
        """Raises if the dataset has changed since the start. Each fold reads it again."""
        require(
            self._undivided().fingerprint() == self._fingerprint,
            f"Names, labels or files in {self.whole.root} have changed while the folds ran. "
            "Restore them and use --resume, or start anew with --overwrite.",
        )

    def path(self, fold: int) -> Path:
        return self.folder.path / f"fold_{fold}"

    def config(self, fold: int) -> DictConfig:
        cfg = copy.deepcopy(self.cfg)
        cfg.train.output_dir = literal(str(self.path(fold)))
        for dataset in (cfg.dataloader.train.dataset, cfg.dataloader.test.dataset):
            dataset.folds, dataset.fold = self.folds, fold
        return cfg

    def _dataset(self, fold: int, split: str) -> ImageDataset:
        with sharing_opener(dataset := self.config(fold).dataloader.train.dataset, self._opener):
            return build(dataset, transform=None, split=split)

    def prepare(
        self, config_file: str | None, resume: bool, overwrite: bool
    ) -> tuple[int, list[int], list[int]]:
        """Checks that every fold can run, and claims their output files.

        Returns:
            The seed, the finished folds, and the folds left over from a cross-validation that
            this one replaces.
        """
        out = self.folder.path
        require(
            not (self.folder.holds_run() or self.folder.holds_scores()),
            f"{out} holds a run of `classifiers train`. Set train.output_dir to another folder.",
        )
        self._warn_of_rare_classes()
        names = (re.fullmatch(r"fold_(0|[1-9]\d*)", path.name) for path in out.iterdir())
        used = sorted(
            int(match[1]) for match in names if match and RunFolder(str(out / match[0])).holds_run()
        )
        summary = out / "cross_validation.json"
        was_used = bool(used or (summary.exists() and entry_of(summary)))
        require(
            resume or overwrite or not was_used,
            f"{out} already holds a cross-validation. Add --resume to continue it or --overwrite "
            "to replace it, or set train.output_dir.",
        )
        begun = {fold: state for fold in used if resume and (state := self._begun(fold))}
        if self.cfg.train.seed is None:
            self.cfg.train.seed = begun[min(begun)].run.seed if begun else secrets.randbits(31)
        compared = {fold: self._compare(fold, state.run) for fold, state in begun.items()}
        changes = {fold: change for fold, change in compared.items() if not change.is_same}
        # The folds that --overwrite replaces stay until the first new one is finished.
        is_replacing = 0 in begun and 0 not in changes and not begun[0].is_finished
        if changes and not is_replacing:
            raise self._refusal(min(changes), changes[min(changes)])
        inputs = [*self.whole.sources(), config_file, self.cfg.train.init_checkpoint]
        images = self.whole.catalog.image_files
        results = {out / name: RUN_FILE for name in FILES}
        claim(results, overwrite or was_used, inputs, images(), overwrite_advice)
        if build_scorer(self.cfg).probabilities:
            claim_probabilities(out)
        for fold in sorted({*range(self.folds), *used}):
            folder, log = RunFolder(str(self.path(fold))), self.path(fold) / "log.txt"
            if used and not is_ours(log, RUN_FILE):  # an earlier release had just begun this fold
                record_log(log)
            folder.claim_log(overwrite)
            is_new = fold not in begun or fold in changes
            folder.claim_for_training(is_new, overwrite, inputs, images())
        finished = [fold for fold in begun if begun[fold].is_finished and fold not in changes]
        stale = [fold for fold in used if fold] if overwrite else list(changes)
        return self.cfg.train.seed, finished, stale

    def _warn_of_rare_classes(self) -> None:
        """Warns of classes that some folds lack. An empty fold raises here, before training."""
        classes, parts = self.whole.classes, (self._dataset(n, "val") for n in range(self.folds))
        spread = sum(np.array(class_sizes(part, len(classes))) > 0 for part in parts)
        if rare := [classes[n] for n in np.flatnonzero(spread == 1)]:
            logger.warning(
                f"All images of {some_of(rare)} are in one fold, whose model cannot learn that "
                "class. They will count as mistakes and look suspect. Add images, or groups."
            )
        if rare := [classes[n] for n in np.flatnonzero((spread > 1) & (spread < self.folds))]:
            logger.warning(
                f"Some folds have no image of {some_of(rare)} to score. For scores by class, go "
                "by `pooled` in cross_validation.json."
            )

    def _begun(self, fold: int) -> FoldState | None:
        if not (saved := latest_checkpoint(RunFolder(str(self.path(fold))).checkpoints)):
            return None
        if not (saved.run and saved.progress):
            raise UserError(f"{saved.origin} was written by another trainer. Move it.")
        is_final = Path(saved.origin).name == FINAL
        return FoldState(saved.run, is_final and saved.progress.status == "finished")

    def _compare(self, fold: int, run: RunRecord) -> FoldChanges:
        """Compares a fold's saved run with what that fold would be now."""
        changes = config_changes(run.config, dump_config(self.config(fold)), _HARMLESS)
        if run.defaults < 3:
            changes = [
                change
                for change in changes
                if _EARLIER_KEYS.get(change.key.rpartition(".")[2], UNSET) is not change.new
                and not f"{change.key}.".startswith(tuple(self._earlier_reading))
            ]
        if changes:
            return FoldChanges(changes)
        dataset, record = self._dataset(fold, "train"), run.dataset
        is_same = dataset.fingerprint() == record.fingerprint
        return FoldChanges([], not (is_same and identity.holds_samples(dataset, record)))

    def _refusal(self, fold: int, changes: FoldChanges) -> UserError:
        reason = f"with another config:{as_lines(changes.config)}"
        if changes.has_other_data:
            reason = f"on other data: names, labels or files in {self.whole.root} have changed."
        return UserError(
            f"{self.path(fold)} was trained {reason}\nFolds must be alike. Undo that, "
            "start anew with --overwrite in place of --resume, or set train.output_dir."
        )

    def clear(self, stale: list[int]) -> None:
        """Sets earlier results aside and clears the `stale` folds, once a fold is trained."""
        out = self.folder.path
        optional = [PROBABILITIES] if holds_probabilities(out) else []
        set_aside(out, [out / name for name in (*FILES, *optional)])
        for fold in stale:
            RunFolder(str(self.path(fold))).clear()


def build_scorer(cfg: DictConfig, card: ModelCard | None = None) -> ClassificationAcc:
    """Builds a `ClassificationAcc` with the config's options, for the model of `card`."""
    given = [*builtin_evaluators(build(cfg.dataloader.evaluator)), ClassificationAcc()][0]
    keys = ("probabilities", "flip_averaging", "scratch_gb")
    options = {key: getattr(given, key) for key in keys}
    if card:
        options |= {"classes": card.class_names, "task": card.task, "targets": card.targets}
    return ClassificationAcc(**options)
