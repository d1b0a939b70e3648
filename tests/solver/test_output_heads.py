"""Linear heads and the crop test, for numbers, several outputs and unknown labels."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from classifiers.checkpoint import Target
from classifiers.solver.heads import FOLDS, choose_head, deal_folds
from classifiers.solver.output_probes import OutputProbes
from classifiers.tasks import task_named
from classifiers.tasks.linear_heads import _RIDGE_PENALTIES, HeadProblem, ridge_regressions
from classifiers.utils.errors import UserError

KIND, SIZE = Target("kind", "single_label", ("a", "b")), Target("size", "regression")
NUMBER, BOTH = task_named("regression", [SIZE]), task_named("multi_output", [KIND, SIZE])


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("classifiers.tasks.linear_heads._PENALTIES", (3,))


def sample(count, width=8, noise=0.1, seed=0):
    """Features, and labels whose kind follows the first feature and whose size the second."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, width, generator=generator)
    size = features[:, 1] + noise * torch.randn(count, generator=generator)
    return features, torch.stack([(features[:, 0] > 0).float(), size], 1)


def soft(labels):
    return BOTH.encode(labels, torch.empty(len(labels), 3))


@pytest.mark.parametrize("count, width", [(40, 8), (12, 30)])
def test_a_ridge_head_is_scikit_learns_on_the_weighted_features(count, width):
    features, labels = sample(count, width)
    inputs, values = features.double().numpy(), labels[:, 1].double().numpy()
    weights = abs(np.cov(inputs.T, values)[-1, :-1])
    weights += weights.mean()
    weights /= np.sqrt(np.mean(weights**2))
    heads = ridge_regressions(HeadProblem(features, labels[:, 1:], None, width), slice(None))
    for head, share in list(zip(heads, _RIDGE_PENALTIES))[::7]:
        expected = Ridge(share * width).fit(inputs * weights, values).predict(inputs * weights)
        assert head(features)[:, 0].numpy() == pytest.approx(expected, abs=1e-4)


def test_the_penalty_follows_the_noise():
    unseen, truth = sample(200, 30, noise=0, seed=1)
    features, labels = sample(60, 30, noise=0.01)
    assert (choose_head(features, labels[:, 1:], NUMBER)(unseen) - truth[:, 1:]).abs().mean() < 0.02
    unrelated = sample(60, seed=3)[1][:, 1:]
    assert choose_head(features, unrelated, NUMBER)(unseen).std() < 0.2


def test_a_few_mistyped_numbers_do_not_spoil_the_head():
    (features, labels), (unseen, truth) = sample(100), sample(100, seed=1)
    labels[:2, 1] = 500
    task = task_named("regression", [Target.for_numbers("size", labels[:, 1].numpy())])
    head = choose_head(features, task.encode(labels[:, 1], features), task)
    assert "outliers clipped" in head.name
    assert (task.to_units(head(unseen)) - truth[:, 1:]).abs().mean() < 0.4


def test_a_column_is_standardised_by_its_usual_values():
    plain = Target.for_numbers("size", np.array([1, 2, 3, 6, np.nan]))
    assert (plain.mean, plain.std, plain.is_whole) == (3, np.std([1, 2, 3, 6]), True)
    assert Target.for_numbers("size", np.array([*range(99), 1e9])).std < 40
    mostly_zero = np.array([0] * 9 + [2.5])
    assert Target.for_numbers("size", mostly_zero).std == mostly_zero.std()
    assert Target.for_numbers("size", np.full(7, 0.1)).std == 1


@pytest.mark.parametrize("count", [1, 2, 10])
def test_a_constant_number_or_constant_features_give_the_mean(count):
    features, values = sample(count)[0], torch.full((count, 1), 0.5)
    for inputs in (features, features * 0):
        assert torch.allclose(choose_head(inputs, values, NUMBER)(features), values)


def test_each_output_gets_the_head_of_its_known_rows_alone():
    features, labels = sample(60)
    complete, groups = soft(labels), np.arange(60) // 2
    labels[:20, 0] = labels[40:, 1] = torch.nan
    head = choose_head(features, soft(labels), BOTH, groups=groups)
    kind = choose_head(
        features[20:], complete[20:, :2], task_named("single_label"), None, groups[20:]
    )
    size = choose_head(features[:40], complete[:40, 2:], NUMBER, None, groups[:40])
    assert torch.equal(head.weight, torch.cat([kind.weight, size.weight]))
    assert torch.equal(head.bias, torch.cat([kind.bias, size.bias]))
    labels[:, 1] = torch.nan
    with pytest.raises(UserError, match="has a label for 'size'"):
        choose_head(features, soft(labels), BOTH)


def test_unknown_labels_are_not_taken_for_absent_classes():
    features, _ = sample(120)
    truth = (features[:, :2] > 0).float()
    labels = truth.clone()
    labels[30:, 1] = torch.nan
    decisions = choose_head(features, labels, task_named("multi_label"))(features) > 0
    assert ((decisions == truth).float().mean(0) > 0.8).all()


def test_folds_share_the_range_of_a_number():
    values = torch.randperm(50).float()[:, None]
    folds = deal_folds(NUMBER.strata(values), None)
    for fold in range(FOLDS):
        assert sorted(values[folds == fold, 0] // FOLDS) == list(range(10))


def test_a_view_must_be_harmless_for_every_output():
    features, labels = sample(200, 4)
    labels[:60, 0] = labels[140:, 1] = torch.nan
    probes = OutputProbes(features, soft(labels), BOTH, None)
    assert probes.has_evidence()
    for changed, is_harmful in ((0, True), (1, True), (2, False)):
        view = features.clone()
        view[:, changed] = view[:, changed].roll(1)
        assert probes.centre_crop_harms(view) == is_harmful
        assert probes.random_crops_harm(view) == is_harmful
        assert probes.mirror_harms(view) == is_harmful


def test_a_number_that_the_features_hardly_explain_is_not_mirrored():
    features, labels = sample(400, noise=1.5)
    probes = OutputProbes(features, labels[:, 1:], NUMBER, None)
    assert probes.has_evidence() and probes.mirror_harms(features)
    assert not OutputProbes(features.roll(1, 0), labels[:, 1:], NUMBER, None).has_evidence()


def test_each_label_is_tested_on_its_known_rows():
    features, _ = sample(200, 4)
    labels, task = (features[:, :2] > 0).float(), task_named("multi_label")
    labels[100:, 1] = torch.nan
    assert OutputProbes(features, labels, task, None).has_evidence()
    labels[10:, 1] = torch.nan
    assert not OutputProbes(features, labels, task, None).has_evidence()
