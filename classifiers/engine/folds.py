"""The folds of a cross-validation: their configs and folders, and which of them may go on.

Their checkpoints are the only state. Each has its config, its seed and a record of its data.
"""

import copy
import logging
import re
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import RunRecord
from classifiers.checkpoint.store import FINAL
from classifiers.config import build, differences, dump_config, read_options
from classifiers.config.nodes import calls
from classifiers.config.save import UNSET
from classifiers.data import ImageDataset, build_data_loader, identity
from classifiers.data.labels import class_sizes
from classifiers.data.sources.fetching import fetch_together
from classifiers.data.sources.opening import name_root, scanning_once
from classifiers.engine.folder import ADVICE, RunFolder
from classifiers.engine.resume import latest_checkpoint
from classifiers.errors import UserError, require, some_of
from classifiers.evaluation import ClassificationAcc
from classifiers.evaluation.accuracy import ours_among
from classifiers.evaluation.pooling import FILES
from classifiers.evaluation.tester import PROBABILITIES, claim_probabilities
from classifiers.outputs import claim, is_ours, set_aside

logger = logging.getLogger(__name__)
DEFAULT_FOLDS = 5
# These say how the work is done, and may change between two attempts.
_HARMLESS = re.compile(
    r"train\.(output_dir|device|log_period|checkpointer\..*)"
    r"|.*\.(num_workers|evaluator\.(probabilities|scratch_gb))"
)


class Begun(NamedTuple):
    """What a fold's latest checkpoint says."""

    run: RunRecord
    is_finished: bool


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
        with scanning_once():
            fetch_together([name_root(train.root)])
            self.whole = self._undivided()
        self._fingerprint = self.whole.fingerprint()

    def _undivided(self) -> ImageDataset:
        return build(self.cfg.dataloader.train.dataset, transform=None, folds=None, holdout=0.0)

    def check_data(self) -> None:
        """Each fold reads the root anew."""
        require(
            self._undivided().fingerprint() == self._fingerprint,
            f"Names, labels or files in {self.whole.root} have changed while the folds ran. "
            "Restore them and use --resume, or start anew with --overwrite.",
        )

    def path(self, fold: int) -> Path:
        return self.folder.path / f"fold_{fold}"

    def config(self, fold: int) -> DictConfig:
        cfg = copy.deepcopy(self.cfg)
        cfg.train.output_dir = str(self.path(fold)).replace("${", r"\${")
        for dataset in (cfg.dataloader.train.dataset, cfg.dataloader.test.dataset):
            dataset.folds, dataset.fold = self.folds, fold
        return cfg

    def _dataset(self, fold: int, split: str) -> ImageDataset:
        return build(self.config(fold).dataloader.train.dataset, transform=None, split=split)

    @scanning_once()
    def prepare(
        self, config_file: str | None, resume: bool, overwrite: bool
    ) -> tuple[int, list[int], list[int]]:
        """Raises unless all folds may run. Returns the seed, the finished folds, and the folds that
        are left from a cross-validation which this one replaces."""
        out = self.folder.path
        require(
            not (self.folder.holds_run() or is_ours(out / "eval.json", "evaluation")),
            f"{out} holds a run of `classifiers train`. Set train.output_dir to another folder.",
        )
        self._warn_of_rare_classes()
        names = (re.fullmatch(r"fold_(0|[1-9]\d*)", path.name) for path in out.iterdir())
        used = sorted(int(m[1]) for m in names if m and RunFolder(str(out / m[0])).holds_run())
        require(
            resume
            or overwrite
            or not (used or is_ours(out / "cross_validation.json", FILES["cross_validation.json"])),
            f"{out} already holds a cross-validation. Add --resume to continue it or --overwrite "
            "to replace it, or set train.output_dir.",
        )
        begun = {fold: found for fold in used if resume and (found := self._begun(fold))}
        if self.cfg.train.seed is None:
            self.cfg.train.seed = begun[min(begun)].run.seed if begun else secrets.randbits(31)
        changes = {fold: text for fold in begun if (text := self._change(fold, begun[fold].run))}
        # The folds that --overwrite replaces stay until the first new one is finished.
        is_replacing = 0 in begun and 0 not in changes and not begun[0].is_finished
        for fold in () if is_replacing else changes:
            raise UserError(
                f"{self.path(fold)} was trained {changes[fold]}\nFolds must be alike. Undo that, "
                "start anew with --overwrite in place of --resume, or set train.output_dir."
            )
        inputs = [*self.whole.sources(), config_file, self.cfg.train.init_checkpoint]
        images = self.whole.catalog.image_files
        claim(
            {out / name: kind for name, kind in FILES.items()}, overwrite, inputs, images(), ADVICE
        )
        if build_scorer(self.cfg).probabilities:
            claim_probabilities(out)
        for fold in sorted({*range(self.folds), *used}):
            claim({self.path(fold) / "log.txt": "log"}, overwrite, advice=ADVICE)
            is_new = fold not in begun or fold in changes
            RunFolder(str(self.path(fold))).claim_for_training(is_new, overwrite, inputs, images())
        finished = [fold for fold in begun if begun[fold].is_finished and fold not in changes]
        stale = [fold for fold in used if fold] if overwrite else list(changes)
        return self.cfg.train.seed, finished, stale

    def _warn_of_rare_classes(self) -> None:
        """Also finds an empty fold, before any is trained."""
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

    def _begun(self, fold: int) -> Begun | None:
        if not (saved := latest_checkpoint(RunFolder(str(self.path(fold))).checkpoints)):
            return None
        if not (saved.run and saved.progress):
            raise UserError(f"{saved.origin} was written by another trainer. Move it.")
        is_final = Path(saved.origin).name == FINAL
        return Begun(saved.run, is_final and saved.progress.status == "finished")

    def _change(self, fold: int, run: RunRecord) -> str:
        """How `run` differs from what that fold would be now."""
        lines = [
            f"\n  {key}: {old!r} -> {new!r}"
            for key, (old, new) in differences(run.config, dump_config(self.config(fold))).items()
            if not _HARMLESS.fullmatch(key) and (old, new) != (UNSET, None)
        ]
        if lines:
            return f"with another config:{''.join(lines)}"
        dataset, record = self._dataset(fold, "train"), run.dataset
        if dataset.fingerprint() == record.fingerprint and identity.holds_samples(dataset, record):
            return ""
        return f"on other data: names, labels or files in {dataset.root} have changed."

    def clear(self, stale: list[int]) -> None:
        """Once a fold has been trained, earlier results are no longer those of the folds."""
        out = self.folder.path
        optional = [PROBABILITIES] if is_ours(out / PROBABILITIES, "probabilities") else []
        set_aside(out, [out / name for name in (*FILES, *optional)])
        for fold in stale:
            RunFolder(str(self.path(fold))).clear()


def build_scorer(cfg: DictConfig, *model: Any) -> ClassificationAcc:
    """Our own evaluator, with the options of the config's. `model` is its classes and task."""
    given = [*ours_among(build(cfg.dataloader.evaluator)), ClassificationAcc()][0]
    keys = ("probabilities", "flip_averaging", "scratch_gb")
    return ClassificationAcc(*model, **{key: getattr(given, key) for key in keys})
