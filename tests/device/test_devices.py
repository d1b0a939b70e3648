"""Parametrised over the devices present, so the same tests run on a GPU."""

import functools
import inspect
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from classifiers.device import (
    CPU,
    Device,
    Precision,
    choose_precision,
    ipex,
    runtime,
    select_device,
)
from classifiers.utils.errors import UserError
from tests.engine.test_resume import EVERYTHING, stop
from tests.helpers import write
from tests.reference import on_training_pass, plain_loss

on_each_device = pytest.mark.parametrize("kind", runtime.available_kinds())


@on_each_device
def test_batches_arrive_on_the_device_unchanged(kind, digits):
    dataset, device = ImageDataset(digits, "train", TrainTransform(16)), select_device(kind)
    loader = build_data_loader(dataset, 8, 2, seed=0)
    loader.device = device
    for batch, expected in zip(list(islice(loader, 20)), build_data_loader(dataset, 8, 0, seed=0)):
        assert batch[0].device.type == (kind if device.is_gpu else "cpu")
        assert torch.equal(batch[0].cpu(), expected[0])


@on_each_device
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
def test_training_and_resuming_follow_fp32_on_the_cpu(kind, dtype, run):
    plain = ["model.model.dropout=0", "train.max_iter=16"]
    expected = run.sibling("cpu").train(*plain)
    arguments = [*plain, f"train.device={kind}", "train.channels_last=true"]
    arguments += ["train.amp.enabled=true", f"train.amp.dtype={dtype}"] if dtype else []
    outputs = []
    with on_training_pass(outputs.append):
        stop(run, *arguments, STOP_AT=5).train("--resume", *arguments)
    assert outputs[-1].device.type == kind
    assert outputs[-1].is_contiguous(memory_format=torch.channels_last)
    assert not dtype or outputs[-1].dtype == getattr(torch, dtype)
    assert [m["total_loss"] for m in run.metrics] == pytest.approx(
        [m["total_loss"] for m in expected.metrics], rel=0.03
    )
    assert {weight.device.type for weight in run.checkpoint()["model"].values()} == {"cpu"}


@on_each_device
def test_with_every_feature_the_scores_are_those_of_the_saved_weights(kind, run, digits):
    scores = run.train(f"train.device={kind}", "train.tf32=false", *EVERYTHING).scores
    for score, weights in (("loss", "model"), ("ema_loss", "ema")):
        expected = plain_loss(run.checkpoint()[weights], digits / "val")
        assert scores[score] == pytest.approx(expected, rel=2e-3)


@on_each_device
def test_no_feature_is_ignored_beside_the_others(kind, run, own_digits):
    def average(name, features):
        short = [f"train.device={kind}", "train.max_iter=6", "train.eval_period=0"]
        weights = run.sibling(name).train(*short, *features).checkpoint()["ema"]
        return torch.cat([weight.flatten() for weight in weights.values()])

    for file in sorted((own_digits / "train/0").iterdir())[2:]:  # something to balance
        file.unlink()
    run.runs.data = own_digits
    with_all = average("all", EVERYTHING)
    for feature in sorted(set(EVERYTHING) - {"train.ema.enabled=true", "train.patience=9"}):
        without = average(feature.partition("=")[0], [f for f in EVERYTHING if f != feature])
        assert not torch.allclose(without, with_all), feature


@pytest.mark.drill
@on_each_device
def test_compiling_keeps_the_weights_and_their_names(kind, run, monkeypatch):
    plain = [
        f"train.device={kind}",
        "train.max_iter=8",
        "train.ema.enabled=true",
        "model.model.dropout=0",
    ]
    expected = run.sibling("eager").train(*plain)
    monkeypatch.setenv("TORCH_LOGS", "graph_code")
    assert "TRACED GRAPH" in run.spawn(*plain, "train.compile=true").output
    torch.testing.assert_close(
        run.checkpoint()["model"], expected.checkpoint()["model"], atol=0.02, rtol=0.02
    )


@pytest.mark.parametrize("kind", [k for k in ("cuda", "xpu") if runtime.count_devices(k) > 1])
def test_sync_bn_on_two_devices_equals_one(kind, run):
    plain = [
        f"train.device={kind}",
        "model.model.dropout=0",
        "train.amp.enabled=false",
        "train.tf32=false",
    ]
    expected = run.sibling("one").train(*plain)
    run.spawn(*plain, "--num-gpus", "2", "train.sync_bn=true")
    torch.testing.assert_close(
        run.checkpoint()["model"], expected.checkpoint()["model"], atol=1e-3, rtol=1e-3
    )


@pytest.fixture
def pretend(monkeypatch):
    return lambda **counts: monkeypatch.setattr(
        runtime, "count_devices", lambda kind: counts.get(kind, 0)
    )


def test_auto_takes_the_first_kind_present(pretend):
    for counts, expected in [({"cuda": 2, "xpu": 2}, "cuda:1"), ({"xpu": 2}, "xpu:1"), ({}, "cpu")]:
        pretend(**counts)
        assert select_device("auto", 1, 2).torch == torch.device(expected)


