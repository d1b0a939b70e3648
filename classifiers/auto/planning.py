"""Chooses how to spend the remaining time, from what has been measured. It runs nothing.

Each way to finish gets an expected loss, and the lowest wins. A frozen network's loss has been
cross-validated. What fine-tuning or distillation would add is only estimated, since trying them
would take the time that is being planned.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from classifiers.engine.hooks.blending import num_compared
from classifiers.utils.validation import Count, Finite, Positive

FOLDS = 3  # for a trained model of a dataset that is cross-validated
# Fine-tuning has about halved the error, given so many steps and epochs.
_BEST_GAIN, _STEPS_FOR_IT, _EPOCHS_FOR_IT = 0.5, 200, 12
_MIN_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 30, 3, 60
_GOOD, _NEARLY_PERFECT = 0.8, 0.95  # skills of a frozen head, between which that gain fades
_DATA_EXPONENT = 0.2  # the loss falls with about this power of the number of images
_TRAINING_COST, _GROWING_COST = 2.9, 0.55  # of a step, as multiples of a forward pass
_MIN_TO_HOLD_OUT, _MAX_FOR_HEAD = 1000, 50_000
_FEW_PER_CLASS, _GAIN_OF_CROPS = 16, 0.05  # with so few images, a head gains from random crops
_LATENCY_MARGIN = 1.1  # a later measurement must stay within the limit too


@dataclass(frozen=True)
class Trial:
    """A frozen network at one image size, with a head that was cross-validated.

    Attributes:
        num_images: the size of the sample of training images. `loss` and `score` are for that
            sample, and `first_score` is for the first, which all trials share. The scores are
            None if no image could be held out.
        skill: from 0 for guessing to 1, as estimated for all the classes.
        seconds: of the forward pass for one image in a batch.
        setup_seconds: of resolving its config and building it.
        can_grow: whether training may start on smaller images.
    """

    network: str
    size: Count
    num_images: Count
    loss: Finite
    score: Finite | None
    first_score: Finite | None
    skill: Finite | None
    seconds: Positive
    setup_seconds: Positive
    latency_ms: Positive
    parameters: Count
    num_features: Count
    can_grow: bool


@dataclass(frozen=True)
class Workload:
    """The amounts of data that the planning goes by.

    Attributes:
        validation, test: the numbers of images. Both are 0 if the dataset is cross-validated.
        load_seconds: of reading and decoding one image.
        processes: how many train together.
    """

    training: Count
    validation: Count
    test: Count
    unlabelled: Count
    num_logits: Count
    load_seconds: Positive
    processes: Count
    max_ms: Positive | None


@dataclass(frozen=True)
class Plan:
    """One way to finish.

    Attributes:
        images, scored, unlabelled: the most training, validation and unlabelled images to use.
        blend: the share of the initial weights in the final ones, unless a hold-out says otherwise.
        closing_seconds: the time that a run needs after its last step. For a frozen network, that
            is the whole run.
        head_crops: whether the head is also fitted on a random crop of each image.
    """

    method: Literal["frozen", "fine-tuned", "distilled"]
    trial: Trial
    expected_loss: Finite
    images: Count
    scored: Count
    steps: Count = 0
    batch: Count = 0
    blend: Finite = 0.0
    closing_seconds: Finite = 0.0
    teacher: Trial | None = None
    unlabelled: Count = 0
    head_crops: bool = False


def is_fast_enough(trial: Trial, max_ms: float | None) -> bool:
    return max_ms is None or _LATENCY_MARGIN * trial.latency_ms <= max_ms


def best_plan(trials: Sequence[Trial], work: Workload, seconds: float) -> Plan | None:
    """Returns the plan with the lowest expected loss, or None if none fits into `seconds`."""
    plans = [plan for trial in trials for plan in plans_for(trial, trials, work, seconds)]
    return min(plans, key=lambda plan: plan.expected_loss, default=None)


def quickest_plan(trials: Sequence[Trial], work: Workload) -> Plan:
    """Returns the least work that still gives a model, for when nothing fits."""
    trial = min((t for t in trials if is_fast_enough(t, work.max_ms)), key=lambda t: t.seconds)
    return Plan("frozen", trial, trial.loss, max(trial.num_images, _fewest_images(work)), 300)


def quick_frozen_plan(trials: Sequence[Trial], work: Workload, seconds: float) -> Plan:
    """Returns the best frozen model that takes about `seconds` if it is not scored."""
    plans = []
    for trial in (trial for trial in trials if is_fast_enough(trial, work.max_ms)):
        costs = Costs(trial, work, seconds, validates=False)
        if images := _largest(_fewest_images(work), costs.most_for_head, costs.fits_frozen):
            plans.append(Plan("frozen", trial, _frozen_loss(trial, images, work), images, 0))
    return min(plans, key=lambda plan: plan.expected_loss, default=quickest_plan(trials, work))


def plans_for(
    trial: Trial, trials: Sequence[Trial], work: Workload, seconds: float
) -> Iterator[Plan]:
    """Yields each way to make `trial` the winner within `seconds`, given all the `trials`."""
    if not is_fast_enough(trial, work.max_ms):
        return
    costs = Costs(trial, work, seconds)
    if images := _largest(_fewest_images(work), costs.most_for_head, costs.fits_frozen):
        yield _frozen(costs, images)
    if trial.skill is None:
        return
    rivals = (each for each in trials if is_fast_enough(each, work.max_ms))
    if plan := _fine_tuning(costs, min([trial, *rivals], key=lambda each: each.loss)):
        yield plan
    for teacher in trials if work.unlabelled else ():
        if teacher.loss < trial.loss and (plan := _distillation(costs, teacher)):
            yield plan


def _frozen(costs: "Costs", images: int) -> Plan:
    trial, work = costs.trial, costs.work
    loss, seconds = _frozen_loss(trial, images, work), costs.frozen(images)
    with_crops = seconds + costs.passing(images) + 3
    # The folds have no crops, so their score would not be that of the model.
    has_few = not costs.has_folds and work.training <= _FEW_PER_CLASS * work.num_logits
    if crops := has_few and with_crops <= costs.seconds:
        loss, seconds = loss * (1 - _GAIN_OF_CROPS), with_crops
    return Plan(
        "frozen", trial, loss, images, costs.scored, closing_seconds=seconds, head_crops=crops
    )


def _fine_tuning(costs: "Costs", leader: Trial) -> Plan | None:
    """`leader` is the best frozen network."""
    trial, work = costs.trial, costs.work
    most = work.training - (
        min(work.training // 10, 2000) if work.training >= _MIN_TO_HOLD_OUT else 0
    )
    images = _largest(
        _fewest_images(work), most, lambda n: costs.steps(n) * costs.batch(n) >= _MIN_EPOCHS * n
    )
    if not images:
        return None
    batch, skill = costs.batch(images), max(trial.skill or 0, leader.skill or 0)
    steps = min(costs.steps(images), _MAX_EPOCHS * images // batch)
    # Features that already suit the images have little to gain, and are easily made worse.
    room = min(max((_NEARLY_PERFECT - skill) / (_NEARLY_PERFECT - _GOOD), 0), 1)
    if work.training >= _MIN_TO_HOLD_OUT:
        room = max(room, 0.5)  # with so many images, a hold-out will tell
    if steps < _MIN_STEPS or not room:
        return None
    repetition = max(steps * batch / images / _EPOCHS_FOR_IT, steps / (5 * _STEPS_FOR_IT))
    gain = room * _BEST_GAIN * min(math.sqrt(steps / _STEPS_FOR_IT), repetition, 1)
    gain *= leader.loss / (trial.loss or 1)  # few images seldom make up for much weaker features
    loss, blend = _frozen_loss(trial, images, work) * (1 - gain), round(2 * (1 - room)) / 4
    closing = costs.closing(images)
    return Plan("fine-tuned", trial, loss, images, costs.scored, steps, batch, blend, closing)


def _distillation(costs: "Costs", teacher: Trial) -> Plan | None:
    """The teacher is a frozen network with a head, and labels one crop of each image."""
    trial, work = costs.trial, costs.work
    teaching = Costs(teacher, work, costs.seconds / costs.runs / 4, validates=False)
    if not (images := _largest(_fewest_images(work), teaching.most_for_head, teaching.fits_frozen)):
        return None

    def steps(unlabelled: int) -> int:
        before = (
            teaching.frozen(images) + teacher.setup_seconds + teaching.passing(images + unlabelled)
        )
        return costs.steps(images, unlabelled, before)

    def fits(unlabelled: int) -> bool:
        total = images + unlabelled
        return steps(unlabelled) * costs.batch(total) >= (_MIN_EPOCHS + 1) * total

    if not (unlabelled := _largest(1, work.unlabelled, fits)):
        return None
    total = images + unlabelled
    count = min(steps(unlabelled), _MAX_EPOCHS * total // costs.batch(total))
    alone, taught = (_frozen_loss(each, images, work) for each in (trial, teacher))
    # A student learns from these images almost as from labelled ones, up to its teacher's level.
    as_if_labelled = alone * (1 - _BEST_GAIN / 2) * (images / total) ** _DATA_EXPONENT
    loss = max(as_if_labelled, taught + (alone - taught) / 4)
    if count < _MIN_STEPS:
        return None
    schedule = count, costs.batch(total), 0.0, costs.closing(images)
    return Plan("distilled", trial, loss, images, costs.scored, *schedule, teacher, unlabelled)


def _frozen_loss(trial: Trial, images: int, work: Workload) -> float:
    return trial.loss * (work.training / images) ** _DATA_EXPONENT


def _fewest_images(work: Workload) -> int:
    return min(work.training, max(4 * work.num_logits, 100))


def _largest(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest number from `low` to `high` that fits, or 0 if `low` does not."""
    if high >= low and fits(high):  # it may cost less than its neighbours, through the cache
        return high
    count = bisect.bisect_left(range(low, high + 1), True, key=lambda number: not fits(number))
    return low + count - 1 if count else 0


