"""Sets up a training or evaluation job: its config, device, process group, folder and log."""

import contextlib
import errno
import logging
import math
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
from classifiers.checkpoint import ModelCard, RunRecord
from classifiers.config import TrainOptions, dump_config, load_config, read_options
from classifiers.config.nodes import walk
from classifiers.config.overrides import Overrides
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.device import CPU, Device, Precision, choose_precision, select_device
from classifiers.device.distributed import join_job, on_main
from classifiers.device.hardware import require_no_unusable_hardware, unusable_hardware
from classifiers.device.ipex import wants_ipex
from classifiers.engine.earlier_config import upgrade_reading
from classifiers.engine.folder import RunFolder, record_log
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.launch.signals import StopRequest, guard_forked_workers
from classifiers.engine.memory import SMALLER, out_of_memory
from classifiers.outputs import Place, has_content
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.errors import UserError
from classifiers.utils.files import explain_write_errors
from classifiers.utils.logs import log_to_file
from classifiers.utils.sizes import shape_of

logger = logging.getLogger(__name__)
_MIN_BFLOAT16_PIXELS = 96 * 96


@dataclass
class Job:
    """The context of `do_train` and `do_test`. Lower layers get plain arguments instead."""

    cfg: DictConfig  # as the user gave it, before it is resolved
    config_text: str  # the same config as YAML, for config.yaml
    options: TrainOptions
    device: Device
    precision: Precision
    use_ipex: bool
    folder: RunFolder
    stop: StopRequest = field(default_factory=StopRequest)
    config_file: str | None = None
    opener: DatasetOpener | None = None  # set if the caller has already opened the datasets

    @property
    def test_precision(self) -> Precision:
        """Evaluation uses float32, as `Predictor` does, unless the config enables AMP or IPEX."""
        wants_amp = self.options.amp.enabled or self.use_ipex
        return self.precision if wants_amp else Precision(self.device)

    def feature_precision(self, card: ModelCard) -> Precision:
        """The precision of the training images' features, which no score is computed from."""
        if self._may_use_bfloat16(card):
            return choose_precision(self.device, None, "bfloat16")  # where it is fast
        return self.test_precision

    def training_precision(self, card: ModelCard, earlier: RunRecord | None = None) -> Precision:
        """Like `precision`, but a CPU with bfloat16 instructions uses them where that pays.

        Args:
            earlier: the record of the run that is being resumed.
        """
        keeps_float32 = earlier is not None and earlier.old_behaviour.float32_on_cpu
        if self.device == CPU and not keeps_float32 and self._may_use_bfloat16(card):
            return choose_precision(self.device, None, "bfloat16")
        return self.precision

    def _may_use_bfloat16(self, card: ModelCard) -> bool:
        """A custom network may not work under autocast, and small images gain little from it."""
        is_open = self.options.amp.enabled is None and not self.use_ipex
        size = card.preprocessing.image_size
        is_large = bool(size and math.prod(shape_of(size)) >= _MIN_BFLOAT16_PIXELS)
        return is_open and is_large and card.network is not None


def read_config(file: Place | DictConfig, overrides: Overrides) -> DictConfig:
    """Loads a config as `load_config` does, but seeds any live network with `train.seed`."""
    cfg = load_config(file, overrides)
    seed = read_options(cfg.train).seed
    if seed is not None and any(isinstance(value, nn.Module) for _, value in walk(cfg)):
        CPU.seed(seed)  # a live network draws its weights as the file loads
        cfg = load_config(file, overrides)
    return cfg


def prepare_job(cfg: DictConfig, rank: Rank) -> Job:
    """Selects the device and the precision. It writes no file."""
    options = read_options(cfg.train)
    device = select_device(options.device, rank.local_rank, rank.local_size)
    if rank.world_size > 1 and options.device == "auto" and device == CPU:
        require_no_unusable_hardware()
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
    """Prepares a job, connects the ranks, locks the output folder and opens its log."""
    job = prepare_job(cfg, rank)
    job.config_file = config_file
    with guard_forked_workers(), joined(job.device, rank), contextlib.ExitStack() as stack:
        stack.callback(job.folder.unlock)
        on_main(job.folder.lock)
        on_main(lambda: job.folder.claim_log(overwrite))
        log = job.folder.path / (f"log.txt.rank{rank.rank}" if rank.rank else "log.txt")
        starts_log = rank.rank == 0 and not has_content(log)
        with explain_write_errors(log):
            log.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(log_to_file(log))
        if starts_log:
            record_log(log)  # while it is empty, in case the job is killed at once
        stack.callback(setattr, threading, "excepthook", threading.excepthook)
        threading.excepthook = _quiet_about_full_disk
        if upgrade_reading(cfg, config_file):
            job.config_text = dump_config(cfg)
        _log_start(job, rank)
        if starts_log:
            record_log(log)
        with _explain_batch_errors():
            yield job


@contextlib.contextmanager
def joined(device: Device, rank: Rank) -> Iterator[None]:
    """Connects this rank to the others. Several jobs in a row may share one connection."""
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
    except torch.OutOfMemoryError as error:  # memory.py handles those raised in a step
        raise out_of_memory(error, f"That was outside the network's step. {SMALLER}") from error
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "BatchNorm needs more than one image at a time at this image size. Raise "
            "dataloader.train.total_batch_size, or lower train.accumulate."
        ) from error


def _quiet_about_full_disk(failure: threading.ExceptHookArgs) -> None:
    """Hides a full disk's traceback in TensorBoard's thread. Our next write reports it clearly."""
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
