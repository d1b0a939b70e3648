"""A run that a release began, and today's code finishes, is the run that the release would have made."""

import pytest

from tests.compat.training import EMA, EVERYTHING, SHORT, assert_resumes

pytestmark = pytest.mark.compat

# Its pos_embed and cls_token stay in the groups that the run began with, whatever a new run does.
VIT = ["model.model.name=timm/test_vit", "model.model.pretrained=false"]
CASES = {  # recipe, overrides, steps before the signal, and whether it comes in an evaluation
    "sgd with ema": ("demo", EMA, 8, False),
    "everything": ("demo", EVERYTHING, 2, False),
    "in an evaluation": ("demo", EMA, 6, True),
    "in the last evaluation": ("demo", EMA, 12, True),
    "adamw on a vit": ("finetune", VIT, 4, False),
    "batch norm without statistics": (
        "finetune",
        ["model.model.name=smallresnet", "model.model.pretrained=false"],
        4,
        False,
    ),
}


@pytest.mark.parametrize("recipe, overrides, steps, in_evaluation", CASES.values(), ids=CASES)
def test_a_stopped_run_resumes(release, today, runs, recipe, overrides, steps, in_evaluation):
    assert_resumes(release, today, runs, recipe, [*SHORT, *overrides], steps, in_evaluation)
