"""`do_train` resolves a config, builds the model, the trainer and the hooks, and trains."""

import functools
import logging
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig
from torch import nn

from classifiers.checkpoint import Checkpoint, RunRecord, open_checkpoint
from classifiers.checkpoint.card import to_mapping
from classifiers.checkpoint.format import EARLIER_DATASETS
from classifiers.config import build, read_options
from classifiers.data.splits import inputs_of, open_test_split
from classifiers.device import Device, Precision, ipex
from classifiers.device.distributed import (
    copy_from_main,
    distribute,
    on_main,
    synchronize_batch_norm,
)
from classifiers.engine import hooks, resume
from classifiers.engine.job import Job
from classifiers.engine.launch.signals import handling
from classifiers.engine.memory import AdvisingTester, advising
from classifiers.engine.setup.cropping import choose_cropping
from classifiers.engine.setup.head import fit_head
from classifiers.engine.setup.resolve import Resolved, resolve
from classifiers.engine.setup.summary import check_and_log_data, log_plan
from classifiers.engine.setup.teacher import SameTeacher, connect_teacher
from classifiers.engine.trainer import Trainer
from classifiers.modeling.build import build_model, check_model
from classifiers.modeling.gradient_checkpointing import checkpoint_gradients
from classifiers.modeling.tuning import fold_batch_norm, uses_channels_last
from classifiers.modeling.weights import has_statistics, load_weights, network_of
from classifiers.solver import MovingAverage
from classifiers.solver.build import build_optimizer, build_schedule, restore_optimizer

logger = logging.getLogger(__name__)


def do_train(
    job: Job,
    should_resume: bool = False,
    overwrite: bool = False,
    heatmaps: bool = True,
    skipping: hooks.SkipSteps | None = None,
) -> None:
    """Trains the model that `job.cfg` describes. All ranks must call it.

    Args:
        should_resume: continue from the latest checkpoint in the output folder, if there is one.
        overwrite: replace a run that is in the output folder.
        heatmaps: whether the report shows heatmaps.
        skipping: decides which steps are skipped, in place of `train.skipped_steps`.

    Raises:
        UserError: for a mistake in the config or the data.
        Stopped: after a signal, once a checkpoint has been saved.
    """
    trackers = hooks.build_trackers(job.options.trackers)
    saved, weights = _open_checkpoints(job, should_resume, overwrite)

    # Resolve the config against the data and the weights.
    run = resolve(job.cfg, weights, resume=bool(saved), opener=job.opener)
    _prepare_data_and_folder(job, run, saved, overwrite)

    # Instantiate the model and the trainer.
    model = _build_model(job, run, weights, is_new=not saved)
    model_copy = hooks.plain_copy(model) if job.options.store_known_images else None
    run = choose_cropping(job, run, lambda: model, weights, resume=bool(saved))
    cfg, earlier = run.cfg, saved.run if saved else None
    record = _record(run, job.config_text, model, job.device, earlier)
    precision, for_features = _choose_precisions(job, run, earlier)
    if cfg.train.fit_head and not saved:
        job.device.place(model, record.channels_last)
        fit_head(model, run, job.options, for_features, job.stop.received)
    teaching = run.teacher and connect_teacher(run.teacher, model, run.card, run.train, job.device)
    trainer, average = build_trainer(
        model, run.train.loader, cfg.optimizer, cfg.train, precision, job.use_ipex, saved
    )

    # Register the hooks. They run in this order after each step.
    checkpoints = _build_checkpoints_hook(job, run, record, average)
    evaluation = _build_evaluation_hook(job, run, checkpoints)
    tester, eval_period = (evaluation.tester, evaluation.period) if evaluation else (None, 0)
    tracking = hooks.Tracking(trackers, job.folder.path, cfg, is_new=not saved)
    blend = job.options.blend_with_start if run.length.trains else None
    trainer.register_hooks(
        [
            None if saved else hooks.Begin(job.folder, job.config_text),
            tracking,
            hooks.LearningRate(build_schedule(cfg.get("lr_multiplier")), run.length.scores_start),
            skipping or hooks.SkipSteps(job.options.skipped_steps or ()),
            SameTeacher(teaching, job.options.allow_changed_data) if teaching else None,
            hooks.Averaging(average, job.options.ema.period) if average else None,
            None
            if blend is None
            else hooks.BlendWithStart(blend, run.card, run.test, job.test_precision),
            evaluation,
            hooks.StoreOODFeatures(
                model_copy,
                checkpoints,
                run.card,
                evaluation,
                for_features,
                job.test_precision,
                job.stop.received,
            ),
            *build(cfg.train.hooks),
            hooks.FinalEvaluation(evaluation) if evaluation else None,
            hooks.Logging(
                job.folder.path, run.length, job.options.log_period, eval_period, evaluation
            ),
            hooks.Advice(job.folder, tester),
            hooks.Report(job.folder, tester, run.card, heatmaps),
            checkpoints,
            hooks.StopOnSignal(job.stop, checkpoints),
            hooks.WaitForRanks(every_step=bool(cfg.train.hooks)),
        ]
    )
    log_plan(run, model, job.folder.path)

    # Resume. There is no start if the saved run is already finished.
    start: resume.Start | None = resume.Start()
    if saved:
        start = resume.load(saved, trainer, checkpoints.store, run.length.max_iter, evaluation)
    del saved, weights  # they take as much memory as the model and the optimizer

    # Train.
    with handling(job.stop), tracking.running(job.stop.received):
        if start:
            _train_from(start, trainer, job, run.length.max_iter)


