"""Each check passes as things are, and notices when what it checks is broken."""

import os
import shutil
import sys
import types

import pytest
import torch
import torch.distributed as dist

from classifiers.data import Batch
from classifiers.data.images import jpeg, render
from classifiers.data.loading import gpu_pipeline, loader
from classifiers.device import Device, Precision, hardware
from classifiers.doctor import samples, speed, steps
from classifiers.doctor.checks import CHECKS
from classifiers.doctor.context import CheckContext
from classifiers.doctor.worker import run_check
from classifiers.engine import train
from classifiers.engine.launch.signals import StopRequest
from classifiers.runtime import cores
from classifiers.tasks import SingleLabel
from tests.helpers import write


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return samples.photos(CheckContext(tmp_path_factory.mktemp("doctor")))


@pytest.fixture
def check(photos, tmp_path, monkeypatch):
    """Runs a check as rank 0. Any other ranks are only claimed, and never answer."""
    (tmp_path / "photos").symlink_to(photos)
    monkeypatch.setattr(CheckContext, "join", CheckContext.device)

    def check(name, status, device="cpu", world_size=1):
        (function,) = (check.function for check in CHECKS if check.name == name)
        outcome = run_check(function, CheckContext(tmp_path, device, world_size=world_size))
        assert outcome.status == status, outcome
        return f"{outcome.summary} {outcome.fix}"

    return check


def test_packages(check, monkeypatch, tmp_path):
    assert f"torch {torch.__version__}" in check("packages", "ok")
    monkeypatch.setitem(sys.modules, "detectron2", None)
    monkeypatch.delitem(sys.modules, "timm")
    monkeypatch.syspath_prepend(write(tmp_path / "timm.py", "raise OSError('no libfoo')").parent)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    assert check("packages", "failed").strip().splitlines() == [
        "not installed: detectron2",
        "timm does not import: OSError: no libfoo",
        "torch 2.7.1 is older than 2.8",
    ]


def test_hardware_and_devices(check, monkeypatch):
    monkeypatch.setattr("classifiers.device.runtime.count_devices", lambda kind: 0)
    monkeypatch.setattr(hardware, "unusable_hardware", lambda: [])
    check("hardware", "ok", "auto")
    monkeypatch.setattr(hardware, "unusable_hardware", lambda: ["Install the driver."])
    assert "Install the driver." in check("hardware", "failed", "auto")
    check("hardware", "skipped")
    assert "2 x cpu" in check("devices", "ok", world_size=2)
    assert "No cuda device" in check("devices", "failed", "cuda")


def test_the_hosts_shortcomings_are_warnings_with_a_fix(check, monkeypatch):
    for amount, status in ((8, "ok"), (0, "warning")):
        monkeypatch.setattr(jpeg, "library", lambda n=amount: n or None)
        monkeypatch.setattr(render, "kernel", amount or None)
        monkeypatch.setattr(cores, "usable_cores", lambda n=amount: n or 1)
        usage = types.SimpleNamespace(free=amount << 30)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
        fixes = {"libjpeg-turbo": "conda", "extension": "pip", "cores": "--cpus"}
        fixes |= {"shared-memory": "--shm-size"} if os.path.isdir("/dev/shm") else {}
        for name, fix in fixes.items():
            assert (fix in check(name, status, world_size=2)) == (status == "warning")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_step_notices_one_wrong_gradient_in_one_precision(check, monkeypatch, dtype):
    def build(model, batches, optimizer, options, precision, **more):
        if precision.dtype == dtype:
            model.model[1].weight.register_hook(lambda gradient: 1.3 * gradient)
        return train.build_trainer(model, batches, optimizer, options, precision, **more)

    monkeypatch.setattr(steps, "build_trainer", build)
    found = check("step", "failed")
    assert found.count("the limit") == 1 and f"{Precision(None, dtype)} (the limit" in found


def test_compile(check, monkeypatch):
    def compile(device, network):
        network.compile(backend="eager")

    def compile_wrongly(device, network):
        network.register_forward_hook(lambda module, *_: setattr(module, "was_compiled", True))
        network[2] = torch.nn.ReLU()

    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(Device, "compile", compile)
    check("compile", "ok")
    monkeypatch.setattr(Device, "compile", compile_wrongly)
    assert "the limit" in check("compile", "failed")
    monkeypatch.setattr(Device, "compile", lambda *_: None)
    assert "no effect" in check("compile", "failed")
    monkeypatch.setenv("CXX", "no-compiler")
    assert "no-compiler is not found" in check("compile", "skipped")


