"""The stand-in computes as the CPU does, and notices each fault that is planted."""

import copy
import sys

import pytest
import torch
from torch.nn import functional as F

from classifiers.device import Precision, select_device
from tests.helpers import Process
from tests.parts import tiny_net
from tests.standin import log, streams

pytestmark = pytest.mark.standin


def next_line():
    return f"tests/standin/test_itself.py:{sys._getframe(1).f_lineno + 1}"


def take_races():
    races = list(log.races)
    log.races.clear()
    return races


def test_auto_selects_it_here_and_in_children(device, tmp_path):
    assert select_device() == device and device.is_gpu
    code = "from classifiers.device import select_device; print(select_device().kind)"
    assert Process(["-c", code], tmp_path / "log").wait().output.split()[-1] == "standin"


def test_gradients_are_the_cpus(device):
    net, images, labels = tiny_net(dropout=0), torch.rand(4, 3, 16, 16), torch.arange(4)
    twin = device.place(copy.deepcopy(net))
    F.cross_entropy(net(images), labels).backward()
    F.cross_entropy(twin(device.upload(images)), device.upload(labels)).backward()
    for ours, theirs in zip(twin.parameters(), net.parameters()):
        assert ours.grad.device == device.torch
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    net = device.place(tiny_net())
    with Precision(device, dtype).autocast():
        logits = net(torch.rand(2, 3, 16, 16, device=device.torch))
        assert (logits.dtype, logits.softmax(1).dtype) == (dtype, torch.float32)


@pytest.mark.parametrize(
    "mix",
    [
        lambda ours, host: ours + host,
        lambda ours, host: host.mul_(ours),
        lambda ours, host: host.sum().add_(ours.sum()),
        lambda ours, host: torch.cat([ours, host]),
        lambda ours, host: host[ours.long()],
        lambda ours, host: F.linear(host, ours),
        lambda ours, host: F.cross_entropy(ours, host[0].long()),
    ],
)
def test_it_notices_mixing(device, mix):
    ours = torch.ones(2, 2, device=device.torch)
    assert (ours * torch.tensor(3.0)).sum() == 12  # as on CUDA, a scalar may be on the host
    with pytest.raises(RuntimeError, match="same device"):
        mix(ours, torch.ones(2, 2))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.unique(),
        lambda x: torch.equal(x, x),
        lambda x: torch.ones(2).to(x.device),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.standin.synchronize(),
    ],
)
def test_it_notices_a_wait(device, wait):
    x = device.upload(torch.ones(2)) * 2
    assert not log.waits
    wait(x)
    assert log.waits == {f"tests/standin/test_itself.py:{wait.__code__.co_firstlineno}": 1}


def test_it_notices_a_buffer_that_is_reused_early(device):
    buffer = torch.ones(3).pin_memory()
    uploaded = device.upload(buffer)
    buffer.fill_(2)
    assert uploaded.tolist() == [2, 2, 2]
    (race,) = take_races()
    assert "classifiers/device/runtime.py" in race and "changed in flight" in race


def test_queueing_work_on_a_copy_does_not_free_its_buffer(device):
    buffer = torch.ones(3).pin_memory()
    device.upload(buffer).sum()
    buffer.fill_(2)
    device.synchronize()
    assert len(take_races()) == 1


def test_a_buffer_is_free_after_an_event(device):
    buffer = torch.ones(3).pin_memory()
    uploaded = device.upload(buffer)
    streams.current_stream().record_event().synchronize()
    buffer.fill_(2)
    assert uploaded.tolist() == [1, 1, 1]


def test_it_notices_a_missing_wait_stream(device, monkeypatch):
    monkeypatch.setattr(streams.Stream, "wait_stream", lambda *_: None)
    uploaded = device.upload(torch.ones(3))
    line = next_line()
    assert uploaded.isnan().all()
    (race,) = take_races()
    assert race.startswith(f"{line} does not wait for the copy at classifiers/device/runtime.py")


def test_a_download_lands_late_too(device):
    host = torch.ones(3, device=device.torch).to("cpu", non_blocking=True)
    assert host.isnan().all()
    device.synchronize()
    assert host.tolist() == [1, 1, 1]


def test_it_notices_state_in_another_layout_than_its_weight(device):
    weight = next(device.place(tiny_net()).parameters())
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9, fused=True)
    optimizer.state[weight]["momentum_buffer"] = torch.zeros(weight.shape, device=device.torch)
    with pytest.raises(RuntimeError, match="layout"):
        optimizer.step()
