"""How `auto` spends its time, on made-up measurements and a simulated clock."""

import dataclasses
import types

import pytest

from classifiers.auto import pacing
from classifiers.auto.planning import Costs, Trial, Workload, best_plan, quickest_plan
from classifiers.data import TrainTransform

SMALL = Trial("small", 224, 100, 0.7, 0.75, 0.75, 0.72, 0.01, 1.0, 10.0, 4_000_000, 1280, True)
LARGE = Trial("large", 224, 100, 0.5, 0.82, 0.82, 0.78, 0.3, 3.0, 350.0, 86_000_000, 1536, True)
WORK = Workload(100, 300, 0, 0, 10, 0.002, 1, None)


def choice(seconds, trials=(SMALL, LARGE), **changes):
    plan = best_plan(trials, dataclasses.replace(WORK, **changes), seconds)
    return plan.trial.network, plan.method


def test_more_time_buys_fine_tuning_and_then_a_larger_network():
    assert choice(12) == ("small", "frozen")
    assert choice(120) == ("small", "fine-tuned")
    assert choice(6000) == ("large", "fine-tuned")


def test_nearly_perfect_features_stay_frozen():
    good = dataclasses.replace(LARGE, loss=0.1, skill=0.97)
    assert choice(6000, [SMALL, good]) == ("large", "frozen")


def test_a_limit_on_latency_is_kept_and_unlabelled_images_bring_a_teacher():
    good = dataclasses.replace(LARGE, loss=0.2, skill=0.93)
    assert choice(3000, [SMALL, good], max_ms=20) == ("small", "fine-tuned")
    assert choice(3000, [SMALL, good], max_ms=20, unlabelled=5000) == ("small", "distilled")
    assert best_plan([SMALL, good], dataclasses.replace(WORK, max_ms=5), 3000) is None


@pytest.mark.parametrize("seconds", [45, 600, 7200])
def test_a_plan_for_many_images_fits_its_time(seconds):
    work = dataclasses.replace(WORK, training=80_000, validation=20_000)
    plan = best_plan([SMALL, LARGE], work, seconds)
    costs = Costs(plan.trial, work, seconds)
    assert 100 <= plan.images <= 78_000 and plan.scored >= 1000
    assert plan.steps <= costs.steps(plan.images) if plan.steps else costs.fits_frozen(plan.images)
    assert quickest_plan([SMALL, LARGE], work).trial is SMALL


@pytest.mark.parametrize("slowdown, skips", [(0.8, False), (1.3, True), (3.0, True)])
def test_pacing_ends_at_the_deadline_and_skips_evenly(slowdown, skips, monkeypatch):
    clock, transform = [0.0], TrainTransform(224, start_size=112)
    monkeypatch.setattr(pacing, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    seconds = [(transform.size_at(n / 200) / 224) ** 2 + 0.1 for n in range(200)]
    hook = pacing.Pacing(types.SimpleNamespace(spent=lambda: clock[0]), sum(seconds))
    split = types.SimpleNamespace(transform=transform)
    hook.trainer = trainer = types.SimpleNamespace(split=split, max_iter=200, start_iter=0)
    hook.before_train()
    for trainer.iter in range(200):
        hook.before_step()
        clock[0] += 0 if trainer.skips_step else slowdown * seconds[trainer.iter]
    assert bool(hook.steps) == skips
    assert clock[0] == pytest.approx(min(slowdown, 1) * sum(seconds), rel=0.03)
    quarters = [sum(step // 50 == quarter for step in hook.steps) for quarter in range(4)]
    assert max(quarters) - min(quarters) <= 4


def test_a_clearly_better_frozen_network_is_not_given_up_for_an_estimate():
    """The figures are from three classes of Food-101, where the fine-tuned one scored worse."""
    common = dict(num_images=128, score=None, first_score=None, setup_seconds=2, latency_ms=50)
    common |= dict(parameters=4_000_000, num_features=768, can_grow=False)
    small = Trial("small", 320, loss=0.335, skill=0.74, seconds=0.035, **common)
    large = Trial("large", 224, loss=0.22, skill=0.86, seconds=0.25, **common)
    work = Workload(240, 120, 0, 0, 3, 0.002, 1, None)
    assert best_plan([small], work, 420).method == "fine-tuned"
    assert best_plan([small, large], work, 420).trial == large
