import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from classifiers.solver.heads import _best, choose_head
from classifiers.tasks import MultiLabel, SingleLabel
from classifiers.tasks.linear_heads import HeadProblem, discriminants


def clouds(count, classes=4, width=30, seed=0, apart=0.35):
    """Classes whose features share a stretched covariance."""
    shape, draw = np.random.default_rng(0), np.random.default_rng(seed + 1)
    means, stretch = shape.normal(0, apart, (classes, width)), shape.normal(0, 0.3, (width, width))
    labels = np.arange(count) % classes
    features = means[labels] + draw.normal(size=(count, width)) @ stretch
    return torch.tensor(features).float(), F.one_hot(torch.tensor(labels)).float()


def test_the_discriminants_are_scikit_learns():
    features, targets = clouds(40)
    fitted = list(discriminants(HeadProblem(features, targets, None, 30), slice(None)))
    assert len(fitted) > 1
    for head in fitted:
        shrinkage = float(head.name.split()[-1])
        theirs = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(features, targets.argmax(1))
        np.testing.assert_allclose(head.weight, theirs.coef_, atol=1e-3)
        np.testing.assert_allclose(head.bias + np.log(1 / 4), theirs.intercept_, atol=1e-3)


@pytest.mark.parametrize("width", [30, 400])
def test_a_class_with_few_images_is_not_put_further_away(width):
    """With classes that do not differ, a new image must be equally near to each, on average."""
    generator, gaps = torch.Generator().manual_seed(0), []
    targets = torch.eye(2)[[0] * 60 + [1] * 4]
    for _ in range(30):
        features = torch.randn(64, width, generator=generator)
        heads = discriminants(HeadProblem(features, targets, None, width), slice(None))
        head = next(head for head in heads if head.name.endswith("0.5"))
        gaps.append(head.bias[0] - head.bias[1])
    uncorrected = width * (1 / 4 - 1 / 60) / 2
    assert abs(np.mean(gaps)) < 0.15 * uncorrected


@pytest.mark.parametrize("task", [SingleLabel(), MultiLabel()])
def test_the_regressions_are_scikit_learns(task):
    features, targets = clouds(80)
    fitted = task.candidate_heads(HeadProblem(features, targets, None, 30), slice(None))
    head = next(head for head in fitted if head.name.endswith("penalty 30"))
    labels = targets.argmax(1) if isinstance(task, SingleLabel) else targets[:, 0]
    theirs = LogisticRegression(C=1 / 30, tol=1e-8).fit(features.double(), labels).coef_
    np.testing.assert_allclose(head.weight[: len(theirs)], theirs, atol=2e-3)


@pytest.mark.parametrize("count", [24, 200])
def test_the_head_is_as_sure_as_it_is_right(count):
    head = choose_head(*clouds(count), SingleLabel())
    features, targets = clouds(4000, seed=1)
    confidence, predicted = head(features).softmax(1).max(1)
    accuracy = (predicted == targets.argmax(1)).float().mean()
    assert accuracy > 0.4 and abs(confidence.mean() - accuracy) < 0.15


def test_copies_in_a_group_do_not_make_it_too_sure():
    features, targets = (part.repeat(5, 1) for part in clouds(24, apart=0))
    unseen, _ = clouds(500, seed=1, apart=0)
    sure = [
        choose_head(features, targets, SingleLabel(), groups=groups)(unseen)
        .softmax(1)
        .amax(1)
        .mean()
        for groups in (None, np.arange(120) % 24)
    ]
    assert sure[0] > 0.6 and sure[1] < 0.4


def test_one_image_a_class_dead_features_and_a_class_without_images():
    features, targets = clouds(4)
    features, targets = F.pad(features, (0, 3)), F.pad(targets, (0, 1))
    assert choose_head(features, targets, SingleLabel())(features).argmax(1).tolist() == [
        0,
        1,
        2,
        3,
    ]
    assert choose_head(features * 0, targets, SingleLabel())(features).isfinite().all()


def test_class_weights_move_the_decisions():
    features, targets = clouds(200, apart=0.1)
    counts = [
        (choose_head(features, targets, SingleLabel(), weights)(features).argmax(1) == 0).sum()
        for weights in (None, torch.tensor([5.0, 1, 1, 1]))
    ]
    assert counts[1] > 1.5 * counts[0]


def test_a_regression_must_win_by_more_than_luck():
    noise = torch.tensor([0.3, -0.3] * 50)
    losses = {"LDA a": torch.full((100,), 1.2), "LDA b": torch.ones(100)}
    assert _best(losses | {"logistic": 0.99 + noise}, set(losses)) == "LDA b"
    assert _best(losses | {"logistic": 0.9 + noise}, set(losses)) == "logistic"
    assert _best({"logistic a": 1 + noise, "logistic b": 0.99 - noise}, set()) == "logistic b"


def test_a_large_problem_takes_shortcuts_and_loses_no_accuracy(monkeypatch):
    torch.manual_seed(0)
    centres, labels = torch.randn(40, 16), torch.arange(4400) % 40
    train, test = (centres[labels] + 1.5 * torch.randn(len(labels), 16) for _ in range(2))
    task, accuracies, folds = SingleLabel(), [], []
    candidates = task.candidate_heads
    monkeypatch.setattr(task, "candidate_heads", lambda *a: folds.append(1) or candidates(*a))
    for is_large in (True, False):
        monkeypatch.setattr("classifiers.tasks.linear_heads.HeadProblem.is_large", is_large)
        head = choose_head(train, torch.eye(40)[labels], task)
        accuracies.append((head(test).argmax(1) == labels).float().mean())
    assert len(folds) == (1 + 1) + (5 + 1)
    assert accuracies[0] > accuracies[1] - 0.005 > 0.5


def test_rounding_errors_are_not_magnified_into_classes():
    noise = torch.randn(40, 8, generator=torch.Generator().manual_seed(0))
    head = choose_head(5 + 1e-6 * noise, torch.eye(2).repeat(20, 1), SingleLabel())
    assert not head.weight.any() and head.bias.isfinite().all()
