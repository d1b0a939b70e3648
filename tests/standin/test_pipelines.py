"""Both pipelines give the CPU's pixels on the stand-in, without waiting for it."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchvision.io import decode_jpeg

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from classifiers.data.loading import gpu_pipeline
from classifiers.data.transforms.augment import OPERATIONS, apply_operations
from classifiers.data.transforms.torchvision_operations import BY_NAME
from classifiers.device import BufferPool, Device
from tests.data.test_gpu_pipeline import mixed  # noqa: F401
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
        monkeypatch.setattr(gpu_pipeline, "decode_jpeg", decode)
    ours = batches(mixed, "gpu", device, **options)
    assert log.waits == {} and ours[0].device == device.torch
    errors = error_between(torch.cat(ours).cpu(), torch.cat(batches(mixed, "cpu", **options)))
    assert errors.mean((1, 2, 3)).max() < (4 if "rotation" in options else 2)  # softer edges


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "size, shape", [((2000, 1500), (16, 16)), ((9000, 40), (64, 4)), ((120, 120), (4, 4))]
)
def test_any_reduction_fits_in_shared_memory(size, shape, interpolation, device):
    pixels = torch.from_numpy(np.array(photo(*size))).permute(2, 0, 1).contiguous()
    transform = TrainTransform(shape, interpolation)
    ours = gpu_pipeline._resize(device.upload(pixels), transform, shape)
    assert log.waits == {}
    assert error_between(ours.cpu(), gpu_pipeline._resize(pixels, transform, shape)).max() <= 1


def test_a_camera_photo_is_too_much_for_one_step(device):
    images = torch.zeros(1, 1, 3072, 3072, device=device.torch)
    with pytest.raises(RuntimeError, match="50180 vs 49152"):
        F.interpolate(images, 64, mode="bicubic", antialias=True)


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_operation_waits(name, device):
    image = torch.from_numpy(np.array(photo(32, 24))).permute(2, 0, 1).contiguous()
    amount = {"Posterize": 4, "Rotate": 20, "TranslateX": 5, "TranslateY": 5}.get(name, 0.3)
    ours = apply_operations(device.upload(image), [(name, amount)])
    assert log.waits == {}
    assert error_between(ours.cpu(), BY_NAME[name](image, amount)).max() <= 1
