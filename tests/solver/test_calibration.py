"""Temperatures and thresholds, against scikit-learn's curves and known answers."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, precision_recall_curve

from classifiers import UserError
from classifiers.solver.aims import Aim, Curve, best_f1
from classifiers.solver.calibration import Calibrator
from classifiers.tasks import MultiLabel, SingleLabel


def sampled(task, count, too_sure=1.0):
    """Logits, and labels that are drawn by the probabilities of `logits / too_sure`."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(count, 4)
    if not isinstance(task, SingleLabel):
        return too_sure * logits, torch.bernoulli(logits.sigmoid()).bool()
    return too_sure * logits, torch.distributions.OneHotCategorical(logits=logits).sample().bool()


@pytest.mark.parametrize("task", [SingleLabel(), MultiLabel()])
@pytest.mark.parametrize("too_sure", [0.4, 3])
def test_the_temperature_undoes_a_known_one(task, too_sure):
    fitted = Calibrator(task).fit(*sampled(task, 5000, too_sure))
    assert fitted.temperature == pytest.approx(too_sure, rel=0.06) and fitted.thresholds is None


def test_a_model_that_is_always_right_does_not_become_certain():
    truth = torch.eye(2).repeat(10, 1).bool()
    temperature = Calibrator(SingleLabel()).fit(truth.float(), truth).temperature
    assert 0.95 < torch.tensor(1 / temperature).sigmoid() < 0.99


def test_the_best_f1_is_that_of_scikit_learns_curve():
    logits, truth = sampled(MultiLabel(), 300)
    scores, truth = logits[:, 0].sigmoid().numpy().round(2), truth[:, 0].numpy()  # with ties
    curve = Curve.of(scores, truth)
    precisions, recalls, _ = precision_recall_curve(truth, scores)
    best = (2 * precisions * recalls / (precisions + recalls)).max()
    assert f1_score(truth, scores >= curve.thresholds[best_f1(curve)]) == pytest.approx(best)


def test_a_threshold_parts_neighbouring_floats_and_needs_both_answers():
    scores = np.array([np.nextafter(np.float32(1), 0), 1], np.float32)
    assert Curve.of(scores, np.array([False, True])).thresholds[0] == 1
    calibrator = Calibrator(MultiLabel(), Aim("f1"), [0])
    assert calibrator.fit(torch.randn(9, 1), torch.zeros(9, 1).bool()).thresholds == [None]


def test_competing_classes_get_the_precision_that_was_counted():
    task, (logits, truth) = SingleLabel(), sampled(SingleLabel(), 22_000)
    fitted = Calibrator(task, Aim("precision", 0.6), range(4)).fit(logits[:2000], truth[:2000])
    probabilities = task.probabilities(logits[2000:] / fitted.temperature)
    decided = task.decisions(probabilities, fitted.thresholds)
    assert decided.equal(probabilities >= torch.tensor(fitted.thresholds))
    assert ((decided & truth[2000:]).sum(0) / decided.sum(0)).min() >= 0.6


def test_the_gain_on_noise_is_not_that_of_the_fit():
    torch.manual_seed(0)
    logits, truth = torch.randn(30, 200), torch.rand(30, 200) < 0.2
    calibrator = Calibrator(task := MultiLabel(), Aim("f1"), range(200))
    fitted = calibrator.fit(logits, truth)
    own = task.decisions(task.probabilities(logits / fitted.temperature), fitted.thresholds)
    held_out = calibrator.cross_validate(logits, truth)[1]
    precisions = [((m & truth).sum(0) / m.sum(0)).nanmean() for m in (own, held_out)]
    assert precisions[0] > 0.3 and precisions[1] < 0.25  # guessing gives 0.2


def test_the_rule_for_one_label_an_image():
    task, probabilities = SingleLabel(), torch.tensor([[0.7, 0.2, 0.1], [0.3, 0.1, 0.6]])

    def decided(*thresholds):
        masks = task.decisions(probabilities, thresholds)
        return [mask.nonzero().flatten().tolist() for mask in masks]

    assert decided() == decided(None, None, None) == [[0], [2]]
    assert decided(None, 0.15, None) == [[1], [2]]
    assert decided(0.9, None, None) == [[1], [2]]
    assert decided(0.65, 0.15, 0.65) == [[0], []]
    assert task.confidence(probabilities, [None, 0.15, 0.65]).tolist() == pytest.approx([0.2, 0.3])


@pytest.mark.parametrize("text", ["", "f1=0.5", "recall", "recall=95", "precision=nan", "auc=0.9"])
def test_a_bad_aim_is_refused(text):
    with pytest.raises(UserError, match=r"precision=0\.95"):
        Aim.parse(text)


@pytest.mark.parametrize("aim", [Aim("f1"), Aim("precision", 0.8), Aim("recall", 0.8)])
def test_unknown_labels_count_for_nothing(aim):
    logits, truth = (values[:, :1] for values in sampled(MultiLabel(), 600, too_sure=3))
    partly_known = torch.cat([truth.float(), torch.full((600, 1), torch.nan)])
    calibrator = Calibrator(MultiLabel(), aim, [0])
    expected = calibrator.fit(logits, truth)
    fitted = calibrator.fit(torch.cat([logits, torch.full((600, 1), 30.0)]), partly_known)
    assert fitted.temperature == pytest.approx(expected.temperature, rel=0.02)
    assert fitted.thresholds == pytest.approx(expected.thresholds, abs=0.005)


def test_the_thresholds_of_other_outputs_share_the_risk():
    logits, truth = sampled(MultiLabel(), 50)
    calibrator = Calibrator(MultiLabel(), Aim("recall", 0.8), [0, 1], num_others=3)
    assert calibrator.evidence(logits, truth, None).risk == pytest.approx(0.1 / 5)
