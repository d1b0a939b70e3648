"""Checks of the training step, against a plain PyTorch loop on the CPU in float64."""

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
from classifiers.doctor.samples import CLASSES, distance, small_model
from classifiers.doctor.site import Site
from classifiers.engine.train import build_trainer
from classifiers.errors import UserError, require
from classifiers.modeling.classification_net import IMAGENET_MEAN, IMAGENET_STD

_STEPS, _BATCH = 3, 16
# float32 may be TF32, which has float16's digits.
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.02, torch.bfloat16: 0.1}
_OPTIMIZERS: dict[Any, dict[str, float]] = {
    torch.optim.SGD: dict(lr=0.1, momentum=0.9, weight_decay=0.01),
    torch.optim.AdamW: dict(lr=0.01, eps=0.01),  # a small eps would magnify rounding
}
_ALONE = "there is one process; --num-gpus 2 or more checks this"


def step(site: Site) -> Outcome:
    device = site.device()
    errors, absent = {}, []
    for name in ("float32", "bfloat16", "float16"):
        try:
            precision = _precision(device, name)
            errors[precision] = max(_error(precision, kind)[0] for kind in _OPTIMIZERS)
        except (UserError, RuntimeError) as error:
            # oneDNN refuses the short types on some CPUs, which do not train in them by default.
            if name == "float32" or (device.is_gpu and isinstance(error, RuntimeError)):
                raise
            absent.append(f"\n{name} is left out: {str(error).splitlines()[0]}")
    found = ", ".join(_in_words(error, precision) for precision, error in errors.items())
    return verdict(
        all(error <= _TOLERANCES[precision.dtype] for precision, error in errors.items()),
        f"SGD and AdamW differ from the CPU's by {found}{''.join(absent)}",
        **{str(precision): error for precision, error in errors.items()},
    )


def _precision(device: Device, name: str) -> Precision:
    is_absent = name == "bfloat16" and device.is_gpu and not has_native_bf16(device)
    require(not is_absent, "this device does not have it")
    return Precision(device) if name == "float32" else choose_precision(device, True, name)


def compiled(site: Site) -> Outcome:
    device = site.device()
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if device.is_gpu and not importlib.util.find_spec("triton"):
        return Outcome(SKIPPED, "train.compile needs Triton, which is not installed")
    if not shutil.which(compiler):
        return Outcome(SKIPPED, f"train.compile needs a compiler, and {compiler} is not found")
    precision = choose_precision(device, None)
    error, model = _error(precision, compile=True)
    if not model.get_submodule("model").was_compiled:
        return verdict(False, "train.compile had no effect. Is TORCHDYNAMO_DISABLE set?")
    summary = f"compiled steps differ from the CPU's by {_in_words(error, precision)}"
    return verdict(error <= _TOLERANCES[precision.dtype], summary, error=error)


def collectives(site: Site) -> Outcome:
    if site.world_size == 1:
        return Outcome(SKIPPED, _ALONE)
    device, ranks = site.join(), range(site.world_size)
    group, wrong = group_for(device.backend), set()
    for size in (1, 1 << 20):  # large messages go another way
        parts = [(torch.arange(size) % 251 + 1.0) * (rank + 1) for rank in ranks]
        total, first, own = (parts[site.rank].clone().to(device.torch) for _ in range(3))
        gathered = [torch.zeros_like(own) for _ in ranks]
        dist.all_reduce(total, group=group)
        dist.broadcast(first, 0, group=group)
        dist.all_gather(gathered, own, group=group)
        for name, ours, expected in (
            ("all_reduce", total, torch.stack(parts).sum(0)),
            ("broadcast", first, parts[0]),
            ("all_gather", torch.cat(gathered), torch.cat(parts)),
        ):
            if not torch.equal(ours.cpu(), expected):
                wrong.add(name)
    if gather_all(site.rank) != list(ranks):
        wrong.add("the hosts' exchange")
    found = "all_reduce, broadcast and all_gather are exact"
    found = f"wrong results from {', '.join(sorted(wrong))}" if wrong else found
    return verdict(not wrong, f"{found}, over {device.backend}")


def gradients(site: Site) -> Outcome:
    if site.world_size == 1:
        return Outcome(SKIPPED, _ALONE)
    return _together(site, "steps on all ranks")


def sync_bn(site: Site) -> Outcome:
    if not site.device().is_gpu:
        return Outcome(SKIPPED, "train.sync_bn needs GPUs")
    if site.world_size == 1:
        return Outcome(SKIPPED, _ALONE)
    return _together(site, "steps with train.sync_bn", sync_bn=True)


def _together(site: Site, what: str, **options: bool) -> Outcome:
    precision = choose_precision(site.join(), None)
    error, model = _error(precision, torch.optim.SGD, site.rank, site.world_size, **options)
    weights = [parameter.detach().cpu().tolist() for parameter in model.parameters()]
    alike = all(other == weights for other in gather_all(weights))
    summary = f"{what} differ from one CPU's by {_in_words(error, precision)}"
    summary += ", and end in the same weights" if alike else ", and the ranks' weights differ"
    return verdict(alike and error <= _TOLERANCES[precision.dtype], summary, error=error)


def _in_words(error: float, precision: Precision) -> str:
    limit = _TOLERANCES[precision.dtype]
    return f"{error:.2%} in {precision}" + (f" (the limit is {limit:.0%})" if error > limit else "")


def _batch(number: int, rank: int) -> Batch:
    """Each rank's have a brightness of their own, so that BatchNorm's statistics differ."""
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
    """The largest error in how a tensor of the model changes, and the trained model.

    Args:
        options: keys of `train`.
    """
    train, config = default_train(), LazyCall(optimizer)(**_OPTIMIZERS[optimizer])
    train.update(options)
    batches = (_batch(number, rank).to(precision.device) for number in range(_STEPS))
    model = small_model()
    trainer, _ = build_trainer(model, batches, config, train, precision, use_ipex=False)
    with trainer.reading():
        for _ in range(_STEPS):
            trainer.run_step()
    ours = {key: value.cpu() for key, value in trainer.net.state_dict().items()}
    start = small_model().state_dict()
    expected = _plain_loop(optimizer, rank, world_size, train.sync_bn).state_dict(prefix="model.")
    error = max(
        distance(ours[key], value, start[key])
        for key, value in expected.items()
        if value.is_floating_point()
    )
    return error, trainer.net


def _plain_loop(kind: Any, rank: int, world_size: int, sync_bn: bool) -> nn.Module:
    """Does the work of all ranks, and keeps the BatchNorm statistics of this one."""
    network = small_model().model.double()
    optimizer = kind(network.parameters(), **_OPTIMIZERS[kind])
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], dtype=torch.float64).view(2, 3, 1, 1)
    for number in range(_STEPS):
        parts: list[Any] = [_batch(number, other) for other in range(world_size)]
        if sync_bn:
            parts, rank = [[torch.cat(tensors) for tensors in zip(*parts)]], 0
        optimizer.zero_grad()
        for other, (images, labels) in enumerate(parts):
            spare = {} if other == rank else {k: v.clone() for k, v in network.named_buffers()}
            logits = torch.func.functional_call(network, spare, (images / 255 - mean) / std)
            (F.cross_entropy(logits, labels) / len(parts)).backward()
        optimizer.step()
    return network
