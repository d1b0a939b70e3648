from itertools import islice

import pytest
import torch

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform, hybrid
from classifiers.device import Device, select_device
from tests.data.test_formats import PHOTO, oriented
from tests.device.test_devices import on_each_device
from tests.engine.test_resume import stop
from tests.helpers import encode, error_between, write


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    for orientation in range(1, 9):
        write(root / f"a/{orientation}.jpg", oriented(orientation))
    odd = [encode(PHOTO, "PNG"), encode(PHOTO.convert("CMYK")), encode(PHOTO.convert("L"))]
    odd += [encode(PHOTO, progressive=True), encode(PHOTO).replace(b"\xff\xdb", b"\xff\xe5")]
    for number, data in enumerate(odd):  # the last has a good header, but no decoder takes it
        write(root / f"b/{number}.jpg", data)
    return root


def assert_same_batches(root, kind, tolerance=1.0, size=64, **options):
    dataset = ImageDataset(root, "all", TrainTransform(size, **options))
    host, device = (
        build_data_loader(dataset, 13, 2, seed=0, pipeline=name) for name in ("cpu", "gpu")
    )
    device.device = select_device(kind)
    for ours, expected in islice(zip(device, host), 4):
        assert ours[0].device.type == kind and ours[0].dtype == torch.uint8
        assert ours.indices == expected.indices and ours.unreadable == expected.unreadable != {}
        assert error_between(ours[0].cpu(), expected[0]).mean((1, 2, 3)).max() < tolerance


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interpolation": "bicubic", "shift": 4},
        {"size": (48, 80), "vertical_flip": 0.5, "rotation": 20, "color_jitter": 0.2, "shift": 3},
        {"size": (81, 64), "pad": True},
    ],
)
def test_it_gives_the_crops_of_the_cpu_pipeline(mixed, kind, options):
    assert_same_batches(
        mixed, kind, 1.0 if kind == "cpu" else 4.0, **options
    )  # nvJPEG rounds otherwise


def test_a_device_without_a_decoder(mixed, monkeypatch):
    monkeypatch.setattr(Device, "jpeg_decoder", None)
    monkeypatch.setattr(hybrid, "decode_jpeg", None)
    assert_same_batches(mixed, "cpu")


def test_rejected_images_go_to_the_host(mixed, monkeypatch):
    decode, sizes = hybrid.decode_jpeg, []

    def fussy(data, *arguments):
        sizes.append(len(data))
        if any(b"\xff\xc2" in item.numpy().tobytes()[:600] for item in data):
            raise RuntimeError("no progressive images")
        return decode(data, *arguments)

    monkeypatch.setattr(hybrid, "decode_jpeg", fussy)
    assert_same_batches(mixed, "cpu")
    assert max(sizes) == 11 and min(sizes) == 1


def test_it_trains_and_resumes_exactly(run):
    arguments = ["dataloader.pipeline=gpu", "dataloader.train.dataset.transform.augment=trivial"]
    stop(run, *arguments, STOP_AT=7).train("--resume", *arguments)
    run.assert_equals(run.sibling("whole").train(*arguments))
