"""Both pipelines give the CPU's pixels on the stand-in, without waiting for it."""

from itertools import islice

import numpy as np
import pytest
import torch
from torchvision.io import decode_jpeg

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform, hybrid
from classifiers.data.augment import OPERATIONS, apply_operations
from classifiers.data.operations import BY_NAME
from classifiers.device import BufferPool, Device
from tests.data.test_hybrid import mixed  # noqa: F401
from tests.helpers import error_between, photo
from tests.standin import log, memory

pytestmark = pytest.mark.standin


def batches(root, pipeline, device=None, **options):
    dataset = ImageDataset(root, "all", TrainTransform(**{"size": 32} | options))
    loader = build_data_loader(dataset, 13, 2, seed=0, pipeline=pipeline)
    loader.device = device or Device(torch.device("cpu"))
    return [images for images, _ in islice(loader, 6)]  # none is used until all are loaded


def test_uploaded_batches_are_the_hosts(mixed, device):  # noqa: F811
    ours = batches(mixed, "cpu", device)
    assert not log.waits and ours[0].device == device.torch
    assert torch.equal(torch.cat(ours).cpu(), torch.cat(batches(mixed, "cpu")))


def test_a_pool_that_reuses_pinned_buffers_is_noticed(mixed, device, monkeypatch):  # noqa: F811
    expected, buffer = batches(mixed, "cpu"), torch.empty(13, 3, 32, 32, dtype=torch.uint8)
    monkeypatch.setattr(BufferPool, "take", lambda *_: memory.pin(buffer))
    assert not torch.equal(batches(mixed, "cpu", device)[0].cpu(), expected[0])
    assert log.races
    log.races.clear()


@pytest.mark.parametrize("has_decoder", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": (41, 32), "pad": True, "interpolation": "bicubic"},
        {"vertical_flip": 0.5, "rotation": 20, "color_jitter": 0.2, "shift": 3},
    ],
)
def test_the_hybrid_pipeline(mixed, device, monkeypatch, has_decoder, options):  # noqa: F811
    def decode(data, mode, device):
        assert all(file.is_cpu for file in data)
        return [memory.as_device(image) for image in decode_jpeg(data, mode)]

    if has_decoder:
        monkeypatch.setattr(Device, "jpeg_decoder", device.torch)
        monkeypatch.setattr(hybrid, "decode_jpeg", decode)
    ours = batches(mixed, "gpu", device, **options)
    assert log.waits == {} and ours[0].device == device.torch
    errors = error_between(torch.cat(ours).cpu(), torch.cat(batches(mixed, "cpu", **options)))
    assert errors.mean((1, 2, 3)).max() < (4 if "rotation" in options else 2)  # softer edges


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_operation_waits(name, device):
    image = torch.from_numpy(np.array(photo(32, 24))).permute(2, 0, 1).contiguous()
    amount = {"Posterize": 4, "Rotate": 20, "TranslateX": 5, "TranslateY": 5}.get(name, 0.3)
    ours = apply_operations(device.upload(image), [(name, amount)])
    assert log.waits == {}
    assert error_between(ours.cpu(), BY_NAME[name](image, amount)).max() <= 1
