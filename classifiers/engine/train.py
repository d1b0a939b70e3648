"""`do_train`: from a config to a finished run."""

import logging
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig
from torch import nn

from classifiers.checkpoint import Checkpoint, RunRecord, open_checkpoint
from classifiers.config import build, read_options
from classifiers.data.contrast import warn_of_lost_contrast
from classifiers.data.leaks import warn_of_leaks
from classifiers.data.splits import Split, inputs_of
from classifiers.device import Device, Precision, ipex
from classifiers.device.distributed import (
    copy_from_main,
    distribute,
    on_main,
    synchronize_batch_norm,
)
from classifiers.engine import hooks, resume
from classifiers.engine.head import fit_head
from classifiers.engine.job import Job
from classifiers.engine.memory import AdvisingTester, advising
from classifiers.engine.resolve import Resolved, resolve
from classifiers.engine.signals import handling
from classifiers.engine.trainer import Trainer
from classifiers.modeling.build import build_model, check_model
from classifiers.modeling.recomputing import checkpoint_gradients
from classifiers.modeling.tuning import fold_batch_norm, uses_channels_last
from classifiers.modeling.weights import has_statistics, load_weights, network_of
from classifiers.sizes import in_words
from classifiers.solver import MovingAverage
from classifiers.solver.build import build_optimizer, build_schedule, restore_optimizer

logger = logging.getLogger(__name__)


def do_train(
    job: Job, should_resume: bool = False, overwrite: bool = False, heatmaps: bool = True
) -> None:
    options, folder, store = job.options, job.folder, job.folder.checkpoints
    trackers = hooks.build_trackers(options.trackers)
    saved = None
    if should_resume or on_main(folder.is_elastic_restart):
        saved = on_main(lambda: resume.find_start(store, job.config_text, options.seed))
    else:
        on_main(lambda: folder.check_free(overwrite))
    initial = options.init_checkpoint
    weights = saved or (on_main(lambda: open_checkpoint(initial)) if initial else None)

    run = resolve(job.cfg, weights, resume=bool(saved))
    cfg, card, train, test, length = run.cfg, run.card, run.train, run.test, run.length
    if saved and saved.run and saved.card:
        resume.check_data(saved.run, saved.card, train, card, options.allow_changed_data)
    files, images = inputs_of(train, test)
    files += [job.config_file, None if saved else initial]
    on_main(lambda: folder.claim_for_training(not saved, overwrite, files, images))
    _introduce_data(train, test, job.device)

    job.device.seed(cfg.train.seed)
    model = build_model(card, weights, cfg.model, new_classes=not saved, resample=not saved)
    check_model(model, card, test.image_sizes if test else [], train.image_sizes)
    record = _record(run, job.config_text, model, job.device, saved.run if saved else None)
    plain = hooks.plain_copy(model) if options.store_known_images else None
    if cfg.train.fit_head and not saved:
        job.device.place(model, record.channels_last)
        fit_head(model, card, train, test, job.test_precision, is_needed=bool(options.fit_head))
    trainer, average = build_trainer(
        model, train.loader, cfg.optimizer, cfg.train, job.precision, job.use_ipex, saved
    )

    stored = card.to_dict() | record.to_dict()
    stored["format_version"] = max(card.format_version, record.dataset.format_version)
    checkpoints = hooks.Checkpoints(store, length, options.checkpointer.period, stored, average)
    tester, evaluation, eval_period = None, None, options.eval_period if test else 0
    if test:
        evaluator = cfg.dataloader.evaluator
        scoring = folder.path, job.test_precision, job.stop.received
        tester = AdvisingTester(test, evaluator, card, *scoring)
        ranking = cfg.train.best_metric, options.patience, options.lower_is_better
        evaluation = hooks.Evaluation(tester, checkpoints, eval_period, *ranking)
    tracking = hooks.Tracking(trackers, folder.path, cfg, is_new=not saved)
    trainer.register_hooks(
        [
            None if saved else hooks.Begin(folder, job.config_text),
            tracking,
            hooks.LearningRate(build_schedule(cfg.get("lr_multiplier")), length.scores_start),
            hooks.Averaging(average, options.ema.period) if average else None,
            evaluation,
            hooks.StoreKnownImages(
                plain, checkpoints, card, test, job.test_precision, job.stop.received
            ),
            *build(cfg.train.hooks),
            hooks.Logging(folder.path, length, options.log_period, eval_period),
            hooks.Advice(folder, tester),
            hooks.Report(folder, tester, card, heatmaps),
            checkpoints,
            hooks.StopOnSignal(job.stop, checkpoints),
        ]
    )
    _log_plan(run, model)
    logger.info(f"Output:     {folder.path}")

    start: resume.Start | None = resume.Start()
    if saved:
        start = resume.load(saved, trainer, store, length.max_iter, evaluation)
    saved = weights = None  # they take as much memory as the model and the optimizer
    with handling(job.stop), tracking.running(job.stop.received):
        if not start:
            return
        with advising(trainer, options.gradient_checkpointing):
            if start.iteration:
                logged = start.iteration - start.repeat_hooks
                on_main(lambda: folder.rewind(job.config_text, logged))
            trainer.train(start.iteration, length.max_iter, start.repeat_hooks)


