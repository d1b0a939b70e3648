"""Runs one training or evaluation job in this process."""

from collections.abc import Sequence

from omegaconf import DictConfig

from classifiers.data.datasets.opening import DatasetOpener
from classifiers.engine.job import open_job
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.launch.signals import StopRequest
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
    stop: StopRequest | None = None,
    opener: DatasetOpener | None = None,
) -> None:
    """Trains or evaluates into `cfg.train.output_dir`.

    Args:
        overrides: those that were already applied to `cfg`. Evaluation needs to know them, since
            they take precedence over the checkpoint's settings.
        stop: the signal handler for the job. It also records a signal that came too late.
        opener: the one with which the caller has already opened the datasets, if any.

    Raises:
        Stopped: after a signal.
    """
    with open_job(cfg, rank, config_file, overwrite) as job:
        job.stop, job.opener = stop or job.stop, opener
        if eval_only:
            do_test(job, resume, overrides, overwrite)
        else:
            do_train(job, resume, overwrite)