def test_too_few_or_no_devices_are_explained(pretend):
    pretend(cuda=2)
    with pytest.raises(UserError, match="needs 8 cuda devices, but this machine has 2"):
        select_device("auto", 0, 8)
    with pytest.raises(UserError, match="XPU build of PyTorch"):
        select_device("xpu")


@pytest.mark.parametrize(
    "has_bf16, enabled, dtype, expected",
    [
        (True, None, "auto", torch.bfloat16),
        (False, None, "auto", torch.float16),
        (False, None, "bfloat16", torch.float32),
        (True, None, "fp16", torch.float16),
        (True, False, "auto", torch.float32),
    ],
)
def test_precision_on_a_gpu(monkeypatch, has_bf16, enabled, dtype, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert choose_precision(Device(torch.device("cuda", 0)), enabled, dtype).dtype == expected


def test_an_xpu_without_fp64_gets_no_scaler(monkeypatch):
    monkeypatch.setattr(
        torch.xpu, "get_device_properties", lambda _: SimpleNamespace(has_fp64=False)
    )
    with pytest.raises(UserError, match="bfloat16"):
        choose_precision(Device(torch.device("xpu", 0)), True, "float16")


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_an_xpu_fuses_only_if_it_has_fp64(monkeypatch, optimizer):
    card, xpu = SimpleNamespace(has_fp64=True), Precision(Device(torch.device("xpu", 0)))
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: card)
    assert xpu.optimizer_options(optimizer, {}) == {"fused": True}
    card.has_fp64 = False
    assert xpu.optimizer_options(optimizer, {}) == {}
    with pytest.raises(UserError, match="fused=false"):
        xpu.optimizer_options(optimizer, {"fused": True})


@pytest.mark.parametrize("version", ["2.8.0", "2.8.10+xpu"])
def test_an_xpu_takes_only_its_own_build_of_ipex(monkeypatch, tmp_path, version):
    name, xpu = "intel_extension_for_pytorch", Device(torch.device("xpu", 0))
    write(tmp_path / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.8.0+xpu")
    assert ipex.wants_ipex(None, xpu) == version.endswith("xpu")
    if version == "2.8.0":
        with pytest.raises(UserError, match=r"==2\.8\.10\+xpu") as refusal:
            ipex.wants_ipex(True, xpu)
        assert "[ipex]" not in str(refusal.value) and ipex.wants_ipex(True, CPU)


def test_the_cpu_keeps_plain_defaults():
    precision = choose_precision(CPU, None)
    assert precision.dtype == torch.float32 and not precision.optimizer_options(torch.optim.SGD, {})
    assert CPU.place(torch.nn.Conv2d(3, 4, 3)).weight.is_contiguous()
    gpu = Precision(Device(torch.device("cuda", 0)))
    assert gpu.optimizer_options(torch.optim.SGD, {}) == {"fused": True}
    assert not gpu.optimizer_options(torch.optim.SGD, {"foreach": True})


@pytest.mark.skipif(torch.__version__.startswith("2.8."), reason="IPEX may be installed")
def test_a_missing_ipex_is_explained(run):
    assert "make setup-ipex" in run.refused("train.ipex=true")


@pytest.mark.parametrize(
    "_", [0, pytest.param(1, marks=pytest.mark.ipex)], ids=["this torch", "torch 2.8"]
)
@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_our_calls_fit_torchs_signatures(kind, _, monkeypatch):
    """The nearest that a machine without the hardware gets to running them."""
    real = torch.get_device_module(kind)
    api = mock.NonCallableMock(spec=real)
    for name, function in inspect.getmembers(real, inspect.isfunction):
        setattr(api, name, mock.create_autospec(function))
    stream = mock.create_autospec(real.Stream, instance=True)
    new_stream = mock.create_autospec(real.Stream.__new__, return_value=stream)
    api.Stream = functools.partial(new_stream, real.Stream)
    api.current_stream.return_value = stream
    api.device_count.return_value, api.get_device_name.return_value = 2, "a GPU"
    monkeypatch.setattr(torch, "get_device_module", lambda _: api)
    monkeypatch.setattr(runtime, "_copy_stream", runtime._copy_stream.__wrapped__)  # uncached
    monkeypatch.setattr(runtime, "_idle_stream", runtime._idle_stream.__wrapped__)
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: True)

    device = select_device(kind, local_rank=1, local_size=2)
    assert str(device) == f"{kind} (a GPU)"
    with torch.backends.cudnn.flags():  # which puts back the settings
        device.activate(tf32=False)
    api.set_device.assert_called_once_with(torch.device(kind, 1))
    device.seed(7)
    api.manual_seed.assert_called_once_with(7)
    device.upload(mock.create_autospec(torch.Tensor, instance=True))
    stream.wait_stream.assert_called_once()
    device.allocate_apart(lambda: [mock.create_autospec(torch.Tensor, instance=True)])
    device.synchronize()
    assert choose_precision(device, None).dtype == torch.bfloat16
    assert torch.amp.is_autocast_available(kind)
    assert kind in torch.distributed.Backend.backend_capability[device.backend]
