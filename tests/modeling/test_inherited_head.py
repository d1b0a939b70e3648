"""Starting from a checkpoint whose outputs or statistics differ."""

import pytest
import torch

from classifiers.checkpoint import Checkpoint, ModelCard, Network, Preprocessing, Target
from classifiers.modeling.build import build_model
from classifiers.modeling.inherited_head import knows_every_output
from classifiers.tasks import task_named
from classifiers.utils.validation import InvalidValue

AGE = Target("age", "regression", mean=40.0, std=10.0)
KIND = Target("kind", "single_label", ("a", "b"))
IMAGES = torch.randint(256, (3, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()


def card_of(*targets):
    names = tuple(name for target in targets for name in target.logit_names)
    task = "regression" if [t.task for t in targets] == ["regression"] else "multi_output"
    network = Network("smallresnet", len(names), options={"width": 8})
    return ModelCard(names, network, Preprocessing(16), task=task, targets=targets)


def outputs(model, card):
    return task_named(card.task, card.targets).to_units(model.eval().logits(IMAGES)).detach()


def before_and_after(old_card, card):
    old = build_model(old_card)
    weights = Checkpoint.from_dict("old.pth", {"model": old.state_dict(), **old_card.to_dict()})
    return outputs(old, old_card), outputs(build_model(card, weights, new_classes=True), card)


def test_a_number_keeps_its_predictions_under_new_statistics():
    children = Target("age", "regression", mean=8.0, std=3.0)
    before, after = before_and_after(card_of(AGE), card_of(children))
    assert torch.allclose(before, after, atol=1e-4)


def test_old_outputs_are_kept_by_name_and_new_ones_start_neutral():
    more_kinds = Target("kind", "single_label", ("b", "c", "a"))
    weight = Target("weight", "regression", mean=70.0, std=5.0)
    old_card, card = card_of(KIND, AGE), card_of(AGE, weight, more_kinds)
    before, after = before_and_after(old_card, card)
    assert torch.allclose(after[:, [4, 2, 0]], before)
    assert torch.allclose(after[:, 3], before[:, :2].mean(1), atol=1e-6)
    assert (after[:, 1] == 70).all()
    assert not knows_every_output(old_card, card)
    assert knows_every_output(old_card, card_of(more_kinds, AGE))


def test_a_number_does_not_inherit_from_a_flag_of_the_same_name():
    old_card, card = card_of(KIND, Target("age", "multi_label")), card_of(KIND, AGE)
    before, after = before_and_after(old_card, card)
    assert torch.equal(after[:, :2], before[:, :2]) and (after[:, 2] == 40).all()


def test_a_card_keeps_its_targets_and_refuses_damaged_ones():
    stored = card_of(KIND, AGE).to_dict()
    assert ModelCard.from_dict(stored).targets == (KIND, AGE)
    for damaged in ([AGE.to_dict()], [KIND.to_dict(), AGE.to_dict() | {"std": 0}]):
        with pytest.raises(InvalidValue, match="targets"):
            ModelCard.from_dict(stored | {"targets": damaged})
