"""The training loop and its step: forward pass, backward pass and optimizer update."""

import contextlib
import math
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import torch
from detectron2.engine import HookBase, TrainerBase
from detectron2.utils import comm
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from classifiers.data import Batch
from classifiers.data.loading.sampler import scramble
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.device.allocator import reusing_memory
from classifiers.device.distributed import gather_all
from classifiers.utils.errors import UserError, require

_STEP_STREAM = 4  # follows the sampler's random streams
_MAX_UNCHECKED_STEPS = 1000
_DIVERGED = "Earlier checkpoints are whole. Lower optimizer.lr or set train.clip_grad_norm."


class EndRun(BaseException):
    """Leaves the loop early and successfully."""


@dataclass
class Meter:
    """Counts the steps, images and seconds of this job, without evaluation and saving."""

    steps: int = 0
    images: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0

    def __sub__(self, other: "Meter") -> "Meter":
        return Meter(*(a - b for a, b in zip(astuple(self), astuple(other))))


class Trainer(TrainerBase):
    """Like detectron2's `AMPTrainer`, but for any device, and it does not synchronize each step.

    Attributes:
        net: the model without its DDP wrapper.
        batch: the batch of the step that is in progress or has failed.
        skips_step: a hook sets it before a step whose batch is to be passed over.
    """

    max_iter: int
    skips_step = False

    def __init__(
        self,
        model: nn.Module,
        data_loader: Any,
        optimizer: torch.optim.Optimizer,
        precision: Precision,
        seed: int,
        accumulate: int = 1,
        clip_grad_norm: float | None = None,
    ) -> None:
        super().__init__()
        self.model, self.data_loader, self.optimizer = model.train(), data_loader, optimizer
        self.net = model.module if isinstance(model, DistributedDataParallel) else model
        self.precision, self.grad_scaler, self.seed = precision, precision.scaler(), seed
        self.accumulate, self.clip_grad_norm = accumulate, clip_grad_norm
        self.split = Split(data_loader)
        self.batch: Any = None
        self._repeat_hooks = False
        self.lr, self.meter = 0.0, Meter()
        self._batches: Iterator[Any] = iter(())
        self._unchecked: list[dict[str, torch.Tensor]] = []
        self._sums: dict[str, float] = {}
        self._count = 0
        self._infinite_by_design = self._non_finite()  # such as attention masks

    @property
    def is_last(self) -> bool:
        """Whether the run ends with this step. A hook may set it, which lowers `max_iter`."""
        return self.iter + 1 >= self.max_iter

    @is_last.setter
    def is_last(self, value: bool) -> None:
        self.max_iter = self.iter + 1 if value else self.max_iter

    def train(self, start_iter: int, max_iter: int, repeat_hooks: bool = False) -> None:
        """Runs the steps from `start_iter` up to `max_iter`.

        Args:
            repeat_hooks: first run `after_step` for the previous step, where it did not finish.
        """
        self._repeat_hooks = repeat_hooks
        self.split.seek(start_iter, max_iter)
        with self.reading(), contextlib.suppress(EndRun):
            super().train(start_iter, max_iter)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Starts reading batches. The loader's workers stop when the block ends."""
        with (
            reusing_memory(self.precision.device),
            contextlib.closing(self._cycle()) as self._batches,
        ):
            yield

    def before_train(self) -> None:
        super().before_train()
        if self._repeat_hooks:
            self.iter = self.storage.iter = self.start_iter - 1
            self.after_step()

    def after_step(self) -> None:
        super().after_step()
        if self.is_last:
            self.iter += 1  # how detectron2 tells `after_train` of success
            raise EndRun

    def _cycle(self) -> Generator[Any, None, None]:
        while True:
            empty = True
            for data in self.data_loader:
                empty = False
                yield data
            require(
                not empty,
                f"dataloader.train has no batches left at iteration {self.iter}. "
                "Lower train.max_iter, or make it an iterable that can start again.",
            )

    def run_step(self) -> None:
        # Seeding each step makes dropout and mixup repeatable, with no generator state to save.
        seed = scramble(self.seed, _STEP_STREAM, self.iter, comm.get_rank())
        self.precision.device.seed(int(seed[0]))
        start = time.perf_counter()
        data = self.batch = next(self._batches)
        self.meter.data_seconds += time.perf_counter() - start
        if self.skips_step:
            self.batch = None
            return

        self.optimizer.zero_grad()
        totals: dict[str, Any] = {}
        parts = _split(data, self.accumulate)
        for number, (part, share) in enumerate(parts, 1):
            skips_sync = number < len(parts) and isinstance(self.model, DistributedDataParallel)
            with self.model.no_sync() if skips_sync else contextlib.nullcontext():  # type: ignore[operator]
                with self.precision.autocast():
                    losses = self.model(part)
                if isinstance(losses, Mapping):
                    losses = {**losses, "total_loss": sum(losses.values())}
                else:
                    losses = {"total_loss": losses}
                self.grad_scaler.scale(losses["total_loss"] * share).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach().float().reshape(()) * share

        if self.clip_grad_norm:
            self.grad_scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), self.clip_grad_norm)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        self.lr = float(max(group["lr"] for group in self.optimizer.param_groups))
        self._unchecked.append(totals)
        self.batch = None
        self.meter.steps += 1
        self.meter.images += batch_size_of(data) * comm.get_world_size()
        self.meter.seconds += time.perf_counter() - start
        if len(self._unchecked) >= _MAX_UNCHECKED_STEPS:
            self.check_losses()

    def check_losses(self) -> None:
        """Waits for the device and reads the losses since the last call. All ranks must call it."""
        steps, self._unchecked = self._unchecked, []
        if not steps:
            return
        start = time.perf_counter()
        values = iter(torch.stack([loss for step in steps for loss in step.values()]).tolist())
        self.meter.seconds += time.perf_counter() - start  # the device catching up
        ranks = gather_all([{name: next(values) for name in step} for step in steps])
        for iteration, losses in enumerate(zip(*ranks), self.iter + 1 - len(steps)):
            for name in losses[0]:
                mean = sum(rank.get(name, 0.0) for rank in losses) / len(ranks)
                require(
                    math.isfinite(mean),
                    f"Training diverged: {name} is {mean} at iteration {iteration}. {_DIVERGED}",
                )
                self._sums[name] = self._sums.get(name, 0.0) + mean
            self._count += 1

    def take_losses(self) -> dict[str, float]:
        """The mean of each loss since the last call, over the steps and the ranks."""
        self.check_losses()
        means = {name: total / self._count for name, total in self._sums.items()}
        self._sums, self._count = {}, 0
        return means

    def _non_finite(self) -> set[str]:
        tensors = {k: v for k, v in self.net.state_dict().items() if torch.is_tensor(v)}
        for number, state in enumerate(self.optimizer.state.values()):
            state_tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
            tensors |= {
                f"the optimizer's {key} {number}": value for key, value in state_tensors.items()
            }
        return {name for name, tensor in tensors.items() if not tensor.isfinite().all()}

    def check_weights(self) -> None:
        """Raises if a weight is NaN or infinite. That happens a step before the loss shows it."""
        if broken := sorted(self._non_finite() - self._infinite_by_design):
            raise UserError(
                f"Training diverged: {broken[0]} is not finite (NaN or infinite) after iteration "
                f"{self.iter}. {_DIVERGED}"
            )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "optimizer": self.optimizer.state_dict(),
            "grad_scaler": self.grad_scaler.state_dict(),
            "unlogged": {"sums": self._sums, "count": self._count, "lr": self.lr},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads all state but the optimizer's, which must be loaded before IPEX wraps it."""
        registered = {type(hook).__qualname__ for hook in self._hooks}
        hooks = {
            name: value for name, value in state.get("hooks", {}).items() if name in registered
        }
        super().load_state_dict(state | {"hooks": hooks})
        if state["grad_scaler"]:
            self.grad_scaler.load_state_dict(state["grad_scaler"])
        unlogged = state["unlogged"]
        self._sums, self._count, self.lr = unlogged["sums"], unlogged["count"], unlogged["lr"]


class Hook(HookBase):
    """detectron2's `HookBase`, with `trainer` typed as our `Trainer`."""

    trainer: Trainer


def batch_size_of(data: Any) -> int:
    """Counts the images in a batch: a pair, a dict of tensors, or detectron2's list of dicts."""
    items = list(data.values()) if isinstance(data, Mapping) else data
    if not isinstance(items, list | tuple) or not items:
        return 0
    return len(items[0]) if torch.is_tensor(items[0]) and items[0].dim() else len(items)


def is_pair(data: Any) -> bool:
    return isinstance(data, list | tuple) and all(map(torch.is_tensor, data))


def _split(data: Any, count: int) -> list[tuple[Any, float]]:
    """Up to `count` parts of a batch, each with its share of the images."""
    if count == 1:
        return [(data, 1.0)]
    require(
        is_pair(data),
        "train.accumulate needs batches that are (images, labels) pairs of tensors.",
    )
    batch, size = data if isinstance(data, Batch) else Batch(data), len(data[0])
    spans = [(size * part // count, size * (part + 1) // count) for part in range(count)]
    return [(batch.part(start, end), (end - start) / size) for start, end in spans if end > start]
