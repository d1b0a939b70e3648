"""Putting together what a run trains with, afresh or from a checkpoint."""

import logging
import secrets
from typing import Any

from detectron2.utils import comm
from torch import nn

from classifiers.data.labels import classes_of
from classifiers.device import ipex
from classifiers.device.distributed import (
    copy_from_main,
    distribute,
    on_main,
    synchronize_batch_norm,
)
from classifiers.engine import datasets, models, resume
from classifiers.engine.job import Job
from classifiers.engine.optimizers import build_optimizer, restore_optimizer
from classifiers.engine.trainer import Trainer
from classifiers.errors import require
from classifiers.modeling.weights import load_weights
from classifiers.solver import MovingAverage

logger = logging.getLogger(__name__)
Checkpoint = dict[str, Any]


def assemble(job: Job, saved: Checkpoint | None) -> tuple[Any, Any, nn.Module, dict[str, Any]]:
    """The two loaders, the model on its device, and what every checkpoint says about them."""
    cfg, options, device = job.cfg, job.options, job.device
    seed = saved["seed"] if saved else options.seed
    cfg.train.seed = seed = on_main(lambda: secrets.randbits(31)) if seed is None else seed
    weights = saved or on_main(lambda: models.read_weights(options.init_checkpoint))
    inherited = saved["inherited"] if saved else models.inherited_preprocessing(cfg, weights)
    models.adopt_preprocessing(cfg, inherited)

    device.seed(seed)  # a dataset that splits itself at random must do so alike on every rank
    train_loader, test_loader, facts = _build_loaders(job, saved)
    classes = facts["class_names"]

    device.seed(seed)
    other_classes = weights and classes and weights.get("class_names") not in (None, classes)
    head = "keep" if saved else "new" if other_classes else "fit"
    model = models.build_model(cfg, len(classes) if classes else None, weights, head, train_loader)
    models.check_outputs(model, classes, train_loader, test_loader)
    facts |= {"seed": seed, "config": job.config_text, "inherited": inherited}
    facts["blank_start"] = models.thaw_random_statistics(model, saved)
    facts |= models.describe_model(cfg, model, train_loader, test_loader)
    if options.sync_bn and comm.get_world_size() > 1:
        if device.is_gpu:
            model = synchronize_batch_norm(model, device)
        else:
            logger.warning("train.sync_bn needs GPUs. Each process keeps its own statistics.")
    return train_loader, test_loader, job.place(model), facts


def _build_loaders(job: Job, saved: Checkpoint | None) -> tuple[Any, Any, dict[str, Any]]:
    cfg, device = job.cfg, job.device
    train_loader = datasets.build_train_loader(cfg, device)
    logger.info(f"Training:   {datasets.describe(train_loader)}")
    dataset = getattr(train_loader, "dataset", None)
    classes = classes_of(dataset) or datasets.classes_in_test_data(cfg)
    require(
        classes is None or len(classes) > 1,
        f"The training data has the one class {(classes or [''])[0]!r}, and needs two or more. "
        "Give a root with one folder for each class, or with a table of labels.",
    )
    facts: dict[str, Any] = {
        "class_names": classes,
        "dataset": datasets.identify(train_loader),
        "total_batch_size": getattr(train_loader, "total_batch_size", None),
    }
    if saved:
        resume.check_data(saved, facts, job.options.allow_changed_data)
    if not datasets.has_evaluation(cfg):
        return train_loader, None, facts
    test_loader = datasets.build_test_loader(cfg, device, classes, facts["dataset"])
    logger.info(f"Validation: {datasets.describe(test_loader)}")
    return train_loader, test_loader, facts


def build_trainer(
    job: Job, model: nn.Module, loader: Any, seed: int, saved: Checkpoint | None
) -> tuple[Trainer, MovingAverage | None]:
    """The order matters: all state is loaded before IPEX repacks it, and DDP comes last."""
    options, device = job.options, job.device
    batch = getattr(loader, "total_batch_size", None)
    optimizer = build_optimizer(job, model, batch)
    if saved:
        restore_optimizer(optimizer, saved["trainer"]["optimizer"])
    copy_from_main(model.parameters(), device)  # a live network may differ between the ranks
    average = MovingAverage(model, options.ema.decay) if options.ema.enabled else None
    if average and saved and saved["ema"]:
        load_weights(average.model, saved["ema"], "the EMA weights")
    if job.use_ipex:
        model, optimizer = ipex.optimize_for_training(model, optimizer, job.precision)
    if options.compile:
        device.compile(models.network_of(model))
    wrapped = distribute(model, device, **job.cfg.train.ddp)
    trainer = Trainer(
        wrapped, loader, optimizer, job.precision, seed, options.accumulate, options.clip_grad_norm
    )
    return trainer, average
