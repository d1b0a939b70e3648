"""The native pass against the per-image path in Python, which the other tests hold to Pillow."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from classifiers import build_data_loader
from classifiers.data import EvalTransform, ImageDataset, TrainTransform
from classifiers.data.images import jpeg, render
from classifiers.data.loading.native import native_pass
from classifiers.data.loading.sampler import Step
from classifiers.data.storage import shards
from classifiers.data.storage.places import CHECKSUM
from classifiers.runtime.images import jpeg_header, memory
from classifiers.utils.errors import UnreadableImage
from tests.helpers import encode, photo, succeeds, write, write_photos

pytestmark = pytest.mark.skipif(
    not (render.kernel and jpeg.library()), reason="needs the extension and libjpeg-turbo"
)
FURTHER = dict(vertical_flip=0.5, rotation=180, color_jitter=1.2)
TRANSFORMS = {
    "crop": TrainTransform(24),
    "bicubic": TrainTransform(37, "bicubic", flip=0.9),
    "squash": TrainTransform(9, scale=None),
    "no crop fits": TrainTransform(16, scale=(0.9, 1.5), ratio=(2, 3), attempts=2),
    "trivial": TrainTransform(33, augment="trivial"),
    "rand": TrainTransform(20, augment="rand", num_ops=3, magnitude=17, shift=3),
    "timm": TrainTransform((23, 31), "bicubic", augment="timm", num_ops=9, magnitude=6),
    "timm, weakest": TrainTransform(12, augment="timm", num_ops=9, magnitude=0),
    "timm, strongest": TrainTransform(12, augment="timm", num_ops=9, magnitude=10),
    "long shift": TrainTransform(5, shift=40),
    "one pixel": TrainTransform(1, augment="trivial", shift=1),
    "wide": TrainTransform((17, 43), augment="rand", shift=20),
    "further": TrainTransform((30, 19), augment="trivial", **FURTHER),
    "padded": TrainTransform((21, 30), pad=True, rotation=20),
    "centre, tall": EvalTransform((35, 14)),
    "centre, padded": EvalTransform((19, 12), crop_ratio=1.2, pad=True),
    "squashed, wide": EvalTransform((3, 25), squash=True, squash_crop_ratio=0.9),
    "centre": EvalTransform(21),
    "centre, bicubic": EvalTransform(40, "bicubic", crop_ratio=1),
    "squashed": EvalTransform(13, squash=True),
    "squashed, centre": EvalTransform(13, squash=True, squash_crop_ratio=0.8),
}


def turned(image, orientation, **options):
    exif = Image.Exif()
    exif.endian, exif[jpeg_header.ORIENTATION_TAG] = "<>"[orientation % 2], orientation
    return encode(image, exif=exif, **options)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Odd sizes, with every orientation, subsampling and reduction."""
    root, rng = tmp_path_factory.mktemp("photos"), random.Random(0)
    for n in range(48):
        sides = [rng.randint(1, rng.choice([9, 90, 500, 500])) for _ in range(2)]
        image = photo(seed=n).resize(sides).convert("L" if n % 7 == 0 else "RGB")
        data = turned(image, n % 8 + 1, subsampling=n % 3, progressive=n % 5 == 0)
        write(root / "ab"[n % 2] / f"{n}.jpg", data)
    return root


@pytest.fixture(scope="module", params=["folder", "pack", "raw pack"])
def dataset(request, photos, tmp_path_factory):
    if request.param == "folder":
        return ImageDataset(photos, "all")
    root = tmp_path_factory.mktemp("packs") / "pack"
    succeeds("pack", photos, root, *["--raw"] * ("raw" in request.param))
    return ImageDataset(root, "all")


def natively(dataset, transform, repeats=1):
    """The step, its pixels, and the slots that were left to Python."""
    rng, indices = random.Random(1), list(range(len(dataset))) * repeats
    seeds = [rng.getrandbits(rng.choice([1, 32, 33, 64, 64])) for _ in indices]
    step = Step(0, indices, seeds)
    pixels = np.zeros((len(indices), 3, *np.broadcast_to(transform.size, 2)), np.uint8)
    return step, pixels, list(native_pass(dataset, transform, step, pixels)(range(len(indices))))


def left_after_comparing(dataset, transform, repeats=1):
    step, pixels, left = natively(dataset, transform, repeats)
    expected = np.empty_like(pixels[0])
    for slot in set(range(len(pixels))) - set(left):
        transform.draw(dataset.open(step.indices[slot]), step.seeds[slot], expected)
        assert np.array_equal(pixels[slot], expected), dataset.path(step.indices[slot])
    return left


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_gives_the_pixels_of_the_python_path(dataset, name):
    assert left_after_comparing(dataset, TRANSFORMS[name], repeats=2) == []


