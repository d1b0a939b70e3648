import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from classifiers import build_data_loader
from classifiers.data import EvalTransform, ImageDataset, TrainTransform
from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.data.images import budget, open_picture
from classifiers.data.loading import gpu_pipeline, threaded
from classifiers.runtime.images import colour, memory, picture
from tests.helpers import Process, encode, error_between, photo, write


def copies(root, data, count):
    for number in range(count):
        write(root / f"{number % 2}/{number}.png", data)
    return root


@pytest.fixture(scope="module")
def peaks(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("measures as Linux does")
    folder, large = tmp_path_factory.mktemp("peaks"), Image.new("RGB", (2000, 2000), "teal")
    roots = [
        copies(folder / "giants", encode(Image.new("1", (15_000, 16_000)), "PNG"), 2),
        copies(folder / "large", encode(large, "PNG"), 8),
        copies(folder / "progressive", encode(large, progressive=True, subsampling=0), 8),
    ]
    with pytest.MonkeyPatch.context() as patch:
        # Or glibc keeps up to 64 MB of freed memory for each thread, which hides images this small.
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
        process = Process(["-m", "tests.data.peaks", *roots], folder / "log")
    try:
        result = process.wait()
    finally:
        process.close()
    assert result.code == 0, result.output
    return json.loads(result.output.splitlines()[-1])


def test_giant_one_bit_images_take_a_byte_a_pixel_one_at_a_time(peaks):
    assert 240 < peaks["giants"] < 400


@pytest.mark.parametrize(
    "job", ["predict", "pillow", "progressive", "train", "hybrid", "check", "pack"]
)
def test_eight_workers_take_little_more_than_one(peaks, job):
    """An image takes 24 to 52 MB, by the job, and the budget is shrunk to hold one."""
    assert 24 < peaks[job] < 130


def test_finding_many_copies_takes_little_beyond_their_thumbnails(peaks):
    assert 38 < peaks["copies"] < 150


def hold(size, inside, peak):
    def work(_):
        memory.claim(size // 2)
        memory.claim(size)
        with inside.get_lock():
            inside.value += 1
            peak.value = max(peak.value, inside.value)
        time.sleep(0.02)
        with inside.get_lock():
            inside.value -= 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda index: budget.within_budget(work, index), range(6)))


def finishes(*processes):
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(60)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()