def test_copies_notices_reused_memory(check, monkeypatch):
    check("copies", "skipped")
    gpu = type("Gpu", (Device,), {"is_gpu": True, "upload": lambda _, tensor: tensor})
    monkeypatch.setattr(CheckContext, "device", lambda _: gpu(torch.device("cpu")))
    monkeypatch.setattr(loader, "BufferPool", lambda _, pool=loader.BufferPool: pool())
    monkeypatch.setattr("classifiers.doctor.loading._COPIES", 3)
    check("copies", "ok")
    first = {}
    gpu.upload = lambda _, tensor: first.setdefault(tensor.shape, tensor)
    assert "1 of 3" in check("copies", "failed")


def test_pixels(check, monkeypatch):
    check("pixels", "ok")
    decode, plan = gpu_pipeline.decode_jpeg, loader.plan_on_host
    monkeypatch.setattr(
        gpu_pipeline, "decode_jpeg", lambda *a, **k: [x.flip(0) for x in decode(*a, **k)]
    )
    assert "Leave dataloader.pipeline=cpu" in check("pixels", "failed")

    def never_mirrors(slots, transform, *rest):
        transform.flip = 0
        return plan(slots, transform, *rest)

    monkeypatch.setattr(gpu_pipeline, "decode_jpeg", decode)
    monkeypatch.setattr(loader, "plan_on_host", never_mirrors)
    assert "Leave" not in check("pixels", "failed")


def test_collectives_that_move_nothing(check, monkeypatch):
    check("collectives", "skipped")
    monkeypatch.setattr(steps, "group_for", lambda _: None)
    for name in ("all_reduce", "broadcast", "all_gather"):
        monkeypatch.setattr(dist, name, lambda *_, **__: None)
    found = check("collectives", "failed", world_size=2)
    assert "wrong results from all_gather, all_reduce, the hosts' exchange" in found


def test_gradients_that_are_not_averaged(check):
    assert "the limit" in check("gradients", "failed", world_size=2)


def test_sync_bn(check, monkeypatch):
    """One process stands for two: on both batches at once, or on each in turn."""

    def build(model, batches, optimizer, options, *rest, **more):
        pairs = (zip(steps._batch(number, 0), steps._batch(number, 1)) for number in range(3))
        batches, options.accumulate = [Batch(map(torch.cat, pair)) for pair in pairs], parts
        return train.build_trainer(model, batches, optimizer, options, *rest, **more)

    assert "needs GPUs" in check("sync-bn", "skipped", world_size=2)
    monkeypatch.setattr(CheckContext, "device", lambda _: types.SimpleNamespace(is_gpu=True))
    monkeypatch.setattr(CheckContext, "join", lambda _: Device(torch.device("cpu")))
    monkeypatch.setattr(steps, "build_trainer", build)
    parts = 1
    check("sync-bn", "ok", world_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "gather_all", lambda weights: [weights, weights[::-1]])
        assert "the ranks' weights differ" in check("sync-bn", "failed", world_size=2)
    parts = 2
    assert "the limit" in check("sync-bn", "failed", world_size=2)


def test_evaluation(check, monkeypatch):
    check("evaluation", "ok")
    measure, plan = SingleLabel.measure, loader.evaluation_steps
    with monkeypatch.context() as patch:
        patch.setattr(
            SingleLabel, "measure", lambda task, z, *more: measure(task, z.roll(1, 0), *more)
        )
        assert "losses within" in check("evaluation", "failed")
    monkeypatch.setattr(loader, "evaluation_steps", lambda *a: plan(*a)[:-1])
    assert "it scored" in check("evaluation", "failed")


def test_resume_notices_lost_momentum(check, monkeypatch):
    monkeypatch.setattr(train, "restore_optimizer", lambda *_: None)
    assert "differs by" in check("resume", "failed")


def test_resume_notices_a_lost_signal(check, monkeypatch):
    monkeypatch.setattr(StopRequest, "__call__", lambda *_: None)
    assert "did not stop" in check("resume", "failed")


def test_the_settings_that_follow_from_the_rates():
    assert "num_workers=4 would keep up" in speed.advise(8, ceiling=1000, loader=2500).summary
    short = speed.advise(4, ceiling=3000, loader=1500, gpu_pipeline=1000)
    assert short.status == "warning" and "num_workers=10" in short.fix and "=gpu" not in short.fix
    assert "pipeline=gpu" in speed.advise(4, ceiling=3000, loader=1500, gpu_pipeline=4000).fix