class Costs:
    """Estimates in seconds what the parts of a run take, and what fits into `seconds`.

    Attributes:
        scored: the most validation images to score. All are, unless they are many and slow.
        runs: the work of training, as a multiple of the final run's. It includes any folds.
    """

    def __init__(
        self, trial: Trial, work: Workload, seconds: float, validates: bool = True
    ) -> None:
        self.trial, self.work, self.seconds = trial, work, seconds
        self.has_folds = validates and not work.validation
        self.runs = FOLDS if self.has_folds else 1
        self.most_for_head = min(work.training, _MAX_FOR_HEAD)
        self.scored = max(int(seconds / 4 / self.passing(1 + bool(work.test))), 1000)
        scored = min(work.validation, self.scored) + min(work.test, self.scored)
        self._scoring = self.passing(scored) + 20 * trial.seconds if validates else 0.0
        self._saving = trial.parameters / 25e6

    def passing(self, images: float) -> float:
        return images * (self.trial.seconds + self.work.load_seconds)

    def _head(self, images: int) -> float:
        """The features of the training images, and fitting a head on them."""
        is_cached = images == self.work.training
        features = self.passing(images) - is_cached * self.trial.num_images * self.trial.seconds
        rows, width = min(images, 5000) + images / 5, min(self.trial.num_features, images)
        return features + 1.5 + 6e-8 * rows * width * (min(self.work.num_logits, 40) + 16)

    def _starting(self) -> float:
        return 1 + self.trial.setup_seconds + 35 * self.trial.seconds

    def frozen(self, images: int) -> float:
        unknown = min(images, 1000) + min(self.work.validation, 500)  # features from the cache
        rest = self._scoring + unknown * self.work.load_seconds + self._saving + 1
        return self._starting() + self._head(images) + rest + 8 * self.has_folds

    def fits_frozen(self, images: int) -> bool:
        return self.frozen(images) <= self.seconds

    def closing(self, images: int) -> float:
        unused = self.work.training - images
        compared = num_compared(images, unused) * (3 if unused else 1)
        return self._scoring + self.passing(min(images, 1000) + compared) + 4 * self._saving + 2

    def batch(self, images: int) -> int:
        size = 16 << sum(images >= bound for bound in (2_000, 20_000, 80_000))
        return max(size // self.work.processes, 4) * self.work.processes

    def steps(self, images: int, unlabelled: int = 0, before: float = 0.0) -> int:
        """The steps that fit, if each run needs `before` seconds besides its usual work."""
        share = _GROWING_COST if self.trial.can_grow and not unlabelled else 1
        image = _TRAINING_COST * share * self.trial.seconds + self.work.load_seconds
        step = self.batch(images + unlabelled) * image + self.trial.parameters / 150e6
        fixed = self._starting() + before + self.closing(images)
        if self.has_folds:  # the frozen head is cross-validated too
            fixed = (FOLDS + 1) * (fixed + 2) + 8
        return int((self.seconds - fixed - self._head(images)) / step / self.runs)
