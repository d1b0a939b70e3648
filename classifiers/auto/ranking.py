"""Ranks the networks on frozen features of more and more training images, dropping the weak."""

import dataclasses
import logging
import math
import statistics
import time
from contextlib import closing
from typing import Any

import numpy as np
from detectron2.utils import comm

from classifiers.auto.budget import Budget
from classifiers.auto.candidate import Candidate
from classifiers.auto.networks import Network, network_named
from classifiers.auto.planning import Plan, Trial, Workload, best_plan, is_fast_enough, plans_for
from classifiers.auto.request import TEST_DATASET, Recipes
from classifiers.config.save import CROPPING_KEYS
from classifiers.data.datasets.labels import rarest_labels
from classifiers.data.datasets.partly_labelled import PartlyLabelled
from classifiers.data.splits import open_test_split
from classifiers.device.distributed import on_main, start_maximum
from classifiers.engine.job import Job
from classifiers.engine.setup.cropping import choose_cropping, half_size
from classifiers.engine.setup.cropping_evidence import Evidence
from classifiers.engine.setup.summary import check_and_log_data
from classifiers.inference.features import plain_loader
from classifiers.inference.loop import readable_batches
from classifiers.modeling.providers import provider_named
from classifiers.tasks import Predictions
from classifiers.utils.errors import Stopped, UserError, require

logger = logging.getLogger(__name__)
SHARE = 0.3  # of the budget, which the ranking may use if the winner is then trained
_CROPPING_SHARE, _VIEWS_TESTED = 0.07, 4.3  # of the budget; passes over the test's sample
_FIRST_SAMPLE, _GROWTH = 128, 4
_SHORT_BUDGET = 180  # seconds, below which the networks start at a smaller size
_SMALLER, _LARGER, _SMALLEST = 0.7, 1.4, 64  # further sizes to try
_CLOSE = 1.25  # a network stays in while its expected loss is within this multiple of the best