@pytest.mark.parametrize("size, most", [(budget.TOTAL // 2, 2), (3 * budget.TOTAL, 1)])
def test_threads_and_forked_workers_share_one_budget(size, most):
    fork = multiprocessing.get_context("fork")
    inside, peak = fork.Value("i"), fork.Value("i")
    workers = [fork.Process(target=hold, args=(size, inside, peak)) for _ in range(3)]
    assert finishes(*workers) == [0, 0, 0] and 1 <= peak.value <= most


def test_a_worker_that_fails_or_is_killed_gives_its_room_back():
    def killed(_):
        memory.claim(budget.TOTAL)
        os.kill(os.getpid(), signal.SIGKILL)

    def fails(_):
        memory.claim(budget.TOTAL)
        raise OSError

    with pytest.raises(OSError):
        budget.within_budget(fails, 0)
    for _ in range(2):
        worker = multiprocessing.get_context("fork").Process(
            target=budget.within_budget, args=(killed, 0)
        )
        assert finishes(worker) == [-signal.SIGKILL]


def test_worker_processes_take_turns_at_large_images(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "TOTAL", 1000)
    monkeypatch.setattr(memory, "ALLOWANCE", 100)
    inside = multiprocessing.Value("i")

    def transform(image):
        with inside.get_lock():
            inside.value += 1
        time.sleep(0.02)
        with inside.get_lock():
            inside.value -= 1
            return torch.tensor(inside.value)

    dataset = ImageDataset(copies(tmp_path, encode(photo(), "PNG"), 12), "all", transform)
    others = [int(batch[0]) for batch in build_data_loader(dataset, 1, 3, training=False)]
    assert others == [0] * 12


@pytest.mark.parametrize("workers", [0, 3])
def test_large_results_come_in_order_and_few_are_held(workers, monkeypatch):
    monkeypatch.setattr(threaded, "_WAITING_BYTES", 50_000)
    alive, lock, counts = set(), threading.Lock(), []

    class Result(bytes):
        def __del__(self):
            alive.discard(id(self))

    def make(index):
        result = Result(bytes([index]) * 10_000)
        with lock:
            alive.add(id(result))
            counts.append(len(alive))
        return result

    assert [r[0] for r in threaded.map_in_threads(make, 250, workers)] == list(range(250))
    assert max(counts) <= 5 + workers + 2


RAMP = np.arange(72 * 96).reshape(72, 96)


@pytest.mark.parametrize(
    "data",
    [
        *(encode(photo().convert(mode), "TIFF") for mode in ("1", "L", "P", "CMYK", "RGB")),
        encode(photo().convert("P"), "PNG", transparency=int(np.median(photo().convert("P")))),
        encode(Image.merge("LA", photo().split()[:2]), "PNG"),
        encode(Image.fromarray(RAMP.astype(np.uint16)), "PNG", transparency=500),
        encode(Image.fromarray(RAMP.astype(np.int32)), "TIFF"),
        encode(Image.fromarray(RAMP.astype(np.float32) - 3000), "TIFF"),
    ],
    ids=range(10),
)
def test_tiles_change_no_pixel(data, monkeypatch):
    whole = open_picture(data).upright()
    monkeypatch.setattr(colour, "_TILE_PIXELS", 70)
    assert np.array_equal(open_picture(data).upright(), whole)
    monkeypatch.setattr(picture, "GIANT_PIXELS", 0)
    assert np.array_equal(open_picture(data).upright(), whole)


@pytest.mark.parametrize("mode", ["1", "RGB"])
def test_a_giant_is_drawn_as_pillow_draws_it(mode, monkeypatch):
    monkeypatch.setattr(picture, "GIANT_PIXELS", 0)
    image = photo(1001, 803).convert(mode)
    giant, out = open_picture(encode(image, "PNG")), np.empty((3, 8, 8), np.uint8)
    EvalTransform(8, squash=True).draw(giant, 0, out)
    expected = image.convert("RGB").resize((8, 8), Image.BILINEAR)
    assert giant.reduction(50) == 3
    assert error_between(out.transpose(1, 2, 0), expected).max() <= 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_hybrid_pipeline_draws_large_images_alike(tmp_path, monkeypatch, interpolation):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        write(tmp_path / f"{orientation % 2}/{orientation}.png", encode(photo(), "PNG", exif=exif))
    dataset = ImageDataset(tmp_path, "all", TrainTransform(16, interpolation))

    def images():
        loader = build_data_loader(dataset, 8, 0, seed=0, pipeline="gpu")
        return torch.cat([batch[0] for batch in islice(loader, 2)])

    expected = images()
    monkeypatch.setattr(gpu_pipeline, "_BYTES_PER_BATCH", 0)
    assert torch.equal(images(), expected)
    monkeypatch.setattr(gpu_pipeline, "GIANT_PIXELS", 0)
    assert error_between(images(), expected).mean((1, 2, 3)).max() < 1


@pytest.mark.parametrize("format", ["PNG", "TIFF", "GIF", "BMP"])
def test_an_opened_image_waits_for_a_worker_unless_it_was_changed(tmp_path, format):
    file = write(tmp_path / "image", encode(Image.new("RGB", (4, 2)).convert("P"), format))
    with Image.open(file) as plain, Image.open(file) as changed:
        changed.info["transparency"] = 0
        images = LooseImages([plain, changed])
        assert plain.tile  # Pillow has not decoded it
    file.unlink()
    assert (images.open(0).upright() == 0).all() and (images.open(1).upright() == 255).all()
