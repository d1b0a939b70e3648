"""Checks the training step against a plain PyTorch loop that runs on the CPU in float64."""

import importlib.util
import os
import shutil
import sys
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import LazyCall
from torch import nn
from torch.nn import functional as F

from classifiers.config import default_train
from classifiers.data import Batch
from classifiers.device import Device, Precision, choose_precision
from classifiers.device.distributed import gather_all, group_for
from classifiers.device.precision import has_native_bf16
from classifiers.doctor.checks import SKIPPED, Outcome, verdict
from classifiers.doctor.context import CheckContext
from classifiers.doctor.samples import CLASSES, distance, small_model
from classifiers.engine.train import build_trainer
from classifiers.modeling.classification_net import IMAGENET_MEAN, IMAGENET_STD
from classifiers.utils.errors import UserError, require

_STEPS, _BATCH = 3, 16
# float32 may be computed as TF32, which is only as precise as float16.
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.02, torch.bfloat16: 0.1}
_OPTIMIZERS: dict[Any, dict[str, float]] = {
    torch.optim.SGD: dict(lr=0.1, momentum=0.9, weight_decay=0.01),
    torch.optim.AdamW: dict(lr=0.01, eps=0.01),  # a small eps would magnify rounding
}
_SINGLE_PROCESS = "there is one process; --num-gpus 2 or more checks this"


def step(context: CheckContext) -> Outcome:
    """Checks a few steps of SGD and AdamW in each precision that the device supports."""
    device = context.device()
    errors, omissions = {}, []
    for name in ("float32", "bfloat16", "float16"):
        try:
            precision = _precision(device, name)
            errors[precision] = max(_error(precision, kind)[0] for kind in _OPTIMIZERS)
        except (UserError, RuntimeError) as error:
            # On some CPUs, oneDNN rejects 16-bit types. That is no failure, because those CPUs
            # train in float32 by default.
            if name == "float32" or (device.is_gpu and isinstance(error, RuntimeError)):
                raise
            omissions.append(f"\n{name} is left out: {str(error).splitlines()[0]}")
    differences = ", ".join(
        _describe_error(error, precision) for precision, error in errors.items()
    )
    return verdict(
        all(error <= _TOLERANCES[precision.dtype] for precision, error in errors.items()),
        f"SGD and AdamW differ from the CPU's by {differences}{''.join(omissions)}",
        **{str(precision): error for precision, error in errors.items()},
    )


def _precision(device: Device, name: str) -> Precision:
    is_absent = name == "bfloat16" and device.is_gpu and not has_native_bf16(device)
    require(not is_absent, "this device does not have it")
    return Precision(device) if name == "float32" else choose_precision(device, True, name)


def compiled(context: CheckContext) -> Outcome:
    """Checks a few steps with `train.compile`."""
    device = context.device()
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if device.is_gpu and not importlib.util.find_spec("triton"):
        return Outcome(SKIPPED, "train.compile needs Triton, which is not installed")
    if not shutil.which(compiler):
        return Outcome(SKIPPED, f"train.compile needs a compiler, and {compiler} is not found")
    precision = choose_precision(device, None)
    error, model = _error(precision, compile=True)
    if not model.get_submodule("model").was_compiled:
        return verdict(False, "train.compile had no effect. Is TORCHDYNAMO_DISABLE set?")
    summary = f"compiled steps differ from the CPU's by {_describe_error(error, precision)}"
    return verdict(error <= _TOLERANCES[precision.dtype], summary, error=error)


def collectives(context: CheckContext) -> Outcome:
    """Checks that all_reduce, broadcast and all_gather give exact results."""
    if context.world_size == 1:
        return Outcome(SKIPPED, _SINGLE_PROCESS)
    device, ranks = context.join(), range(context.world_size)
    group, failed_operations = group_for(device.backend), set()
    for size in (1, 1 << 20):  # large messages take a different code path
        parts = [(torch.arange(size) % 251 + 1.0) * (rank + 1) for rank in ranks]
        total, first, local = (parts[context.rank].clone().to(device.torch) for _ in range(3))
        gathered = [torch.zeros_like(local) for _ in ranks]
        dist.all_reduce(total, group=group)
        dist.broadcast(first, 0, group=group)
        dist.all_gather(gathered, local, group=group)
        for name, actual, expected in (
            ("all_reduce", total, torch.stack(parts).sum(0)),
            ("broadcast", first, parts[0]),
            ("all_gather", torch.cat(gathered), torch.cat(parts)),
        ):
            if not torch.equal(actual.cpu(), expected):
                failed_operations.add(name)
    if gather_all(context.rank) != list(ranks):
        failed_operations.add("the hosts' exchange")
    summary = "all_reduce, broadcast and all_gather are exact"
    if failed_operations:
        summary = f"wrong results from {', '.join(sorted(failed_operations))}"
    return verdict(not failed_operations, f"{summary}, over {device.backend}")