class Ranking:
    """All ranks must make it, and call its methods.

    Attributes:
        finalists: the candidates that are still in, which were all scored on the same images.
        dropped: the trials of the others.
        skipped: why each remaining network was not tried.
        work: set once the first network has been tried.
    """

    work: Workload

    def __init__(self, job: Job, recipes: Recipes, budget: Budget) -> None:
        self.job, self.recipes, self.budget = job, recipes, budget
        self.finalists: list[Candidate] = []
        self.dropped: list[Trial] = []
        self.skipped: dict[str, str] = {}
        self._order = self._sample = np.empty(0, int)
        self._short_side, self._may_grow = 224, False
        self._reserve = 0.0  # the seconds that must be left for training

    @property
    def trials(self) -> list[Trial]:
        return [candidate.trial for candidate in self.finalists]

    def run(self) -> None:
        self._reserve = (1 - SHARE) * self.budget.left()
        for network in self.recipes.networks:
            self._try_network(network)
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.skipped.items())
        require(self.finalists, f"None of the networks can be used:{reasons}")
        max_ms, fastest = self.work.max_ms, min(self.trials, key=lambda trial: trial.latency_ms)
        require(
            is_fast_enough(fastest, max_ms),
            f"No network takes under {max_ms} ms for an image on this machine, with a margin. The "
            f"fastest was {fastest.network} at {fastest.size} px, with {fastest.latency_ms:.1f} "
            "ms. Allow more time for an image, or give smaller networks.",
        )
        self._try_another_size()
        while self._drop_weak() > 1 and self._enlarge_sample():
            pass

    def _spare(self) -> float:
        """The seconds left for ranking. They include any that a frozen winner would not need."""
        left, reserve = self.budget.left(), self._reserve
        plan = best_plan(self.trials, self.work, left) if self.finalists else None
        if plan and not plan.steps:
            reserve = min(reserve, 1.25 * plan.closing_seconds + 5)
        return left - reserve

    def _has_winner(self) -> bool:
        return any(is_fast_enough(trial, self.recipes.request.max_ms) for trial in self.trials)

    def _try_network(self, network: Network) -> None:
        if self._has_winner() and not self._has_time_for(self._guess(network)):
            self._skip(network.name, "there is no time for it")
            return
        if self._has_winner() and not self._could_win(network):
            self._skip(network.name, f"{network.smaller} was too far behind")
            return
        try:
            with self.budget.paused():
                on_main(lambda: provider_named(network.name).fetch(network.name))
            candidate = self._load(network)
        except UserError as error:
            self._skip(network.name, str(error).splitlines()[0])
            return
        if not len(self._order):
            self._look_at_data(candidate)
            candidate = self._load(network)  # with the preprocessing that has just been chosen
        if self._has_winner() and not self._has_time_for(candidate.trial, is_loaded=True):
            self._skip(network.name, "there is no time for it")
            return
        smaller = self._fast_enough(network, candidate)
        for each in dict.fromkeys(
            [smaller or candidate, *[candidate] * bool(self.work.unlabelled)]
        ):
            if (
                not self._has_winner()
                or is_fast_enough(each.trial, self.work.max_ms)
                or self.work.unlabelled
            ):
                self._add(each)
            else:
                self._skip(network.name, f"it takes {each.trial.latency_ms:.0f} ms for an image")

    def _skip(self, network: str, reason: str) -> None:
        self.skipped[network] = reason
        logger.info(f"Skipped:    {network}: {reason}")

    def _load(self, network: Network, size: float | None = None) -> Candidate:
        if signal := start_maximum(self.job.stop.number)()[0]:
            raise Stopped(signal)
        is_short = self.budget.seconds < _SHORT_BUDGET or self._short_side <= _SMALLEST
        if size is None and is_short and network.cost:  # another network may take only one size
            size = _SMALLER * 224
        side = round(size / network.step) * network.step if size else None
        return Candidate(self.job, self.recipes, network.name, side)

    def _guess(self, network: Network) -> Trial | None:
        """Estimates a network's times from those of the slowest one so far."""
        slowest = max(self.trials, key=lambda trial: trial.seconds)
        if not (network.cost and (known := network_named(slowest.network).cost)):
            return None
        factor = network.cost / known
        return dataclasses.replace(slowest, seconds=factor * slowest.seconds, num_images=0)

    def _could_win(self, network: Network) -> bool:
        """Whether it would win or teach with two thirds of the loss of its smaller relative."""
        relatives = [trial for trial in self.trials if trial.network == network.smaller]
        if not (relatives and (guess := self._guess(network))):
            return True
        guess = dataclasses.replace(
            guess, loss=2 / 3 * relatives[0].loss, latency_ms=relatives[0].latency_ms
        )
        plan = best_plan([*self.trials, guess], self.work, self.budget.left())
        return plan is not None and guess in (plan.trial, plan.teacher)

    def _has_time_for(self, trial: Trial | None, is_loaded: bool = False) -> bool:
        """Whether the network can be tried, and could still be made the winner or a teacher."""
        if trial is None:
            return self._spare() > 0
        cost = len(self._sample) * (trial.seconds + self.work.load_seconds) + 1.5
        cost += 0 if is_loaded else trial.setup_seconds + 12 * trial.seconds
        tried = dataclasses.replace(trial, num_images=len(self._sample))
        work = dataclasses.replace(self.work, max_ms=None)
        return cost <= self._spare() and bool(best_plan([tried], work, self.budget.left() - cost))

    def _fast_enough(self, network: Network, candidate: Candidate) -> Candidate | None:
        """Returns the network at the largest size that meets the limit on latency, if any does."""
        max_ms = self.work.max_ms
        while max_ms and not is_fast_enough(trial := candidate.trial, max_ms):
            size = min(
                trial.size * math.sqrt(0.8 * max_ms / trial.latency_ms), trial.size - network.step
            )
            size = size if self._has_winner() else max(size, _SMALLEST)
            if (
                size < _SMALLEST
                or size >= trial.size
                or "dataloader.image_size" in self.recipes.stated
            ):
                return None
            try:
                candidate = self._load(network, size)
            except UserError:  # it takes no such size
                return None
        return candidate

    def _add(self, candidate: Candidate) -> None:
        if self._may_grow:
            candidate.check_growth()
        self._score(candidate)
        self.finalists.append(candidate)

    def _score(self, candidate: Candidate) -> None:
        candidate.cross_validate(self._sample, self.work.load_seconds)
        trial, task = candidate.trial, candidate.task
        kind: type[Predictions] = task.predictions_type
        logger.info(
            f"Frozen:     {trial.network} at {trial.size} px: {kind.TITLES[task.best_metric]} "
            f"{kind.format_score(task.best_metric, trial.score)} and loss {trial.loss:.3f} on "
            f"{trial.num_images:,} training images, {trial.latency_ms:.0f} ms an image"
        )

    def _look_at_data(self, first: Candidate) -> None:
        """Measures the data, and chooses the cropping for all networks with this cheapest one."""
        run, request = first.run, self.recipes.request
        check_and_log_data(run.train, run.test, self.job.device)
        logger.info(f"Training:   {run.train}")
        self._order = _sample_order(rarest_labels(run.train.dataset))
        count = len(self._order)
        self._sample = self._order[: count if count < 1.3 * _FIRST_SAMPLE else _FIRST_SAMPLE]
        sides = [min(sample.size) for sample in run.train.record.samples]
        self._short_side = int(statistics.median(sides or [224]))
        unlabelled = request.unlabelled and PartlyLabelled(run.train.dataset, request.unlabelled)
        self.work = Workload(
            count,
            len(run.test.dataset) if run.test else 0,
            _test_size(run.cfg.dataloader.test, run.test),
            len(unlabelled.added) if unlabelled else 0,
            len(run.card.class_names or ()),
            on_main(lambda: _load_seconds(first, self._order[:32])) / comm.get_world_size(),
            comm.get_world_size(),
            request.max_ms,
        )
        seconds = _VIEWS_TESTED * (first.trial.seconds + self.work.load_seconds)
        limit = min(max(int(_CROPPING_SHARE * self.budget.seconds / seconds), _FIRST_SAMPLE), 2000)
        evidence = Evidence(first.job, run, lambda: first.model, limit)
        chosen = choose_cropping(first.job, run, lambda: first.model, None, evidence=evidence).cfg
        self._may_grow = not evidence.against_start(max(half_size(first.trial.size), 8))
        self.recipes.cropping = cropping = _cropping_keys(chosen)
        whole = "the whole image" if cropping.get(CROPPING_KEYS["squash"]) else "a centre crop"
        crops = (
            "random crops"
            if (cropping[CROPPING_KEYS["scale"]] or [1])[0] < 0.9
            else "no small random crops"
        )
        mirror = "mirroring" if cropping[CROPPING_KEYS["flip"]] else "no mirroring"
        logger.info(f"Cropping:   {whole}, {crops} and {mirror}, by a test on the training images")

    def _plan_for(self, trial: Trial) -> Plan | None:
        plans = plans_for(trial, self.trials, self.work, self.budget.left())
        return min(plans, key=lambda plan: plan.expected_loss, default=None)

    def _try_another_size(self) -> None:
        """Tries the leader on smaller images if time limits it, and otherwise on larger ones."""
        plan = best_plan(self.trials, self.work, self.budget.left())
        if not plan or "dataloader.image_size" in self.recipes.stated:
            return
        ample = best_plan([plan.trial], self.work, 2 * self.budget.left())
        is_limited = bool(ample and ample.expected_loss < 0.97 * plan.expected_loss)
        factor, trial = _SMALLER if is_limited else _LARGER, plan.trial
        guess = dataclasses.replace(trial, seconds=trial.seconds * factor**2)
        size = trial.size * factor
        has_detail = is_limited or size <= max(self._short_side, 230)
        if size < _SMALLEST or not has_detail or not self._has_time_for(guess):
            return
        try:
            candidate = self._load(network_named(trial.network), size)
        except UserError:  # it takes no such size
            return
        if is_fast_enough(candidate.trial, self.work.max_ms):
            self._add(candidate)

    def _drop_weak(self) -> int:
        """Keeps the three most promising at most, and their teachers. Returns how many it kept."""
        plans = sorted(
            filter(None, map(self._plan_for, self.trials)), key=lambda p: p.expected_loss
        )
        close = [
            plan for plan in plans[:3] if plan.expected_loss <= _CLOSE * plans[0].expected_loss
        ]
        kept = [trial for plan in close for trial in (plan.trial, plan.teacher)]
        if close:
            self.dropped += [trial for trial in self.trials if trial not in kept]
            self.finalists = [each for each in self.finalists if each.trial in kept]
        return len(close)

    def _enlarge_sample(self) -> bool:
        """Scores the finalists on more images, as far as there is time. Returns whether it did."""
        per_image = sum(trial.seconds + self.work.load_seconds for trial in self.trials)
        affordable = len(self._sample) + int((self._spare() - 4 * len(self.trials)) / per_image)
        count = min(_GROWTH * len(self._sample), len(self._order), affordable, 5000)
        if count <= len(self._sample) or count < min(1.5 * len(self._sample), len(self._order)):
            return False
        self._sample = self._order[:count]
        for candidate in self.finalists:
            self._score(candidate)
        return True

    def complete(self, trial: Trial) -> list[Candidate]:
        """Scores a finalist on all training images. Returns all possible winners that have been."""
        self._sample, is_complete = self._order, len(self._sample) == len(self._order)
        chosen = [each for each in self.finalists if is_complete or each.trial == trial]
        for candidate in () if is_complete else chosen:
            self._score(candidate)
        return [each for each in chosen if is_fast_enough(each.trial, self.work.max_ms)]


