"""That an aim holds on new images, by simulation from populations whose truth is known."""

import numpy as np
import pytest
from scipy.stats import binom

from classifiers import UserError
from classifiers.deploy.promise import promise_of
from classifiers.solver.aims import Aim
from classifiers.solver.evidence import Evidence
from classifiers.tasks import MultiLabel


def evidence_of(scores, truth, groups=None):
    columns = (np.reshape(values, (len(values), -1)) for values in (scores, truth))
    return Evidence(*columns, groups, MultiLabel(), np.size(scores) // len(scores))


def honest(rng, *shape):
    """Each score is the chance of its class. So the threshold t has a precision of (1 + t) / 2 and
    a recall of 1 - t * t."""
    scores = rng.random(shape)
    return scores, rng.random(shape) < scores


def true_share(score, threshold):
    return (1 + threshold) / 2 if score == "precision" else 1 - threshold**2


@pytest.mark.parametrize("score", ["precision", "recall"])
@pytest.mark.parametrize("size, classes", [(200, 1), (1000, 1), (1000, 3)])
def test_all_thresholds_hold_nine_times_in_ten(score, size, classes):
    rng, aim, written, failures = np.random.default_rng(0), Aim(score, 0.8), 0, 0
    for _ in range(300):
        evidence = evidence_of(*honest(rng, size, classes))
        limits = [evidence.threshold(label, aim) for label in range(classes)]
        if None not in limits:
            written += 1
            failures += min(true_share(score, limit) for limit in limits) < 0.8
    assert written > 150 and failures <= binom.ppf(0.95, 300, 0.1)


def test_a_model_just_short_of_the_aim_is_seldom_accepted():
    rng, aim = np.random.default_rng(0), Aim("precision", 0.9)
    samples = (evidence_of(rng.random(800), rng.random(800) < 0.899) for _ in range(300))
    assert sum(evidence.threshold(0, aim) is not None for evidence in samples) <= 30


def test_a_few_confident_mistakes_do_not_end_the_search():
    truth = np.arange(2000) < 1000
    truth[[0, 5, 20]] = False
    threshold = evidence_of(np.linspace(1, 0, 2000), truth).threshold(0, Aim("precision", 0.95))
    assert threshold == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("score", ["precision", "recall"])
def test_it_takes_45_right_answers_to_confirm_95_percent(score):
    def threshold(count, groups=None):
        truth = np.arange(2 * count) < count
        return evidence_of(np.linspace(1, 0, 2 * count), truth, groups).threshold(
            0, Aim(score, 0.95)
        )

    assert threshold(45) == pytest.approx(0.5) and threshold(44) is None
    assert threshold(440, np.arange(880) // 10) is None
    assert threshold(450, np.arange(900) // 10) is not None


def test_a_refusal_says_what_would_do():
    rng, aim = np.random.default_rng(0), Aim("recall", 0.99)
    truth = np.arange(200) < 100
    with pytest.raises(UserError, match=r"about 4[6-9]0 images.*recall=0\.97"):  # 230 of the class
        promise_of(evidence_of(rng.random(200), truth), aim, {0: None}, ["cat"])
    with pytest.raises(UserError, match=r"the model reaches only.*unlikely to help"):
        promise_of(evidence_of(rng.random(200), truth), Aim("precision", 0.95), {0: None}, ["cat"])
