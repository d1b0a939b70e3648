import contextlib
from itertools import islice
from unittest import mock

import pytest
import torch

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from classifiers.data.loading import gpu_pipeline
from classifiers.device import Device, runtime, select_device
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


@pytest.fixture(autouse=True)
def untried_decoder():
    gpu_pipeline._decoder_works.cache_clear()
    gpu_pipeline._warn_once_of_rejection.cache_clear()
    yield
    gpu_pipeline._decoder_works.cache_clear()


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
    monkeypatch.setattr(gpu_pipeline, "decode_jpeg", None)
    assert_same_batches(mixed, "cpu")


def test_rejected_images_go_to_the_host(mixed, monkeypatch, caplog):
    decode, sizes = gpu_pipeline.decode_jpeg, []

    def fussy(data, *arguments):
        sizes.append(len(data))
        if any(b"\xff\xc2" in item.numpy().tobytes()[:600] for item in data):
            raise RuntimeError("no progressive images")
        return decode(data, *arguments)

    monkeypatch.setattr(gpu_pipeline, "decode_jpeg", fussy)
    assert_same_batches(mixed, "cpu")
    assert max(sizes) == 11 and min(sizes) == 1
    assert caplog.text.count("rejected an image") == 1


def test_a_build_without_the_decoder_is_tried_once_and_named(mixed, monkeypatch, caplog):
    error = RuntimeError("decode_jpegs_cuda: torchvision not compiled with nvJPEG support")
    monkeypatch.setattr(gpu_pipeline, "decode_jpeg", mock.Mock(side_effect=error))
    assert_same_batches(mixed, "cpu")
    assert gpu_pipeline.decode_jpeg.call_count == caplog.text.count("not compiled with nvJPEG") == 1


@pytest.mark.parametrize("good_calls", [0, 1])
def test_running_out_of_memory_is_not_taken_for_a_bad_image(mixed, monkeypatch, good_calls):
    error = RuntimeError("Error while decoding JPEG images: CUDA out of memory. Tried to allocate")
    monkeypatch.setattr(
        gpu_pipeline, "decode_jpeg", mock.Mock(side_effect=[[]] * good_calls + [error])
    )
    with pytest.raises(torch.OutOfMemoryError):
        assert_same_batches(mixed, "cpu")


def test_the_decoder_gets_no_memory_of_the_training_stream(monkeypatch):
    main, side, image = mock.Mock(), mock.Mock(), mock.Mock()
    streams, allocated_on = [main], []

    @contextlib.contextmanager
    def on(stream):
        streams.append(stream)
        yield
        main.wait_stream.assert_not_called()
        streams.pop()

    api = mock.Mock(stream=on, Stream=lambda _: side, current_stream=lambda _: streams[-1])
    monkeypatch.setattr(Device, "api", api)
    monkeypatch.setattr(runtime, "_idle_stream", runtime._idle_stream.__wrapped__)  # uncached
    monkeypatch.setattr(
        gpu_pipeline, "decode_jpeg", lambda *_: allocated_on.append(streams[-1]) or [image]
    )
    assert gpu_pipeline._decode([mock.Mock(data=b"jpeg")], Device(torch.device("cuda", 0))) == [
        image
    ]
    assert allocated_on == [side]
    main.wait_stream.assert_called_once_with(side)
    image.record_stream.assert_called_once_with(main)


def test_it_trains_and_resumes_exactly(run):
    arguments = ["dataloader.pipeline=gpu", "dataloader.train.dataset.transform.augment=trivial"]
    stop(run, *arguments, STOP_AT=7).train("--resume", *arguments)
    run.assert_equals(run.sibling("whole").train(*arguments))
