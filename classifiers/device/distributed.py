"""Process groups, and the exchanges between ranks that never touch the device."""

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
from classifiers.errors import UserError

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
    # `comm` knows only NCCL and gloo, so XCCL gets a group of its own.
    backend = "nccl" if device.backend == "nccl" else "gloo"
    choose_interface(store, url, rank, world_size)
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        sizes = gather_all(local_size)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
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
    """A group of all ranks. The first call for a backend must be made by all of them."""
    key = (dist.group.WORLD, backend)
    if key not in _groups:
        same = dist.get_backend() == backend
        _groups[key] = dist.group.WORLD if same else dist.new_group(backend=backend)
    return _groups[key]


def gather_all(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    if comm.get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * comm.get_world_size()
    dist.all_gather_object(values, value, group=group_for("gloo"))
    return values


def on_main(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0. Every rank gets its result, or its `UserError`."""
    if comm.get_world_size() == 1:
        return function()
    outcome: list[Any] = [None, None]
    if comm.is_main_process():
        try:
            outcome[0] = function()
        except UserError as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome, src=0, group=group_for("gloo"))
    if outcome[1] is not None:
        raise UserError(outcome[1])
    return outcome[0]


def wait_for_all() -> None:
    """A barrier with no timeout, which a signal or the death of a peer still ends.

    The first call makes a group, and so has the usual timeout.
    """
    if (key := (dist.group.WORLD, "patient")) not in _groups:
        _groups[key] = dist.new_group(backend="gloo", timeout=_FOR_EVER)
    work = dist.all_reduce(torch.zeros(1), group=_groups[key], async_op=True)
    while not work.is_completed():  # Python handles no signal within `wait`
        time.sleep(0.02)
    work.wait()


def start_maximum(*values: int) -> Callable[[], list[int]]:
    """Starts taking each value's maximum over the ranks. Returns the call that waits for it."""
    if comm.get_world_size() == 1:
        return lambda: list(values)
    tensor = torch.tensor(values)
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group_for("gloo"), async_op=True)

    def finish() -> list[int]:
        work.wait()
        return tensor.tolist()

    return finish


def copy_from_main(tensors: Iterable[torch.Tensor], device: Device) -> None:
    if comm.get_world_size() > 1:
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
    """Wraps `model` in DDP when there are several ranks. It moves its inputs itself."""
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
    """A ring adds in an order that depends on the bucket layout, which DDP changes after its first
    step. With three or more terms, that would change the last bit of a resumed run."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(group.size())]
    work = dist.all_gather(parts, bucket.buffer(), group, async_op=True)

    def average(done: torch.futures.Future[Any]) -> torch.Tensor:
        done.wait()
        return sum(parts[1:], parts[0]) / len(parts)

    return work.get_future().then(average)
