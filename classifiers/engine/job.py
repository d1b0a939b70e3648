"""What training and evaluation both start with: a config, a device, peers, a folder and a log."""

import contextlib
import errno
import logging
import shlex
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from detectron2.utils.collect_env import collect_env_info
from omegaconf import DictConfig
from torch import nn

from classifiers import __version__
from classifiers.config import TrainOptions, dump_config, load_config, read_options
from classifiers.config.nodes import walk
from classifiers.config.overrides import Overrides
from classifiers.credentials import hide_credentials
from classifiers.device import CPU, Device, Precision, choose_precision, select_device
from classifiers.device.distributed import join_job, on_main
from classifiers.device.hardware import unusable_hardware
from classifiers.device.ipex import wants_ipex
from classifiers.engine.folder import ADVICE, RunFolder
from classifiers.engine.launch import Rank
from classifiers.engine.memory import SMALLER, out_of_memory
from classifiers.engine.signals import StopRequest, guard_forked_workers
from classifiers.errors import UserError
from classifiers.files import explain_write_errors
from classifiers.logs import log_to_file
from classifiers.outputs import Place, claim

logger = logging.getLogger(__name__)


@dataclass
class Job:
    """For `do_train` and `do_test` only. What they call takes plain arguments."""

    cfg: DictConfig  # as given
    config_text: str  # the same, as `config.yaml` gets it
    options: TrainOptions
    device: Device
    precision: Precision
    use_ipex: bool
    folder: RunFolder
    stop: StopRequest = field(default_factory=StopRequest)
    config_file: str | None = None

    @property
    def test_precision(self) -> Precision:
        """Scores are worked out in fp32, as `Predictor`'s are, unless the config insists."""
        insists = self.options.amp.enabled or self.use_ipex
        return self.precision if insists else Precision(self.device)


def read_config(file: Place | DictConfig, overrides: Overrides) -> DictConfig:
    cfg = load_config(file, overrides)
    seed = read_options(cfg.train).seed
    if seed is not None and any(isinstance(value, nn.Module) for _, value in walk(cfg)):
        CPU.seed(seed)  # a live network draws its weights as the file loads
        cfg = load_config(file, overrides)
    return cfg


def prepare_job(cfg: DictConfig, rank: Rank) -> Job:
    options = read_options(cfg.train)
    device = select_device(options.device, rank.local_rank, rank.local_size)
    device.activate(options.tf32, options.cudnn_benchmark)
    return Job(
        cfg,
        dump_config(cfg),
        options,
        device,
        choose_precision(device, options.amp.enabled, options.amp.dtype),
        wants_ipex(options.ipex, device),
        RunFolder(options.output_dir, options.checkpointer.max_to_keep),
    )


@contextlib.contextmanager
def open_job(
    cfg: DictConfig, rank: Rank, config_file: str | None = None, overwrite: bool = False
) -> Iterator[Job]:
    job = prepare_job(cfg, rank)
    job.config_file = config_file
    with guard_forked_workers(), joined(job.device, rank), contextlib.ExitStack() as stack:
        stack.callback(job.folder.unlock)
        on_main(job.folder.lock)
        log = job.folder.path / (f"log.txt.rank{rank.rank}" if rank.rank else "log.txt")
        claim({log: "log"}, overwrite, advice=ADVICE)
        with explain_write_errors(log):
            stack.enter_context(log_to_file(log))
        stack.callback(setattr, threading, "excepthook", threading.excepthook)
        threading.excepthook = _quiet_about_full_disk
        _log_start(job, rank)
        with _explain_batch_errors():
            yield job


@contextlib.contextmanager
def joined(device: Device, rank: Rank) -> Iterator[None]:
    """Connected to the other ranks. Several jobs in a row may share one connection."""
    connects = rank.world_size > 1 and not dist.is_initialized()
    if connects:
        join_job(device, rank.url, rank.rank, rank.world_size, rank.local_size)
    yield
    if connects:
        on_main(lambda: None)  # rank 0 hosts the store, and is the last to finish writing
        dist.destroy_process_group()


@contextlib.contextmanager
def _explain_batch_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:  # memory.py has taken those of the steps
        raise out_of_memory(error, f"That was outside the network's step. {SMALLER}") from error
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "BatchNorm needs more than one image at a time at this image size. Raise "
            "dataloader.train.total_batch_size, or lower train.accumulate."
        ) from error


def _quiet_about_full_disk(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard writes in a thread. Our own next write reports the full disk properly."""
    if getattr(failure.exc_value, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        threading.__excepthook__(failure)


def _log_start(job: Job, rank: Rank) -> None:
    logger.debug(f"classifiers {__version__}: {shlex.join(map(hide_credentials, sys.argv))}")
    if rank.rank == 0:
        try:
            logger.debug(f"Environment:\n{collect_env_info()}")
        except Exception as error:  # it probes compilers and drivers, and must not end a run
            logger.debug(f"Environment: torch {torch.__version__}; no more is known ({error})")
        logger.debug(f"Config:\n{job.config_text}")
    where = [str(job.device), str(job.precision), *(["IPEX"] if job.use_ipex else [])]
    if rank.world_size > 1:
        kind = "CPU processes" if job.device == CPU else "processes"
        where.append(f"{rank.world_size} {kind} over {job.device.backend}")
        if job.options.device == "auto" and job.device == CPU:
            where[-1] += " (no accelerator was found)"
    logger.info(f"Device:     {', '.join(where)}")
    if rank.local_rank == 0 and job.options.device != "cpu":
        effect = " This job runs on the CPU, which is far slower." if job.device == CPU else ""
        for problem in unusable_hardware():
            logger.warning(problem + effect)
