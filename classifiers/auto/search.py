"""`run_search` ranks the networks, plans the remaining time, and trains and scores the winner."""

import contextlib
import dataclasses
import itertools
import logging
from pathlib import Path

from classifiers.auto import results
from classifiers.auto.budget import Budget
from classifiers.auto.cross_validation import frozen_held_out, trained_held_out
from classifiers.auto.planning import (
    Plan,
    Workload,
    best_plan,
    is_fast_enough,
    quick_frozen_plan,
    quickest_plan,
)
from classifiers.auto.ranking import Ranking
from classifiers.auto.request import Recipes, Request
from classifiers.auto.training import Training
from classifiers.auto.workspace import State, Workspace
from classifiers.checkpoint.store import FINAL
from classifiers.data.splits import inputs_of
from classifiers.device.distributed import on_main
from classifiers.engine.folder import RunFolder
from classifiers.engine.job import Job, joined, open_job, prepare_job
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.launch.signals import StopRequest, handling
from classifiers.engine.setup.resolve import Resolved, resolve
from classifiers.tasks import task_type
from classifiers.utils.errors import Stopped
from classifiers.utils.logs import only_on_console

logger = logging.getLogger(__name__)
DEFAULT_FOLDER = "output/auto"
_SECONDS_AFTER_STOP = 15  # for writing the best model so far


def run_search(
    request: Request,
    output_dir: Path | None,
    overwrite: bool,
    started: float,
    stop: StopRequest,
    rank: Rank = Rank(),  # noqa: B008 (it is frozen)
) -> Path:
    """Does the work of `classifiers.auto`, and returns its folder. All ranks must call it.

    Args:
        started: the `time.monotonic()` from which the minutes count.

    Raises:
        Stopped: after a signal. Its `saved` names the best model so far, if there is one.
    """
    device = prepare_job(request.device_config(), rank).device
    with joined(device, rank):
        recipes = Recipes(request)
        digest = recipes.digest()
        path = output_dir or on_main(lambda: _free_folder(digest, request.minutes, overwrite))
        workspace = Workspace(path := path.expanduser().absolute())
        cfg = recipes.config("finetune", {"train.output_dir": path})
        with contextlib.ExitStack() as stack:
            with only_on_console(__package__):
                job = stack.enter_context(open_job(cfg, rank, overwrite=overwrite))
                job.stop, data = stop, _check_data(recipes)
            inputs = inputs_of(data.train, data.test)
            state = on_main(lambda: workspace.open(digest, request.minutes, overwrite, *inputs))
            if state.is_finished and on_main((path / FINAL).is_file):
                logger.info(f"The search in {path} is already finished. Nothing to do.")
                return path
            budget = Budget(60 * request.minutes, started, state.spent)
            with handling(stop):
                Search(job, recipes, workspace, state, budget, rank, data).run()
    return path


def _free_folder(digest: str, minutes: float, overwrite: bool) -> Path:
    """Returns the default folder, with a number added if that holds another run."""
    names = (f"{DEFAULT_FOLDER}-{n}" if n > 1 else DEFAULT_FOLDER for n in itertools.count(1))
    paths = map(Path, names)
    return next(p for p in paths if overwrite or Workspace(p).is_free_for(digest, minutes))


def _check_data(recipes: Recipes) -> Resolved:
    """Resolves a run with no pretrained weights, so that a fault of the data blames no network."""
    keys = {"model.model.name": "smallresnet", "model.model.pretrained": False}
    return resolve(recipes.config("fewshot", keys), opener=recipes.opener)


