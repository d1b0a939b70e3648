"""`benchmark-train`: our step from disk and on a batch that is already there, and its peers."""

import copy
import logging
from collections.abc import Callable, Generator, Sequence
from itertools import count, repeat
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from classifiers.benchmark import loaders
from classifiers.benchmark.loader_report import workload_of
from classifiers.benchmark.loaders import Workload
from classifiers.benchmark.timing import Contender, race
from classifiers.checkpoint import open_checkpoint
from classifiers.config import TrainOptions, build
from classifiers.device import Precision
from classifiers.device.host import without_huge_pages
from classifiers.engine.job import Job, prepare_job, read_config
from classifiers.engine.launch import Rank
from classifiers.engine.resolve import resolve
from classifiers.engine.train import build_trainer
from classifiers.engine.trainer import Trainer, batch_size_of
from classifiers.modeling import build_model
from classifiers.modeling.weights import network_of
from classifiers.solver import MovingAverage

logger = logging.getLogger(__name__)
_COMPUTE_BOUND = 0.9  # of the ceiling


def compare_training(
    config_file: str, overrides: Sequence[str], rounds: int, seconds: float
) -> dict[str, Any]:
    """Runs in one process, and writes nothing to the recipe's output folder."""
    job = prepare_job(read_config(config_file, overrides), Rank())
    job.cfg.optimizer.lr = 0.0  # the same work, and nothing can diverge
    initial = job.options.init_checkpoint
    run = resolve(job.cfg, weights := open_checkpoint(initial) if initial else None)
    run.train.place(job.device)
    cfg, loader = run.cfg, run.train.loader
    model = build_model(run.card, weights, cfg.model, new_classes=True)
    logger.info(f"Training:   {run.train}")
    logger.info(f"Device:     {job.device}, {job.precision}")
    contenders = {}
    for name, batches in (("native", loader), ("synthetic", repeat(next(iter(loader))))):
        parts = copy.deepcopy(model), batches, cfg.optimizer, cfg.train, job.precision, job.use_ipex
        contenders[name] = _ours(*build_trainer(*parts), job.options)
    if work := workload_of(loader, job.device):
        network, fp32 = network_of(model), Precision(job.device)
        for name, precision, make_loader, channels_last in (
            ("plain", fp32, loaders.usual_loader, False),
            ("timm", job.precision, loaders.timm_loader, True),
            ("timm bare", fp32, loaders.timm_loader, False),  # as its train.py runs with no flags
        ):
            peer = job.device.place(copy.deepcopy(network), channels_last)
            layout = torch.channels_last if channels_last else torch.contiguous_format
            contenders[name] = _loop(cfg.optimizer, peer, precision, work, make_loader, layout)
    speeds = race(contenders, job.device, rounds, seconds)

    ours = speeds["native"].median
    logger.info(f"{'':10}{'images/s (spread)':>28}{'native over this':>18}")
    for name, speed in speeds.items():
        logger.info(f"{name:10}{speed!s:>28}{ours / speed.median:>18.2f}")
    share = ours / speeds["synthetic"].median
    bound = "compute" if share >= _COMPUTE_BOUND else "data"
    logger.info(f"Training from disk reaches {share:.0%} of the ceiling: it is bound by {bound}.")
    results = {name: speed.as_json() for name, speed in speeds.items()}
    results["native"] |= {"share_of_ceiling": share, "bound_by": bound}
    return results


def ceiling_of(job: Job) -> Contender:
    """Our step on a batch that is already there, from random weights. All ranks must call it."""
    job.cfg.optimizer.lr = 0.0
    run = resolve(job.cfg)
    run.train.place(job.device)
    model = build_model(run.card, None, run.cfg.model)
    batches = repeat(next(iter(run.train.loader)))
    parts = model, batches, run.cfg.optimizer, run.cfg.train, job.precision, job.use_ipex
    return _ours(*build_trainer(*parts), job.options)


def _ours(trainer: Trainer, average: MovingAverage | None, options: TrainOptions) -> Contender:
    size = batch_size_of(next(iter(trainer.data_loader)))

    def start(seed: int) -> Generator[int, None, None]:
        trainer.split.seek(1000 * seed)
        with trainer.reading():
            for step in count(1):
                trainer.run_step()
                if average and step % options.ema.period == 0:
                    average.update(trainer.net)
                if step % options.log_period == 0:
                    trainer.take_losses()
                yield size

    return Contender(start, prefetch=3)


def _loop(
    optimizer_config: Any,
    network: nn.Module,
    precision: Precision,
    work: Workload,
    make_loader: Callable[[Workload, int], Any],
    layout: torch.memory_format = torch.contiguous_format,
) -> Contender:
    """The loop of the tutorials."""
    optimizer = build(optimizer_config, params=network.train().parameters())
    scaler, device = precision.scaler(), precision.device.torch

    def start(seed: int) -> Generator[int, None, None]:
        with without_huge_pages():
            for images, labels in make_loader(work, seed):
                images = images.to(device, non_blocking=True, memory_format=layout)
                with precision.autocast():
                    loss = F.cross_entropy(network(images), labels.to(device, non_blocking=True))
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                yield len(images)

    return Contender(start, **loaders.worker_pacing(work.workers))
