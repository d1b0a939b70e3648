"""`do_train`: from a config to a finished run."""

import logging
from typing import Any

from torch import nn

from classifiers.checkpoint.store import FINAL
from classifiers.config import build
from classifiers.data import TrainLoader
from classifiers.device.distributed import (
    on_main,
)
from classifiers.engine import hooks, models, resume
from classifiers.engine.assembly import Checkpoint, assemble, build_trainer
from classifiers.engine.inference import Tester
from classifiers.engine.job import Job
from classifiers.engine.length import Length, run_length
from classifiers.engine.optimizers import build_schedule
from classifiers.engine.signals import handling
from classifiers.engine.trainer import Trainer
from classifiers.errors import require

logger = logging.getLogger(__name__)


def do_train(job: Job, should_resume: bool = False, overwrite: bool = False) -> None:
    cfg, options = job.cfg, job.options
    saved = on_main(lambda: _find_start(job, should_resume, overwrite))
    train_loader, test_loader, model, facts = assemble(job, saved)
    length = run_length(train_loader, options)
    cfg.train.max_iter, cfg.train.epochs = length.max_iter, length.epochs or options.epochs
    trainer, average = build_trainer(job, model, train_loader, facts["seed"], saved)

    period = options.checkpointer.period
    checkpoints = hooks.Checkpoints(job.folder.checkpoints, length, period, facts, average)
    evaluation = None
    if test_loader is not None:
        tester = Tester(job, test_loader, facts)
        evaluation = hooks.Evaluation(
            tester, checkpoints, options.eval_period, options.best_metric, options.patience
        )
    trainer.register_hooks(
        [
            hooks.LearningRate(build_schedule(cfg)),
            hooks.Averaging(average, options.ema.period) if average else None,
            evaluation,
            *build(options.hooks),
            hooks.Logging(job.folder.path, length, options.log_period),
            hooks.Report(job.folder, evaluation.tester if evaluation else None),
            checkpoints,
            hooks.StopOnSignal(job.stop, checkpoints),
        ]
    )
    _log_plan(job, model, train_loader, length, facts["seed"])

    start_iter = 0
    if saved:
        trainer.load_state_dict(saved["trainer"])
        start_iter = saved["iteration"] + 1
        if not _goes_on(job, saved, trainer, length, evaluation):
            return
    with handling(job.stop):
        keep_before = start_iter - trainer.hooks_pending if saved else None
        on_main(lambda: job.folder.begin(job.config_text, keep_before))
        del saved
        trainer.train(start_iter, length.max_iter)


def _find_start(job: Job, should_resume: bool, overwrite: bool) -> Checkpoint | None:
    folder = job.folder
    if not (should_resume or folder.is_elastic_restart()):
        folder.check_free(overwrite, job.options.init_checkpoint)
        return None
    if not (latest := folder.checkpoints.latest()):
        logger.info(f"There is no checkpoint in {folder.path} yet: starting from the beginning")
        return None
    path, saved = latest
    require(
        "format_version" in saved,
        f"{path} was written by another trainer, so it cannot be resumed. Start from its weights "
        "with train.init_checkpoint, in another train.output_dir.",
    )
    resume.check_config(saved, job.config_text, job.options.seed)
    return saved | {"origin": str(path)}


def _goes_on(
    job: Job,
    saved: Checkpoint,
    trainer: Trainer,
    length: Length,
    evaluation: hooks.Evaluation | None,
) -> bool:
    """Whether a resumed run has anything left to do."""
    done, store, origin = saved["iteration"] + 1, job.folder.checkpoints, saved["origin"]
    require(
        done <= length.max_iter,
        f"The run has done {done:,} iterations, more than the {length.max_iter:,} now asked for. "
        "Raise train.max_iter or train.epochs.",
    )
    at_end = done == length.max_iter or bool(evaluation and evaluation.is_out_of_patience)
    if at_end and saved["status"] == "finished":
        if not origin.endswith(FINAL):
            content = {key: value for key, value in saved.items() if key != "origin"}
            on_main(lambda: store.save(content, final=True))
        logger.info(f"The run is already finished, after {done:,} iterations. Nothing to do.")
        return False
    trainer.hooks_pending = at_end or saved["status"] == "hooks_pending"
    on_main(lambda: store.reopen(origin, saved["iteration"]))
    logger.info(f"Resuming from {origin} at iteration {done}")
    if not isinstance(trainer.data_loader, TrainLoader):
        logger.warning(
            "dataloader.train is not from classifiers.build_data_loader, so its data order starts "
            "again and the run will differ from an uninterrupted one."
        )
    return True


def _log_plan(job: Job, model: nn.Module, loader: Any, length: Length, seed: int) -> None:
    network = models.named_network(job.cfg)
    name = network.name if network else type(models.network_of(model)).__name__
    logger.info(f"Model:      {name}, {sum(p.numel() for p in model.parameters()):,} parameters")
    plan = [f"{length.max_iter:,} iterations"]
    if length.epochs:
        plan[0] += f" ({length.epochs:.3g} epochs)"
    if isinstance(loader, TrainLoader):
        plan += [f"batch {loader.total_batch_size}", f"{loader.num_workers} workers a process"]
        plan += [f"{loader.transform.size} px"] if loader.transform else []
    logger.info(f"Schedule:   {', '.join(plan)}, seed {seed}")
    logger.info(f"Output:     {job.folder.path}")
