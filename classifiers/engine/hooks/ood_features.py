"""Stores features of training images in a run's checkpoints, for `--reject-unknown`."""

import copy
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from classifiers.checkpoint import ModelCard, OODFeatures, read_checkpoint
from classifiers.checkpoint.contents import Weights
from classifiers.checkpoint.store import BEST
from classifiers.data.datasets.labels import rarest_labels
from classifiers.device import Precision
from classifiers.device.distributed import copy_from_main, on_main
from classifiers.engine.hooks.evaluation import Evaluation
from classifiers.engine.hooks.saving import Checkpoints, save_and_stop
from classifiers.engine.trainer import Hook
from classifiers.inference.feature_cache import with_cache
from classifiers.inference.features import can_sample, features_of, plain_loader, random_sample
from classifiers.utils.errors import Stopped, require

logger = logging.getLogger(__name__)
_FEWEST, _PER_CLASS, _MOST = 1000, 5, 5000  # training images kept
_HELD_OUT = 500
_KEYS = {"model": "known", "ema": "ema_known"}  # in a checkpoint
_GIVING_UP = "The checkpoints will not serve --reject-unknown"


def plain_copy(model: nn.Module) -> nn.Module | None:
    """Copies the model for `StoreOODFeatures`, before the trainer changes it.

    A compiled model hides its features, IPEX's model cannot load other weights, and
    SyncBatchNorm cannot be copied.
    """
    try:
        return copy.deepcopy(model) if hasattr(model, "features") else None
    except Exception as error:  # of the user's own network, which may train all the same
        logger.warning(f"{_GIVING_UP}: the model cannot be copied ({error}).")
        return None


class StoreOODFeatures(Hook):
    """Computes the features once, at the end, for the final and the best weights.

    It must come after `Evaluation`.

    Args:
        model: a `plain_copy`, into which each set of weights is loaded in turn.
        precision, test_precision: those for the training images and for the validation images.
    """

    def __init__(
        self,
        model: Any,
        checkpoints: Checkpoints,
        card: ModelCard,
        evaluation: Evaluation | None,
        precision: Precision,
        test_precision: Precision,
        stop_signal: Callable[[], int],
    ) -> None:
        self.model, self.checkpoints, self.card = model, checkpoints, card
        self.evaluation, self.test = evaluation, evaluation.tester.split if evaluation else None
        self.precision, self.test_precision = precision, test_precision
        self.stop_signal = stop_signal
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def before_train(self) -> None:
        """Lets the last evaluation keep its features, if that saves much of this hook's work."""
        size = self.test.size or 0 if self.test else 0
        if self.evaluation and self.model is not None and 100 < size <= 4 * _HELD_OUT:
            self._scratch = tempfile.TemporaryDirectory()
            self.evaluation.final_features = Path(self._scratch.name)

    def after_train(self) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def after_step(self) -> None:
        trainer = self.trainer
        if not (trainer.is_last and self.model is not None and can_sample(trainer.split)):
            return
        trainer.check_losses()
        final = self.checkpoints.weights()
        try:
            self._store(final)
        except Stopped as stop:
            raise save_and_stop(stop, self.checkpoints, "hooks_pending") from None
        except Exception as error:  # of the user's own code, and no reason to lose a finished run
            logger.warning(f"{_GIVING_UP}: {error}")

    def _store(self, final: dict[str, Any]) -> None:
        self.precision.device.place(self.model, self.checkpoints.facts["channels_last"])
        ood_features = self._ood_features(final)
        self.checkpoints.facts = self.checkpoints.facts | ood_features
        if best := on_main(self._best_without_ood_features):
            is_final = best["iteration"] == final["iteration"]
            best |= ood_features if is_final else self._ood_features(best)
            on_main(lambda: self.checkpoints.store.save_best(best))

    def _ood_features(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        is_cached = getattr(self.model, "freeze_backbone", False)
        is_cached |= self.checkpoints.length.is_start(checkpoint["iteration"])
        keys = filter(checkpoint.get, _KEYS)
        return {_KEYS[key]: self._fit(checkpoint[key], is_cached) for key in keys}

    def _best_without_ood_features(self) -> dict[str, Any] | None:
        """The content of model_best.pth, if it is this run's and has no features yet."""
        path, facts = self.checkpoints.store.folder / BEST, self.checkpoints.facts
        best = read_checkpoint(path) if path.is_file() else {}
        is_of_this_run = all(best.get(key) == facts[key] for key in ("seed", "class_names"))
        return best if is_of_this_run and "known" not in best else None

    def _fit(self, weights: Weights, is_cached: bool) -> dict[str, Any]:
        model, train, test = self.model, self.trainer.split, self.test
        (state := model.state_dict()).update(weights)  # it carries the modules' versions
        model.load_state_dict(state)
        copy_from_main(model.buffers(), self.precision.device)  # each rank has its own statistics
        model, loader = (
            with_cache(model) if is_cached else model,
            plain_loader(self.card, train, test),
        )
        training = features_of(model, loader, self._sample(), self.precision, self.stop_signal)
        require(len(training.rows), "none of the sampled training images can be read.")
        held_out = training.rows[:0]
        if test and can_sample(test):
            rows = np.arange(len(test.dataset))
            rows = rows if test.trained_on is None else rows[~test.trained_on]
            chosen = rows[random_sample(len(rows), _HELD_OUT)]
            if self._scratch and not is_cached:
                model = with_cache(model, Path(self._scratch.name))
            how = self.test_precision, self.stop_signal
            held_out = features_of(model, test.loader, chosen, *how).rows
        return vars(OODFeatures.fit(training.rows, held_out))

    def _sample(self) -> np.ndarray:
        """Samples the classes evenly, and takes no more images than the run has trained on."""
        train, length = self.trainer.split, self.checkpoints.length
        limit = min(max(_FEWEST, _PER_CLASS * len(self.card.class_names or ())), _MOST)
        if not length.scores_start:
            limit = min(limit, (self.trainer.iter + 1) * length.batch)
        order = random_sample(len(train.dataset), len(train.dataset))
        if train.catalog is not None:
            labels = np.asarray(rarest_labels(train.dataset))[order]
            by_class = np.argsort(labels, kind="stable")
            turns = np.arange(len(order)) - np.searchsorted(labels[by_class], labels[by_class])
            order = order[by_class][np.argsort(turns, kind="stable")]
        return order[:limit]