def gradients(context: CheckContext) -> Outcome:
    """Checks that training on all ranks averages their gradients correctly."""
    if context.world_size == 1:
        return Outcome(SKIPPED, _SINGLE_PROCESS)
    return _check_all_ranks(context, "steps on all ranks")


def sync_bn(context: CheckContext) -> Outcome:
    """Checks training on all ranks with `train.sync_bn`."""
    if not context.device().is_gpu:
        return Outcome(SKIPPED, "train.sync_bn needs GPUs")
    if context.world_size == 1:
        return Outcome(SKIPPED, _SINGLE_PROCESS)
    return _check_all_ranks(context, "steps with train.sync_bn", sync_bn=True)


def _check_all_ranks(context: CheckContext, subject: str, **options: bool) -> Outcome:
    precision = choose_precision(context.join(), None)
    error, model = _error(precision, torch.optim.SGD, context.rank, context.world_size, **options)
    weights = [parameter.detach().cpu().tolist() for parameter in model.parameters()]
    ranks_agree = all(other == weights for other in gather_all(weights))
    summary = f"{subject} differ from one CPU's by {_describe_error(error, precision)}"
    summary += ", and end in the same weights" if ranks_agree else ", and the ranks' weights differ"
    return verdict(ranks_agree and error <= _TOLERANCES[precision.dtype], summary, error=error)


def _describe_error(error: float, precision: Precision) -> str:
    limit = _TOLERANCES[precision.dtype]
    return f"{error:.2%} in {precision}" + (f" (the limit is {limit:.0%})" if error > limit else "")


def _batch(number: int, rank: int) -> Batch:
    """Makes a batch whose brightness depends on the rank, so that BatchNorm's statistics differ."""
    generator = torch.Generator().manual_seed(1000 * number + rank)
    colours = torch.randint(96, (_BATCH, 3, 1, 1), generator=generator) + 64 * (rank % 2)
    images = colours + torch.randint(96, (_BATCH, 3, 16, 16), generator=generator)
    return Batch((images.to(torch.uint8), colours.flatten(1).argmax(1) % CLASSES))


def _error(
    precision: Precision,
    optimizer: Any = torch.optim.SGD,
    rank: int = 0,
    world_size: int = 1,
    **options: bool,
) -> tuple[float, nn.Module]:
    """Trains the small model for a few steps, and compares it with `_plain_loop`.

    `options` override keys of the config's `train` section.

    Returns:
        The largest relative error in the change of any tensor, and the trained model.
    """
    train, config = default_train(), LazyCall(optimizer)(**_OPTIMIZERS[optimizer])
    train.update(options)
    batches = (_batch(number, rank).to(precision.device) for number in range(_STEPS))
    model = small_model()
    trainer, _ = build_trainer(model, batches, config, train, precision, use_ipex=False)
    with trainer.reading():
        for _ in range(_STEPS):
            trainer.run_step()
    actual = {key: value.cpu() for key, value in trainer.net.state_dict().items()}
    start = small_model().state_dict()
    expected = _plain_loop(optimizer, rank, world_size, train.sync_bn).state_dict(prefix="model.")
    error = max(
        distance(actual[key], value, start[key])
        for key, value in expected.items()
        if value.is_floating_point()
    )
    return error, trainer.net


def _plain_loop(optimizer_class: Any, rank: int, world_size: int, sync_bn: bool) -> nn.Module:
    """Trains on the batches of all ranks, keeping only this rank's BatchNorm statistics."""
    network = small_model().model.double()
    optimizer = optimizer_class(network.parameters(), **_OPTIMIZERS[optimizer_class])
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], dtype=torch.float64).view(2, 3, 1, 1)
    for number in range(_STEPS):
        parts: list[Any] = [_batch(number, batch_rank) for batch_rank in range(world_size)]
        if sync_bn:
            parts, rank = [[torch.cat(tensors) for tensors in zip(*parts)]], 0
        optimizer.zero_grad()
        for batch_rank, (images, labels) in enumerate(parts):
            scratch_buffers = (
                {} if batch_rank == rank else {k: v.clone() for k, v in network.named_buffers()}
            )
            logits = torch.func.functional_call(
                network, scratch_buffers, (images / 255 - mean) / std
            )
            (F.cross_entropy(logits, labels) / len(parts)).backward()
        optimizer.step()
    return network