@dataclasses.dataclass
class Search:
    """The steps of a search. Each leaves its result in `state`, so a later call can go on."""

    job: Job
    recipes: Recipes
    workspace: Workspace
    state: State
    budget: Budget
    rank: Rank
    data: Resolved  # only its splits and its card's classes matter

    def run(self) -> None:
        ranking = Ranking(self.job, self.recipes, self.budget)
        logger.info(
            f"Budget:     {self.budget.left() / 60:.1f} minutes are left, on {self.job.device}"
        )
        try:
            with only_on_console(__package__):
                if not self.state.plan:
                    self._rank_and_plan(ranking)
                ranking.finalists.clear()  # their networks take much memory
                self.recipes.cropping = dict(self.state.cropping)
                if self.state.frozen and not self.state.has_folds:
                    self._train_folds()
            self._train_winner()
        except Stopped as stop:
            stop.saved = self._save_best_so_far(ranking)
            raise
        finally:
            self._save_state()

    def _save_state(self) -> None:
        self.state.spent = self.budget.spent()
        if self.rank.rank == 0:
            self.workspace.save(self.state)

    def _training(self, work: Workload | None = None, stop: StopRequest | None = None) -> Training:
        work = work or self.state.work
        assert work
        return Training(self.recipes, work, self.budget, self.rank, stop or self.job.stop)

    def _rank_and_plan(self, ranking: Ranking) -> None:
        ranking.run()
        state, trials, work = self.state, ranking.trials, ranking.work
        plan = best_plan(trials, work, self.budget.left()) or quickest_plan(trials, work)
        if self.recipes.cross_validates:
            logger.info(
                f"Scoring:    by cross-validation, since there are only {work.training:,} images "
                "and no validation set. The final model is trained on all of them."
            )
            candidates = ranking.complete(plan.trial)
            best = min(candidates, key=lambda candidate: candidate.trial.loss).trial
            state.held_out = on_main(lambda: frozen_held_out(candidates))
            frozen = Plan("frozen", best, best.loss, work.training, 0)
            plan = dataclasses.replace(plan, images=work.training) if plan.steps else frozen
            state.frozen = frozen if plan.steps else None
        state.plan, state.work, state.cropping = plan, work, self.recipes.cropping
        state.finalists, state.dropped, state.skipped = (
            ranking.trials,
            ranking.dropped,
            ranking.skipped,
        )
        self._save_state()
        logger.info(f"Plan:       {_in_words(plan, work)}")
        if self.recipes.request.unlabelled and not plan.teacher:
            logger.info(
                "The unlabelled images are not used. They help only where a better network can "
                "teach a faster one in the time given."
            )

    def _train_folds(self) -> None:
        """Keeps the plan only if its folds score better than the frozen head's."""
        state = self.state
        assert state.plan and state.held_out and state.frozen
        trained = trained_held_out(
            self._training(), state.plan, self.workspace.search, self.job.device
        )
        frozen_skill, trained_skill = (
            results.score_held_out(held_out, self.data).skill()
            for held_out in (state.held_out, trained)
        )
        if trained_skill > frozen_skill:
            state.held_out = trained
        else:
            logger.info(
                f"Plan:       keep {state.frozen.trial.network} frozen, which scored as well"
            )
            state.plan = state.frozen
        state.has_folds = True
        self._save_state()

    def _train_winner(self) -> None:
        state, workspace, plan = self.state, self.workspace, self.state.plan
        assert plan
        folder, deadline = workspace.search / "final", self.budget.seconds - plan.closing_seconds
        with only_on_console((__package__, "classifiers.engine.progress")):
            cfg = self._training().train(plan, folder, deadline)
        on_main(lambda: workspace.adopt(folder, cfg))
        if held_out := state.held_out:
            predictions = results.score_held_out(held_out, self.data)
            arguments = workspace.folder, predictions, held_out.folds, self.data
            on_main(lambda: results.write_cross_validated(*arguments))
        winner = on_main(lambda: results.write_leaderboard(workspace.folder, state))
        state.is_finished = True
        self._save_state()
        on_main(lambda: workspace.tidy(keeps_teacher=bool(plan.teacher)))
        scores, path = workspace.folder.read_scores(), workspace.folder.path
        logger.info(
            f"Winner:     {winner['network']} at {winner['image_size']} px, {winner['method']}, "
            f"{winner['latency_ms']:.0f} ms an image\n"
            f"Score:      {task_type(scores['task']).predictions_type.headline(scores)} on "
            f"{scores['num_images']:,} images, by {winner['scored_on']}\n"
            f"Report:     {path / 'report.html'}\n"
            f"Finished in {self.budget.spent() / 60:.1f} minutes. The model is {path / FINAL}"
        )

    def _save_best_so_far(self, ranking: Ranking) -> str:
        """Fits a head on features that are mostly cached. Returns its file, or "" for none."""
        trials = ranking.trials or [*self.state.finalists, *self.state.dropped]
        work = self.state.work or (ranking.work if trials else None)
        if not (work and any(is_fast_enough(trial, work.max_ms) for trial in trials)):
            return ""
        logger.info("Writing the best model so far, which takes a few seconds.")
        if (plan := self.state.plan) and (
            self.workspace.search / "final" / "metrics.json"
        ).exists():
            trials = [
                dataclasses.replace(t, num_images=plan.images) if t == plan.trial else t
                for t in trials
            ]
        frozen = quick_frozen_plan(trials, work, _SECONDS_AFTER_STOP)
        folder = self.workspace.search / "so_far"
        on_main(RunFolder(str(folder)).clear)
        with only_on_console(__package__):
            cfg = self._training(work, StopRequest()).train(frozen, folder, validates=False)
            on_main(lambda: self.workspace.adopt(folder, cfg))
        return str(self.workspace.folder.path / FINAL)


def _in_words(plan: Plan, work: Workload) -> str:
    network = f"{plan.trial.network} at {plan.trial.size} px"
    images = f"{plan.images:,} of the {work.training:,}" if plan.images < work.training else "all"
    if not plan.steps:
        return f"fit a head for {network}, on {images} training images"
    epochs = plan.steps * plan.batch / (plan.images + plan.unlabelled)
    text = f"{network} for about {epochs:.0f} epochs, on {images} training images"
    if plan.teacher:
        return f"distil {plan.teacher.network} into {text} and {plan.unlabelled:,} unlabelled ones"
    return f"fine-tune {text}"
