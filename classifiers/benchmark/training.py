"""`classifiers benchmark-train`: compares our training speed with plain PyTorch's and timm's.

It also measures the "ceiling": our speed on a batch that is already on the device.
"""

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
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.setup.resolve import resolve
from classifiers.engine.train import build_trainer
from classifiers.engine.trainer import Trainer, batch_size_of
from classifiers.modeling import build_model
from classifiers.modeling.weights import network_of
from classifiers.solver import MovingAverage

logger = logging.getLogger(__name__)
_COMPUTE_BOUND = 0.9  # above this fraction of the ceiling, the loader is not the bottleneck


def compare_training(
    config_file: str, overrides: Sequence[str], rounds: int, seconds: float
) -> dict[str, Any]:
    """Times the training loops, prints the table, and returns its figures by the loop's name.

    It runs in one process, and writes nothing to the recipe's output folder.
    """
    job = prepare_job(read_config(config_file, overrides), Rank())
    job.cfg.optimizer.lr = 0.0  # the same work, and nothing can diverge
    initial = job.options.init_checkpoint
    run = resolve(job.cfg, weights := open_checkpoint(initial) if initial else None)
    run.train.place(job.device)
    cfg, loader = run.cfg, run.train.loader
    model = build_model(run.card, weights, cfg.model, new_classes=True)
    logger.info(f"Training:   {run.train}")
    ours = job.training_precision(run.card)
    logger.info(f"Device:     {job.device}, {ours}")
    contenders = {}
    for name, batches in (("native", loader), ("synthetic", repeat(next(iter(loader))))):
        parts = copy.deepcopy(model), batches, cfg.optimizer, cfg.train, ours, job.use_ipex
        contenders[name] = _native_contender(*build_trainer(*parts), job.options)
    if workload := workload_of(loader, job.device):
        network, fp32 = network_of(model), Precision(job.device)
        for name, precision, make_loader, channels_last in (
            ("plain", fp32, loaders.torchvision_loader, False),
            ("timm", job.precision, loaders.timm_loader, True),
            *([("timm amp", ours, loaders.timm_loader, True)] if ours != job.precision else []),
            ("timm bare", fp32, loaders.timm_loader, False),  # as its train.py runs with no flags
        ):
            peer = job.device.place(copy.deepcopy(network), channels_last)
            layout = torch.channels_last if channels_last else torch.contiguous_format
            contenders[name] = _plain_loop_contender(
                cfg.optimizer, peer, precision, workload, make_loader, layout
            )
    speeds = race(contenders, job.device, rounds, seconds)

    native_speed = speeds["native"].median
    logger.info(f"{'':10}{'images/s (spread)':>28}{'native over this':>18}")
    for name, speed in speeds.items():
        logger.info(f"{name:10}{speed!s:>28}{native_speed / speed.median:>18.2f}")
    share = native_speed / speeds["synthetic"].median
    bound = "compute" if share >= _COMPUTE_BOUND else "data"
    logger.info(f"Training from disk reaches {share:.0%} of the ceiling: it is bound by {bound}.")
    results = {name: speed.as_json() for name, speed in speeds.items()}
    results["native"] |= {"share_of_ceiling": share, "bound_by": bound}
    return results


def ceiling_of(job: Job) -> Contender:
    """Returns a contender that trains from random weights on one batch, already on the device.

    Every rank must call this.
    """
    job.cfg.optimizer.lr = 0.0
    run = resolve(job.cfg)
    run.train.place(job.device)
    model = build_model(run.card, None, run.cfg.model)
    batches = repeat(next(iter(run.train.loader)))
    precision = job.training_precision(run.card)
    parts = model, batches, run.cfg.optimizer, run.cfg.train, precision, job.use_ipex
    return _native_contender(*build_trainer(*parts), job.options)


def _native_contender(
    trainer: Trainer, average: MovingAverage | None, options: TrainOptions
) -> Contender:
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


def _plain_loop_contender(
    optimizer_config: Any,
    network: nn.Module,
    precision: Precision,
    workload: Workload,
    make_loader: Callable[[Workload, int], Any],
    layout: torch.memory_format = torch.contiguous_format,
) -> Contender:
    """Returns a contender that trains with the plain loop of PyTorch's tutorials."""
    optimizer = build(optimizer_config, params=network.train().parameters())
    scaler, device = precision.scaler(), precision.device.torch

    def start(seed: int) -> Generator[int, None, None]:
        with without_huge_pages():
            for images, labels in make_loader(workload, seed):
                images = images.to(device, non_blocking=True, memory_format=layout)
                with precision.autocast():
                    loss = F.cross_entropy(network(images), labels.to(device, non_blocking=True))
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                yield len(images)

    return Contender(start, **loaders.worker_pacing(workload.workers))
