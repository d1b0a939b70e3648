"""Images of more than 8 bits."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from classifiers.data import EvalTransform, ImageDataset, TrainTransform, build_data_loader
from classifiers.data.datasets.contrast import warn_of_lost_contrast
from classifiers.data.datasets.intensity import choose_range, sample_extents
from classifiers.data.images import open_picture
from classifiers.utils.errors import UnreadableImage
from tests.data.test_formats import GREY, PHOTO
from tests.helpers import encode, error_between, photo, succeeds, write

COLOUR = np.asarray(PHOTO)


def tiff(values):
    return encode(Image.fromarray(values), "TIFF")


def colour_png(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2")))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def colour_tiff(values, deflate=False):
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: values.shape[1], 257: len(values), 258: 8 * values.itemsize}
    tags |= {259: 8 if deflate else 1, 262: 2, 273: 134, 277: 3, 278: len(values), 279: len(data)}
    tags[339] = 3 if values.dtype.kind == "f" else 1
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


def with_hot_pixel(values):
    values[3, 3] = 65535
    return values


def write_deep(root, convert=lambda grey, _: grey.astype(np.uint16) * 16):
    for number in range(8):
        grey = np.asarray(photo(seed=number).convert("L"))
        write(root / "ab"[number % 2] / f"{number}.tif", tiff(convert(grey, number)))
    return root


@pytest.mark.parametrize(
    "data, span, expected",
    [
        (encode(Image.fromarray(GREY.astype(np.uint16) * 16), "PNG"), (0, 4080), GREY),
        (tiff(GREY.astype(np.int32) - 1000), (-1000, -745), GREY),
        (tiff(GREY / np.float32(127.5) - 1), (-1, 1), GREY),
        (tiff(np.uint16([[5, 10, 20, 60, 99]])), (10, 60), [[0, 0, 51, 255, 255]]),
        (tiff(np.float32([[290, 292, 300, np.nan]])), "image", [[0, 51, 255, 0]]),
        (colour_png(COLOUR.astype(np.uint16) * 16), (0, 4080), COLOUR),
        (colour_tiff(COLOUR.astype("<u2") * 16), (0, 4080), COLOUR),
        (colour_tiff(COLOUR.astype("<u2") * 16, deflate=True), (0, 4080), COLOUR),
        (colour_png(COLOUR.astype(np.uint16) * 256 + 255), None, COLOUR),
        (encode(PHOTO, "PNG"), (0, 4080), COLOUR),
        (tiff(np.float32([[-1, -0.6, 1]])), None, [[0, 51, 255]]),
        (tiff(np.float32([[0, 0.26, 1.3]])), None, [[0, 51, 255]]),
        (tiff(np.float32([[0, 1e-4, 5e-4]])), None, [[0, 51, 255]]),
        (tiff(np.float32([[0, 20, 40]])), None, [[0, 20, 40]]),
    ],
    ids=lambda _: "",
)
def test_a_range_gives_black_and_white(data, span, expected):
    assert (open_picture(data).ranged(span).upright() == np.atleast_3d(expected)).all()


def test_a_kind_that_cannot_be_read_is_not_called_damaged():
    floats = colour_tiff(COLOUR.astype("<f4"))
    twelve = encode(PHOTO).replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")
    for data, reason in [
        (floats, "3 x 32-bit floats.* not supported"),
        (floats[:-9], "damaged"),
        (twelve, "12-bit JPEG is not supported"),
    ]:
        with pytest.raises(UnreadableImage, match=reason):
            open_picture(data).upright()


@pytest.mark.parametrize("pipeline, cache_mb", [("cpu", 0), ("cpu", 9), ("gpu", 0)])
def test_training_sees_what_8_bits_would_give(tmp_path, pipeline, cache_mb):
    deep, plain = write_deep(tmp_path / "deep"), write_deep(tmp_path / "plain", lambda g, _: g)
    transform, batches = TrainTransform(32, intensity_range=[0, 4080]), []
    for root in (deep, plain):
        dataset = ImageDataset(root, "all", transform, cache_mb=cache_mb)
        batches.append(next(iter(build_data_loader(dataset, 16, 0, seed=0, pipeline=pipeline)))[0])
    assert batches[0].equal(batches[1])


@pytest.mark.parametrize(
    "convert, inherited, expected",
    [
        (lambda g, n: g.astype(np.uint16), None, (0, 255)),
        (lambda g, n: g.astype(np.uint16) * 4, None, (0, 1023)),
        (lambda g, n: g.astype(np.uint16) * 16, None, (0, 4095)),
        (lambda g, n: g.astype(np.uint16) * 16 if n % 2 else g, None, (0, 4095)),
        (lambda g, n: with_hot_pixel(g.astype(np.uint16) * 16), None, (0, 4095)),
        (lambda g, n: g.astype(np.uint16) * 64, None, (0, 16383)),
        (lambda g, n: g.astype(np.uint16) * (250 if n % 2 else 9), None, (0, 65535)),
        (lambda g, n: g / np.float32(255), None, (0, 1)),
        (lambda g, n: g * np.float32(16 if n % 2 else 0.5), None, (0, 4095)),
        (lambda g, n: g / np.float32(255) if n % 2 else g.astype(np.uint16) * 257, None, None),
        (lambda g, n: g // 32, None, None),
        (lambda g, n: g.astype(np.uint16) * 16, (100, 3000), (100, 3000)),
        (lambda g, n: g.astype(np.uint16) * 16, (0, 65535), (0, 4095)),
        (lambda g, n: g.astype(np.uint16) * 250, (0, 4095), (0, 65535)),
        (lambda g, n: g.astype(np.uint16) * 16, "image", "image"),
    ],
)
def test_the_range_follows_the_data(tmp_path, convert, inherited, expected):
    extents = sample_extents(ImageDataset(write_deep(tmp_path, convert), "all"))
    assert choose_range(list(extents.values()), inherited) == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda g, n: g.astype(np.uint16) + 30000,
        lambda g, n: g.astype(np.int32) * 8 - 1000,
        lambda g, n: g / np.float32(127.5) - 1,
        lambda g, n: g * np.float32(1e-6),
    ],
)
def test_values_of_no_usual_depth_fill_their_range(tmp_path, convert):
    dataset = ImageDataset(write_deep(tmp_path, convert), "all")
    dataset.intensity_range = choose_range(list(sample_extents(dataset).values()))
    pixels = np.array([dataset[n][0] for n in range(len(dataset))])
    assert 0 < pixels.min() < 30 and 225 < pixels.max() < 255


def test_a_few_deep_files_among_many_jpegs_are_found(tmp_path):
    for number in range(300):
        write(tmp_path / f"a/{number}.jpg", encode(photo(8, 8)))
    write(tmp_path / "a/151.tif", tiff(GREY.astype(np.uint16) * 16))
    assert choose_range(list(sample_extents(ImageDataset(tmp_path, "all")).values())) == (0, 4095)


@pytest.mark.parametrize(
    "span, fault", [([0, 255], "cuts"), ([0, 65535], "few grey"), ([0, 4095], None), (None, None)]
)
def test_a_stated_range_that_loses_the_contrast_is_noticed(tmp_path, span, fault):
    dataset = ImageDataset(write_deep(tmp_path), "all", EvalTransform(intensity_range=span))
    warning = warn_of_lost_contrast(dataset)
    assert fault in warning and "dataloader.intensity_range" in warning if fault else not warning


def test_check_takes_dim_images_for_no_copies(tmp_path):
    root = write_deep(tmp_path / "data", lambda grey, _: grey.astype(np.uint16))
    findings = tmp_path / "check.json"
    assert "intensity" not in succeeds("check", root, "--json", findings)
    assert json.loads(findings.read_text())["duplicates"] == []
    assert "few grey" in succeeds("check", root, "intensity_range=[0,65535]", "--json", findings)


@pytest.mark.parametrize("more", [[], ["--raw"]])
def test_a_pack_keeps_the_depth(tmp_path, more):
    files = [tiff(GREY.astype(np.uint16) * 16), tiff(GREY * np.float32(16))]
    files.append(colour_png(np.dstack([GREY.astype(np.uint16) * 16] * 3)))
    for number, data in enumerate(files):
        write(tmp_path / f"data/{number}/image.tif", data)
    succeeds("pack", tmp_path / "data", tmp_path / "pack", "--short-side", 60, *more)
    pack = ImageDataset(tmp_path / "pack", "all", intensity_range=[0, 4080])
    for index, size in enumerate([(80, 60), (80, 60), (160, 120)]):
        expected = Image.fromarray(GREY).resize(size, Image.BICUBIC).convert("RGB")
        assert error_between(pack[index][0], expected).max() <= 2