@pytest.mark.parametrize("seed", range(4))
def test_its_decoder_is_libjpeg_turbos_to_the_bit(tmp_path, seed):
    """Noise and sharp edges, with every table and restart interval, at every reduction."""
    rng = np.random.default_rng(seed)
    for n in range(45):
        grain, (height, width) = rng.choice([1, 3, 20]), rng.integers(16, 400, 2)
        noise = rng.integers(0, 256, (height // grain + 1, width // grain + 1, 3), np.uint8)
        image = Image.fromarray(noise // 128 * 255 if n % 4 == 0 else noise)
        image = image.resize((width, height), n % 2 * Image.Resampling.BICUBIC)
        options = dict(quality=int(rng.choice([1, 30, 75, 95, 100])), optimize=n % 5 == 0)
        options |= dict(subsampling=n % 3, restart_marker_blocks=int(rng.choice([0, 0, 1, 7])))
        data = encode(image.convert("L" if n % 7 == 0 else "RGB"), **options)
        write(tmp_path / "ab"[n % 2] / f"{n}.jpg", data)
    dataset = ImageDataset(tmp_path, "all")
    for size in (16, 33, 70, 200):
        for scale in (None, (0.02, 1)):
            assert left_after_comparing(dataset, TrainTransform(size, scale=scale)) == []


@pytest.mark.parametrize("transform", [TrainTransform(), TrainTransform(48), EvalTransform()])
def test_real_photos(real_data, transform):
    assert left_after_comparing(ImageDataset(real_data / "imagenet-photos", "all"), transform) == []


def test_long_streams_of_draws_stay_those_of_python(photos):
    transform = TrainTransform(4, scale=(2, 3), attempts=400, augment="rand", num_ops=1)
    assert left_after_comparing(ImageDataset(photos, "all"), transform) == []


def test_damaged_files_are_left_or_drawn_as_python_draws_them(tmp_path):
    rng, image = random.Random(0), photo(61, 47)
    for n in range(1200):
        options = dict(subsampling=n // 6 % 3, restart_marker_blocks=n // 18 % 3)
        data = bytearray(
            encode(image, "PPM") if n % 6 == 0 else turned(image, 6 + n % 2, **options)
        )
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(rng.choice([16, 60, 240, 700, len(data)]))] = rng.randrange(256)
        write(tmp_path / "ab"[n % 2] / f"{n}.jpg", bytes(data[: rng.choice([None, None, n])]))
    left = left_after_comparing(ImageDataset(tmp_path, "all"), TrainTransform(20))
    assert 400 < len(left) < 1100


def test_the_loader_fills_in_what_it_leaves(tmp_path, monkeypatch):
    root = write_photos(tmp_path / "data")
    write(root / "cat" / "other.png", encode(photo(), "PNG"))
    write(root / "cat" / "cmyk.jpg", encode(photo().convert("CMYK")))
    write(root / "dog" / "cut.jpg", encode(photo())[:900])
    dataset = ImageDataset(root, "all", TrainTransform(24, augment="rand", start_size=8))
    assert len(natively(dataset, dataset.transform)[2]) == 3

    def batches(workers):
        loader = build_data_loader(dataset, 11, workers, seed=0)
        loader.seek(0, 4)
        return list(islice(loader, 4))

    ours = batches(3)
    monkeypatch.setattr(ImageDataset, "locate", lambda *_: None)
    for one, other in zip(ours, batches(0)):
        assert torch.equal(one[0], other[0]) and torch.equal(one[1], other[1])
        assert (one.indices, one.unreadable) == (other.indices, other.unreadable)
    assert ours[0].unreadable and ours[0][0].shape[-1] == 8


def test_it_leaves_images_that_need_the_shared_budget(dataset, monkeypatch):
    monkeypatch.setattr(memory, "ALLOWANCE", 100_000)
    transform, claims = TrainTransform(100), []
    step, pixels, left = natively(dataset, transform)
    monkeypatch.setattr(memory, "claim", claims.append)
    large = []
    for slot, index in enumerate(step.indices):
        claims.clear()
        transform.draw(dataset.open(index), step.seeds[slot], pixels[slot])
        large += [slot] * (max(claims) > 100_000)
    assert left == large and 0 < len(left) < len(dataset)


def test_it_leaves_subclasses_and_the_cache_to_python(photos):
    class OwnBytes(ImageDataset):
        def read(self, index):
            return super().read(0)

    class OwnCrop(TrainTransform):
        pass

    plain = ImageDataset(photos, "all")
    for dataset, transform in [
        (OwnBytes(photos, "all"), TrainTransform(8)),
        (ImageDataset(photos, "all", cache_mb=1), TrainTransform(8)),
        (plain, OwnCrop(8)),
        (plain, TrainTransform(8, "lanczos")),
        (plain, EvalTransform(8, crop_ratio=1.5)),
    ]:
        assert len(natively(dataset, transform)[2]) == len(plain)


@pytest.mark.parametrize("kept_open", [0, 200])
def test_a_wrong_checksum_is_found_every_time(tmp_path, monkeypatch, kept_open):
    monkeypatch.setattr(shards, "_MAX_OPEN_SHARDS", kept_open)
    succeeds("pack", write_photos(tmp_path / "data"), tmp_path / "pack", "--raw")
    dataset = ImageDataset(tmp_path / "pack", "all")
    _, offset, size = dataset.catalog.places[dataset.rows[3]]
    (shard,) = (tmp_path / "pack").glob("*.tar")
    data = bytearray(shard.read_bytes())
    data[offset + size - 1] ^= 1
    shard.write_bytes(data)
    for _ in range(2):
        assert left_after_comparing(dataset, TrainTransform(8)) == [3]
    assert np.flatnonzero(dataset.locate(list(range(8))).table[:, CHECKSUM] >= 0).tolist() == [3]
    with pytest.raises(UnreadableImage, match="checksum"):
        dataset.read(3)