def _open_checkpoints(
    job: Job, should_resume: bool, overwrite: bool
) -> tuple[Checkpoint | None, Checkpoint | None]:
    """Returns the checkpoint to resume from, and the one that gives the model its weights."""
    folder, options, saved = job.folder, job.options, None
    if should_resume or on_main(folder.is_elastic_restart):
        store = folder.checkpoints
        saved = on_main(lambda: resume.find_start(store, job.config_text, options.seed))
    else:
        on_main(lambda: folder.check_free(overwrite))
    if saved or not (initial := options.init_checkpoint):
        return saved, saved
    return None, on_main(lambda: open_checkpoint(initial))


def _prepare_data_and_folder(
    job: Job, run: Resolved, saved: Checkpoint | None, overwrite: bool
) -> None:
    """Checks the data, and that the run would overwrite none of the user's files."""
    if saved and saved.run and saved.card:
        allow_changed = job.options.allow_changed_data
        resume.check_data(saved.run, saved.card, run.train, run.card, allow_changed)
    files, images = inputs_of(run.train, run.test)
    files += [job.config_file, None if saved else job.options.init_checkpoint]
    files += [run.cfg.model.teacher] if run.teacher else []
    on_main(lambda: job.folder.claim_for_training(not saved, overwrite, files, images))
    check_and_log_data(run.train, run.test, job.device)


def _build_model(job: Job, run: Resolved, weights: Checkpoint | None, is_new: bool) -> nn.Module:
    job.device.seed(run.cfg.train.seed)
    model = build_model(run.card, weights, run.cfg.model, new_classes=is_new, resample=is_new)
    check_model(model, run.card, run.test.image_sizes if run.test else [], run.train.image_sizes)
    return model


def _choose_precisions(
    job: Job, run: Resolved, earlier: RunRecord | None
) -> tuple[Precision, Precision]:
    """Returns the precision of the training steps, and that of the training images' features."""
    precision = job.training_precision(run.card, earlier)
    if precision != job.precision:
        logger.info(
            f"Precision:  training uses {precision}, which is faster on this CPU, and scoring uses "
            "float32. For float32 throughout, set train.amp.enabled=false."
        )
    return precision, job.feature_precision(run.card)


def _build_checkpoints_hook(
    job: Job, run: Resolved, record: RunRecord, average: MovingAverage | None
) -> hooks.Checkpoints:
    metadata = run.card.to_dict() | record.to_dict()
    metadata[EARLIER_DATASETS] = list(map(to_mapping, run.history.datasets[1:]))
    period = job.options.checkpointer.period
    return hooks.Checkpoints(job.folder.checkpoints, run.length, period, metadata, average)


def _build_evaluation_hook(
    job: Job, run: Resolved, checkpoints: hooks.Checkpoints
) -> hooks.Evaluation | None:
    if not run.test:
        return None
    tester = AdvisingTester(
        run.test,
        run.cfg.dataloader.evaluator,
        run.card,
        job.folder.path,
        job.test_precision,
        job.stop.received,
        functools.partial(open_test_split, run.cfg.dataloader.test, run.test),
    )
    options, metric = job.options, run.cfg.train.best_metric
    return hooks.Evaluation(
        tester, checkpoints, options.eval_period, metric, options.patience, options.lower_is_better
    )


def _train_from(start: resume.Start, trainer: Trainer, job: Job, max_iter: int) -> None:
    with advising(trainer, job.options.gradient_checkpointing):
        if start.iteration:
            num_logged = start.iteration - start.repeat_hooks
            on_main(lambda: job.folder.rewind(job.config_text, num_logged))
        trainer.train(start.iteration, max_iter, start.repeat_hooks)


def build_trainer(
    model: nn.Module,
    loader: Any,
    optimizer_config: DictConfig,
    train_config: DictConfig,
    precision: Precision,
    use_ipex: bool,
    saved: Checkpoint | None = None,
) -> tuple[Trainer, MovingAverage | None]:
    """Builds the optimizer, the moving average of the weights (if enabled) and the trainer.

    The order matters: all saved state is loaded before IPEX repacks it, and DDP wraps the model
    last.
    """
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


def _record(
    run: Resolved, config: str, model: nn.Module, device: Device, earlier: RunRecord | None
) -> RunRecord:
    """Describes the run for its checkpoints. `earlier` is the record of the run being resumed."""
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
