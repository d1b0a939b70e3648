"""One job in this process, from a loaded config to its files."""

from collections.abc import Sequence

from omegaconf import DictConfig

from classifiers.engine.job import open_job
from classifiers.engine.launch import Rank
from classifiers.engine.test import do_test
from classifiers.engine.train import do_train


def run_job(
    cfg: DictConfig,
    rank: Rank = Rank(),  # noqa: B008 (it is frozen)
    *,
    config_file: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    eval_only: bool = False,
    overrides: Sequence[str] = (),
) -> int:
    """Trains or evaluates into `cfg.train.output_dir`. Raises `Stopped` after a signal.

    `cfg` has its `overrides` applied already. They are needed again to evaluate a checkpoint,
    which brings settings of its own.

    Returns the number of a signal that came too late to stop the job, or 0.
    """
    with open_job(cfg, rank, config_file, overwrite) as job:
        if eval_only:
            do_test(job, resume, overrides, overwrite)
        else:
            do_train(job, resume, overwrite)
    return job.stop.number
