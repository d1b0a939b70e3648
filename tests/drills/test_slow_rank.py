"""Work on rank 0 alone may take longer than PyTorch's timeout, which is shortened here."""

import pytest

from tests.engine.test_cropping import RECIPE
from tests.helpers import write

pytestmark = pytest.mark.drill

SHORT_TIMEOUT = """
import datetime, os, time
import torch.distributed
from detectron2.engine import HookBase

torch.distributed.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=4)

def pause(name):
    if os.environ.get("RANK") == "0" and not os.environ.get(name):
        os.environ[name] = "done"
        print("paused in", name, flush=True)
        time.sleep(5)

def slow_down(owner, name):
    usual = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: pause(name) or usual(*args, **options))

train.hooks, train.max_iter = [], 6
"""
OUR_WORK = """
from classifiers.checkpoint import CheckpointStore
from classifiers.engine.hooks import Logging, evaluation
from classifiers.engine.setup import head

slow_down(head, "choose_head")
slow_down(Logging, "before_train")
slow_down(CheckpointStore, "save")
slow_down(CheckpointStore, "save_best")
slow_down(evaluation, "few_views")
train.fit_head, train.checkpointer.period, train.eval_period = True, 3, 2
"""
A_USERS_HOOK = """
class Upload(HookBase):
    def after_step(self):
        if self.trainer.iter == 2:
            pause("upload")

train.hooks = [L(Upload)()]
"""
A_STUCK_STEP = """
def stick(self, images, usual=Network.forward):
    if torch.is_grad_enabled() and self.training:
        pause("forward")
    return usual(self, images)

Network.forward = stick
"""


def train_on_two_ranks(run, work):
    text = RECIPE.format(recipe="finetune") + SHORT_TIMEOUT + work
    run.config = write(run.runs.folder / "slow.py", text)
    return run.start("--num-gpus", "2").wait()


@pytest.mark.parametrize("work, pauses", [(OUR_WORK, 5), (A_USERS_HOOK, 1)], ids=["ours", "hook"])
def test_the_other_ranks_wait(run, work, pauses):
    result = train_on_two_ranks(run, work)
    assert result.code == 0 and result.output.count("paused in") == pauses, result.output


def test_a_rank_that_is_stuck_in_a_step_still_ends_the_job(run):
    result = train_on_two_ranks(run, A_STUCK_STEP)
    assert result.code == 1 and "Timed out waiting 4000ms" in result.output, result.output