def build_trainer(
    model: nn.Module,
    loader: Any,
    optimizer_config: DictConfig,
    train_config: DictConfig,
    precision: Precision,
    use_ipex: bool,
    saved: Checkpoint | None = None,
) -> tuple[Trainer, MovingAverage | None]:
    """The order matters: all state is loaded before IPEX repacks it, and DDP comes last."""
    device, options = precision.device, read_options(train_config)
    if options.sync_bn and comm.get_world_size() > 1:
        if device.is_gpu:
            model = synchronize_batch_norm(model, device)
        else:
            logger.warning("train.sync_bn needs GPUs. Each process keeps its own statistics.")
    # IPEX goes to channels-last by itself, and fuses the update in its own way.
    run = saved.run if saved else None
    device.place(model, use_ipex or uses_channels_last(options.channels_last, device, model, run))
    optimizer = build_optimizer(optimizer_config, model, None if use_ipex else precision)
    if saved and saved.progress:
        restore_optimizer(optimizer, saved.progress.trainer["optimizer"])
    copy_from_main(model.parameters(), device)  # a live network may differ between the ranks
    average = MovingAverage(model, options.ema.decay) if options.ema.enabled else None
    if average and saved and saved.ema:
        load_weights(average.model, saved.ema, "the EMA weights")
    if use_ipex:
        model, optimizer = ipex.optimize_for_training(model, optimizer, precision)
    if options.gradient_checkpointing:
        checkpoint_gradients(model)
    if options.compile:
        device.compile(network_of(model))
    elif not use_ipex:
        fold_batch_norm(options.fold_batch_norm, model)
    wrapped = distribute(model, device, **train_config.ddp)
    step = options.seed or 0, options.accumulate, options.clip_grad_norm
    return Trainer(wrapped, loader, optimizer, precision, *step), average


def _introduce_data(train: Split, test: Split | None, device: Device) -> None:
    train.place(device)
    train.log("Training", "train")
    if test:
        test.place(device)
        test.log("Validation", None if test.root == train.root else "test")
    on_main(lambda: warn_of_leaks(train.dataset, test and test.dataset))
    on_main(lambda: warn_of_lost_contrast(train.dataset))


def _record(
    run: Resolved, config: str, model: nn.Module, device: Device, earlier: RunRecord | None
) -> RunRecord:
    return RunRecord(
        run.cfg.train.seed,
        config,
        run.train.total_batch_size,
        run.train.record,
        run.inherited,
        blank_start=earlier.blank_start if earlier else not has_statistics(model.state_dict()),
        channels_last=uses_channels_last(run.cfg.train.channels_last, device, model, earlier),
        defaults=earlier.defaults if earlier else RunRecord.defaults,
        suggested=dict(run.cfg.get("suggested") or {}),
    )


def _log_plan(run: Resolved, model: nn.Module) -> None:
    name = run.card.network.name if run.card.network else type(network_of(model)).__name__
    logger.info(f"Model:      {name}, {sum(p.numel() for p in model.parameters()):,} parameters")
    train, length = run.train, run.length
    plan = [f"{length.max_iter:,} iterations"]
    if not length.trains:
        plan = ["one iteration, which changes no weight"]
    elif length.epochs:
        plan[0] += f" ({length.epochs:.3g} epochs)"
    if train.can_seek:
        plan += [f"batch {train.total_batch_size}", f"{train.num_workers} workers a process"]
    if train.transform:
        size = train.transform.size
        plan.append(f"{size if isinstance(size, int) else in_words(size)} px")
        plan[-1] += " with padding" if train.transform.pad else ""
    logger.info(f"Schedule:   {', '.join(plan)}, seed {run.cfg.train.seed}")
