"""Sets up process groups and DDP, and exchanges Python values between the ranks.

Rank 0 does some work alone, such as a download, fitting a head or saving a checkpoint, and that may
take any time. So the exchanges here have no timeout, and end only if a rank dies. Averaging
gradients keeps PyTorch's timeout, so that a job with a stuck rank still ends. Call `wait_for_all`
between work on one rank and the next training step.
"""

import datetime
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from classifiers.device.network import choose_interface
from classifiers.device.runtime import Device
from classifiers.utils.errors import UserError

T = TypeVar("T")
_FOR_EVER = datetime.timedelta(days=365)
_groups: dict[tuple[Any, str], Any] = {}


def join_job(device: Device, url: str, rank: int, world_size: int, local_size: int) -> None:
    """Connects to the other ranks, and sets up what detectron2's `comm` expects."""
    try:
        store, _, _ = next(dist.rendezvous(url, rank, world_size))
    except dist.DistError as error:
        raise UserError(
            f"The job's processes could not meet at {url}: {str(error).splitlines()[0]}\n"
            "--dist-url must name machine 0 and a free port, the same on every machine."
        ) from error
    # torchrun keeps its store across restarts, with the addresses of the dead ranks in it.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    # detectron2's `comm` supports only NCCL and gloo, so XCCL gets a separate group later.
    backend = "nccl" if device.backend == "nccl" else "gloo"
    choose_interface(store, url, rank, world_size)
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        group_for("gloo")  # unlike the next group, it gives up if the ranks cannot connect
        sizes = gather_all(local_size)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():  # gloo's errors have no type of their own
            raise
        raise UserError(
            f"The job's processes met, but could not connect: {str(error).splitlines()[0]}\n"
            "On each machine, set GLOO_SOCKET_IFNAME to the network interface that reaches the "
            f"others (it is {os.environ.get('GLOO_SOCKET_IFNAME') or 'unset'} here; `ip address` "
            "lists them), and let the firewall pass every TCP port between them."
        ) from error
    first = 0
    while first < world_size:
        ranks = list(range(first, first + sizes[first]))
        group = dist.new_group(ranks)
        if rank in ranks:
            comm._LOCAL_PROCESS_GROUP = group
        first += len(ranks)


def group_for(backend: str) -> Any:
    """Returns a group of all ranks. Every rank must make the first call for each backend."""
    key = (dist.group.WORLD, backend)
    if key not in _groups:
        is_default = dist.get_backend() == backend
        _groups[key] = dist.group.WORLD if is_default else dist.new_group(backend=backend)
    return _groups[key]


def _group_without_timeout() -> Any:
    """Returns a gloo group of all ranks. The first call creates it, with the usual timeout."""
    if (key := (dist.group.WORLD, "without timeout")) not in _groups:
        _groups[key] = dist.new_group(backend="gloo", timeout=_FOR_EVER)
    return _groups[key]


def gather_all(value: T) -> list[T]:
    """Returns every rank's `value`, in rank order. Every rank must call this."""
    if comm.get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * comm.get_world_size()
    dist.all_gather_object(values, value, group=_group_without_timeout())
    return values


def on_main(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 only. Every rank returns its result or raises its `UserError`."""
    if comm.get_world_size() == 1:
        return function()
    group = _group_without_timeout()
    outcome: list[Any] = [None, None]
    if comm.is_main_process():
        try:
            outcome[0] = function()
        except UserError as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome, src=0, group=group)
    if outcome[1] is not None:
        raise UserError(outcome[1])
    return outcome[0]


def wait_for_all() -> None:
    """Waits for all ranks with no timeout. A signal or the death of a rank still ends the wait."""
    if comm.get_world_size() == 1:
        return
    start = time.monotonic()
    work = dist.all_reduce(torch.zeros(1), group=_group_without_timeout(), async_op=True)
    while not work.is_completed():  # Python handles no signal within `wait`
        time.sleep(min((time.monotonic() - start) / 10, 0.02))
    work.wait()


def start_maximum(*values: int) -> Callable[[], list[int]]:
    """Starts computing each value's maximum over the ranks, without blocking.

    Returns a function that waits for the maxima and returns them.
    """
    if comm.get_world_size() == 1:
        return lambda: list(values)
    tensor = torch.tensor(values)
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, _group_without_timeout(), async_op=True)

    def finish() -> list[int]:
        work.wait()
        return tensor.tolist()

    return finish


def copy_from_main(tensors: Iterable[torch.Tensor], device: Device) -> None:
    """Overwrites each rank's tensors with those of rank 0."""
    if comm.get_world_size() > 1:
        wait_for_all()
        for tensor in tensors:
            dist.broadcast(tensor.detach(), src=0, group=group_for(device.backend))


def synchronize_batch_norm(model: nn.Module, device: Device) -> nn.Module:
    if comm.get_world_size() == 1:
        return model
    from timm.layers import convert_sync_batchnorm  # keeps the activation of timm's BatchNormAct

    return convert_sync_batchnorm(model, group_for(device.backend))


def distribute(
    model: nn.Module, device: Device, fp16_compression: bool = False, **options: Any
) -> nn.Module:
    """Wraps `model` in DDP if there are several ranks. DDP is not asked to move the inputs."""
    if comm.get_world_size() == 1:
        return model
    group = group_for(device.backend)
    wrapped = DistributedDataParallel(model, process_group=group, **options)
    if fp16_compression:
        wrapped.register_comm_hook(group, fp16_compress_hook)
    elif device.kind == "cpu" and comm.get_world_size() > 2:
        wrapped.register_comm_hook(group, _average_in_rank_order)
    return wrapped


def _average_in_rank_order(
    group: Any, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP hook that averages the gradients by adding them in rank order.

    A ring all-reduce adds in an order that depends on the bucket layout, which DDP changes after
    its first step. With three or more ranks, a resumed run would then differ from an uninterrupted
    one in the last bit.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(group.size())]
    work = dist.all_gather(parts, bucket.buffer(), group, async_op=True)

    def average(done: torch.futures.Future[Any]) -> torch.Tensor:
        done.wait()
        return sum(parts[1:], parts[0]) / len(parts)

    return work.get_future().then(average)
