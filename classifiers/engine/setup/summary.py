"""Checks the data and logs what a run is about to do."""

import logging
from pathlib import Path

from torch import nn

from classifiers.data.datasets.contrast import warn_of_lost_contrast
from classifiers.data.datasets.leaks import log_split
from classifiers.data.loading.readability import check_training_images, check_validation_images
from classifiers.data.splits import Split
from classifiers.device import Device
from classifiers.device.distributed import (
    on_main,
)
from classifiers.engine.setup.resolve import Resolved
from classifiers.modeling.weights import network_of
from classifiers.utils.sizes import in_words

logger = logging.getLogger(__name__)


def check_and_log_data(train: Split, test: Split | None, device: Device) -> None:
    """Directs the loaders to `device`, describes the splits and checks that images are readable."""
    train.place(device)
    train.log("Training", "train")
    if test:
        test.place(device)
        test.log("Validation", None if test.root == train.root else "test")
        on_main(lambda: check_validation_images(test.loader))
    on_main(lambda: check_training_images(train.loader))
    on_main(lambda: log_split(train.dataset))
    on_main(lambda: warn_of_lost_contrast(train.dataset))


def log_plan(run: Resolved, model: nn.Module, folder: Path) -> None:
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
    logger.info(f"Output:     {folder}")
