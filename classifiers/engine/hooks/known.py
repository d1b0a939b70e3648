"""The hook that gives a finished run's checkpoints what `--reject-unknown` needs."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from detectron2.utils import comm

from classifiers.checkpoint import KnownImages, ModelCard, read_checkpoint
from classifiers.checkpoint.store import BEST
from classifiers.data.labels import rarest_labels
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.device.distributed import copy_from_main, on_main
from classifiers.engine.hooks.saving import Checkpoints, save_and_stop
from classifiers.engine.trainer import Hook
from classifiers.errors import Stopped, require
from classifiers.evaluation.features import with_cache
from classifiers.evaluation.passes import can_sample, features_of, plain_loader, random_sample
from classifiers.modeling.weights import load_weights

logger = logging.getLogger(__name__)
_FEWEST, _PER_CLASS, _MOST = 1000, 5, 5000  # training images kept
_HELD_OUT = 500
_KEYS = {"model": "known", "ema": "ema_known"}  # in a checkpoint


class StoreKnownImages(Hook):
    """Comes after `Evaluation`. It works once, at the end, for the final and the best weights."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        card: ModelCard,
        test: Split | None,
        precision: Precision,
        stop_signal: Callable[[], int],
    ) -> None:
        self.checkpoints, self.card, self.test = checkpoints, card, test
        self.precision, self.stop_signal = precision, stop_signal

    def after_step(self) -> None:
        trainer = self.trainer
        if not (trainer.is_last and can_sample(trainer.split) and hasattr(trainer.net, "features")):
            return
        trainer.check_losses()
        trainer.check_weights()
        try:
            self._store()
        except Stopped as stop:
            raise save_and_stop(stop, self.checkpoints, "hooks_pending") from None
        except Exception as error:  # of the user's own code, and no reason to lose a finished run
            logger.warning(f"The checkpoints will not serve --reject-unknown: {error}")

    def _store(self) -> None:
        trainer, average, store = self.trainer, self.checkpoints.average, self.checkpoints.store
        models = {"model": trainer.net} | ({"ema": average.model} if average else {})
        is_frozen = getattr(trainer.net, "freeze_backbone", False)
        final = {_KEYS[key]: self._fit(model, is_frozen) for key, model in models.items()}
        self.checkpoints.facts = self.checkpoints.facts | final
        best = on_main(self._best_without_known)
        if not best:
            return
        if best["iteration"] != trainer.iter:
            twin, final = copy.deepcopy(trainer.net), {}
            is_start = self.checkpoints.length.is_start(best["iteration"])
            for key in filter(best.get, _KEYS):
                load_weights(twin, best[key], BEST)
                final[_KEYS[key]] = self._fit(twin, is_frozen or is_start)
        on_main(lambda: store.save_best(best | final))

    def _best_without_known(self) -> dict[str, Any] | None:
        """Unless that file is not this run's."""
        path, facts = self.checkpoints.store.folder / BEST, self.checkpoints.facts
        best = read_checkpoint(path) if path.is_file() else {}
        is_own = all(best.get(key) == facts[key] for key in ("seed", "class_names"))
        return best if is_own and "known" not in best else None

    def _fit(self, model: Any, is_cached: bool) -> dict[str, Any]:
        train, test = self.trainer.split, self.test
        if comm.get_world_size() > 1:  # each rank has its own BatchNorm statistics
            copy_from_main(model.buffers(), self.precision.device)
        model, how = with_cache(model) if is_cached else model, (self.precision, self.stop_signal)
        known = features_of(model, plain_loader(self.card, train, test), self._sample(), *how).rows
        require(len(known), "none of the sampled training images can be read.")
        held_out = known[:0]
        if test and can_sample(test):
            rows = np.arange(len(test.dataset))
            rows = rows if test.trained_on is None else rows[~test.trained_on]
            chosen = rows[random_sample(len(rows), _HELD_OUT)]
            held_out = features_of(model, test.loader, chosen, *how).rows
        return vars(KnownImages.fit(known, held_out))

    def _sample(self) -> np.ndarray:
        """As many of each class as there are, in turns; and no more than the run has seen."""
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
