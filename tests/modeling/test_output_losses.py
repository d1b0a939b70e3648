"""The loss for numbers, several outputs and unknown labels."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from classifiers import ClassificationNet
from classifiers.checkpoint import Target
from classifiers.modeling.batch_transforms import Blend
from classifiers.utils.errors import UserError

NAN = math.nan
AGE = Target("age", "regression", mean=40.0, std=10.0)
TARGETS = [Target("kind", "single_label", ("a", "b", "c")), Target("ill", "multi_label"), AGE]
LABELS = torch.tensor([[0, 1, 35], [2, NAN, 90], [NAN, 0, NAN], [1, NAN, 41]])
LOGITS = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))


def loss_of(logits, labels, task="multi_output", targets=TARGETS, **options):
    return ClassificationNet(nn.Identity(), task=task, targets=targets, **options)((logits, labels))


def test_a_number_has_the_huber_loss_of_its_standardised_value():
    ages, logits = torch.tensor([[35.0], [90], [41], [12]]), LOGITS[:, :1]
    assert loss_of(logits, ages, "regression", [AGE]) == F.huber_loss(logits, (ages - 40) / 10)


def test_several_outputs_have_torchs_losses_on_their_known_rows():
    weights = torch.tensor([1.0, 2, 3, 4, 1])
    kind = F.cross_entropy(
        LOGITS[[0, 1, 3], :3], torch.tensor([0, 2, 1]), weights[:3], reduction="sum"
    )
    ill = F.binary_cross_entropy_with_logits(
        LOGITS[[0, 2], 3], torch.tensor([1.0, 0]), reduction="sum", pos_weight=weights[3]
    )
    age = F.huber_loss(LOGITS[[0, 1, 3], 4], torch.tensor([-0.5, 5, 0.1]), reduction="sum")
    expected = (kind / math.log(3) + ill / math.log(2) + age / 0.42) / 3 / 4
    assert loss_of(LOGITS, LABELS, class_weights=weights.tolist()) == pytest.approx(expected)


def test_the_units_of_a_number_do_not_matter():
    in_days = [*TARGETS[:2], dataclasses.replace(AGE, mean=40.0 * 365, std=10.0 * 365)]
    scaled = LABELS * torch.tensor([1, 1, 365])
    assert loss_of(LOGITS, scaled, targets=in_days) == pytest.approx(loss_of(LOGITS, LABELS))


def test_an_unknown_label_gives_no_gradient():
    logits = LOGITS.clone().requires_grad_()
    loss_of(logits, LABELS, label_smoothing=0.1).backward()
    assert torch.equal(logits.grad == 0, LABELS.isnan()[:, [0, 0, 0, 1, 2]])
    logits, flags = LOGITS[:, :3].clone().requires_grad_(), LABELS.clamp(max=1)
    loss_of(logits, flags, "multi_label", None, label_smoothing=0.1).backward()
    assert torch.equal(logits.grad == 0, flags.isnan()) and logits.grad.isfinite().all()


def test_the_loss_does_not_depend_on_how_a_batch_is_split():
    quarters = [loss_of(*pair) for pair in zip(LOGITS.split(1), LABELS.split(1))]
    assert sum(quarters) / 4 == pytest.approx(loss_of(LOGITS, LABELS))


def test_mixing_blends_known_labels_and_keeps_the_share_of_a_lone_one(monkeypatch):
    flags, ages = LABELS.clamp(max=1), LABELS[:, 2:]
    plain = [loss_of(LOGITS[:, :3], flags.roll(n, 0), "multi_label", None) for n in (0, 1)]
    monkeypatch.setattr(
        "classifiers.modeling.classification_net.mix",
        lambda images, *_: (images, Blend(torch.tensor(0.75))),
    )
    mixed = loss_of(LOGITS[:, :3], flags, "multi_label", None)
    assert mixed == pytest.approx(0.75 * plain[0] + 0.25 * plain[1])

    expected = (torch.tensor([0.75 * 35 + 0.25 * 41, 0.75 * 90 + 0.25 * 35, 90, 41]) - 40) / 10
    terms = F.huber_loss(LOGITS[:, 0], expected, reduction="none") * torch.tensor(
        [1, 1, 0.25, 0.75]
    )
    assert loss_of(LOGITS[:, :1], ages, "regression", [AGE]) == pytest.approx(terms.mean())


@pytest.mark.parametrize("task", ["regression", "multi_output"])
def test_a_task_without_its_columns_is_refused(task):
    with pytest.raises(UserError, match="number_column"):
        loss_of(LOGITS, LABELS, task, None)
