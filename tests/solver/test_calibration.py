"""Temperatures and thresholds, against scikit-learn's curves and known answers."""

import numpy as np
import pytest
import torch
from sklearn.metrics import precision_recall_curve, precision_recall_fscore_support

from classifiers import UserError
from classifiers.modeling.tasks import MultiLabel, SingleLabel
from classifiers.solver.calibration import Aim, Calibrator


def sampled(task, count, too_sure=1.0):
    """Logits, and labels that are drawn by the probabilities of `logits / too_sure`."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(count, 4)
    if not task.is_exclusive:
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


@pytest.mark.parametrize("aim", ["f1", "precision=0.8", "recall=90%"])
def test_a_threshold_is_the_best_point_of_scikit_learns_curve(aim):
    logits, truth = sampled(MultiLabel(), 300)
    scores, truth = logits[:, 0].sigmoid().numpy().round(2), truth[:, 0].numpy()  # with ties
    decided = scores >= Aim.parse(aim).threshold(scores, truth)
    precision, recall, f1, _ = precision_recall_fscore_support(truth, decided, average="binary")
    precisions, recalls, _ = precision_recall_curve(truth, scores)
    if aim == "f1":
        assert f1 == pytest.approx((2 * precisions * recalls / (precisions + recalls)).max())
    elif aim.startswith("precision"):
        assert precision >= 0.8 and recall == recalls[precisions >= 0.8].max()
    else:
        assert recall >= 0.9 and precision == precisions[recalls >= 0.9].max()


def test_a_threshold_parts_neighbouring_floats_and_needs_both_answers():
    scores = np.array([np.nextafter(np.float32(1), 0), 1], np.float32)
    assert Aim("f1").threshold(scores, np.array([False, True])) == 1
    assert Aim("f1").threshold(scores, np.array([False, False])) is None


def test_the_gain_on_noise_is_not_that_of_the_fit():
    torch.manual_seed(0)
    logits, truth = torch.randn(30, 200), torch.rand(30, 200) < 0.2
    calibrator = Calibrator(task := MultiLabel(), Aim("precision", 0.9), range(200))
    fitted = calibrator.fit(logits, truth)
    own = task.decisions(task.probabilities(logits / fitted.temperature), fitted.thresholds)
    held_out = calibrator.cross_validate(logits, truth)[1]
    precisions = [((m & truth).sum(0) / m.sum(0)).nanmean() for m in (own, held_out)]
    assert precisions[0] > 0.4 and precisions[1] < 0.3  # guessing gives 0.2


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