def _sample_order(labels: np.ndarray) -> np.ndarray:
    """Orders the images so that any first part is a useful sample.

    Four images of each class come first, class by class. The others follow in turns.
    """
    rng = np.random.default_rng(0)
    classes = rng.permutation(len(names := np.unique(labels)))[names.searchsorted(labels)]
    order = np.lexsort((rng.random(len(labels)), classes))
    place = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    return order[np.argsort(np.maximum(place, 3), kind="stable")]


def _load_seconds(candidate: Candidate, indices: np.ndarray) -> float:
    loader = plain_loader(candidate.run.card, candidate.run.train, None)
    start = time.monotonic()
    with closing(readable_batches(loader, indices, "reading")) as batches:
        list(batches)
    return (time.monotonic() - start) / len(indices) + 3e-4  # and looking it up in the cache


def _test_size(loader: Any, validation: Any) -> int:
    try:
        test = open_test_split(loader, validation) if validation else None
    except UserError:  # the final run says why it is not scored
        return 0
    return len(test.dataset) if test else 0


def _cropping_keys(cfg: Any) -> dict[str, Any]:
    """States the cropping of a resolved config, in a way that suits any network."""
    transform, squash = cfg.dataloader.train.dataset.transform, cfg.suggested.get("squash")
    keys = {
        CROPPING_KEYS["scale"]: transform.scale and list(transform.scale),
        CROPPING_KEYS["flip"]: transform.flip,
        CROPPING_KEYS["start_size"]: None,
        CROPPING_KEYS["squash"]: bool(cfg.dataloader.squash),
    }
    if squash:
        return keys | {f"{TEST_DATASET}.transform.squash_crop_ratio": 1.0}
    return keys | {"dataloader.crop_ratio": cfg.dataloader.crop_ratio}
