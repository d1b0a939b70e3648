"""Turns a plan into the config of an ordinary run, and trains it."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from classifiers.auto.budget import Budget
from classifiers.auto.pacing import Pacing
from classifiers.auto.planning import Plan, Workload
from classifiers.auto.request import DATASET, TEST_DATASET, Recipes
from classifiers.checkpoint.store import FINAL
from classifiers.config.save import CROPPING_KEYS
from classifiers.data.datasets.opening import name_root
from classifiers.device.distributed import on_main, start_maximum
from classifiers.engine.job import open_job
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.launch.signals import StopRequest
from classifiers.engine.setup.cropping import half_size
from classifiers.engine.train import do_train
from classifiers.utils.errors import Stopped

logger = logging.getLogger(__name__)
_EXTRA_STEPS = 1.1  # pacing can only leave steps out, so a run starts with a few too many


@dataclasses.dataclass
class Training:
    """Trains plans into folders, and continues those that were begun. All ranks must use it."""

    recipes: Recipes
    work: Workload
    budget: Budget
    rank: Rank
    stop: StopRequest

    def train(
        self,
        plan: Plan,
        folder: Path,
        deadline: float = math.inf,
        more_keys: Mapping[str, Any] | None = None,
        validates: bool = True,
    ) -> DictConfig:
        """Returns a config that gives the same weights again.

        Args:
            deadline: the seconds of the budget that may be spent when the last step ends.
        """
        keys = self._keys_for(plan) | dict(more_keys or {})
        if plan.teacher:
            teacher = Plan("frozen", plan.teacher, plan.teacher.loss, plan.images, 0)
            teacher_folder = folder.with_name(f"{folder.name}-teacher")
            self.train(teacher, teacher_folder, more_keys=more_keys, validates=False)
            keys["model.teacher"] = str((teacher_folder / FINAL).absolute())
        recipe = {"frozen": "fewshot", "fine-tuned": "finetune", "distilled": "distill"}[
            plan.method
        ]
        cfg = self.recipes.config(recipe, keys | {"train.output_dir": str(folder)}, validates)
        pacing = Pacing(self.budget, deadline)
        with open_job(cfg, self.rank) as job:
            job.stop, job.opener = self.stop, self.recipes.opener
            is_begun = on_main(job.folder.holds_run)
            do_train(job, should_resume=is_begun, skipping=pacing if plan.steps else None)
        if signal := start_maximum(self.stop.number)()[0]:  # it came too late to stop the run
            raise Stopped(signal)
        cfg.train.skipped_steps = sorted(pacing.steps) or None
        return cfg

    def _keys_for(self, plan: Plan) -> dict[str, Any]:
        trial, work = plan.trial, self.work
        keys: dict[str, Any] = {
            "model.model.name": trial.network,
            "dataloader.image_size": trial.size,
        }
        if plan.images < work.training:
            keys[f"{DATASET}.max_images"] = plan.images
        if plan.scored and plan.scored < max(work.validation, work.test):
            keys[f"{TEST_DATASET}.max_images"] = plan.scored
        if not plan.steps:  # the one step of `fewshot` changes nothing, so it may be small
            keys["dataloader.train.total_batch_size"] = 2 * work.processes
            return keys | {"train.head_crops": plan.head_crops}
        steps = round(_EXTRA_STEPS * plan.steps)
        keys |= {
            "dataloader.train.total_batch_size": plan.batch,
            "train.max_iter": steps,
            "train.checkpointer.period": steps // 3 + 1,
            "train.checkpointer.max_to_keep": 1,
            "train.eval_period": 0,
            "train.score_start": False,
            "train.fit_head": True,
        }
        if plan.teacher:
            return keys | {
                "dataloader.train.unlabelled": name_root(self.recipes.request.unlabelled or ""),
                "dataloader.train.max_unlabelled": plan.unlabelled,
                "dataloader.train.distinct_crops": plan.images + plan.unlabelled,
            }
        keys[CROPPING_KEYS["start_size"]] = half_size(trial.size) if trial.can_grow else None
        return keys | {"train.blend_with_start": plan.blend}
