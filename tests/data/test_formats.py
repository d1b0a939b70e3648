import io
import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from classifiers import build_data_loader, read_image
from classifiers.data import Crop, EvalTransform, ImageDataset, TrainTransform
from classifiers.data.images import open_picture
from classifiers.runtime.images import general
from classifiers.utils.errors import UnreadableImage
from tests.data.test_render import drawn
from tests.helpers import encode, error_between, photo, write

PHOTO = photo(160, 120)
GREY = np.asarray(PHOTO.convert("L"))
# What stores an upright picture under each EXIF orientation.
T = Image.Transpose
STORED = [None, T.FLIP_LEFT_RIGHT, T.ROTATE_180, T.FLIP_TOP_BOTTOM]
STORED += [T.TRANSPOSE, T.ROTATE_90, T.TRANSVERSE, T.ROTATE_270]


def decoded(data):
    return open_picture(data).upright()


def oriented(orientation, format="JPEG", image=PHOTO):
    exif = Image.Exif()
    exif[0x0112], exif.endian = orientation, "<>"[orientation % 2]
    stored = image if orientation == 1 else image.transpose(STORED[orientation - 1])
    options = {"JPEG": dict(quality=98, subsampling=0), "WEBP": dict(lossless=True)}.get(format, {})
    return encode(stored, format, exif=exif, **options)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_upright_on_every_path(orientation, format, tmp_path):
    data = oriented(orientation, format)
    assert error_between(read_image(write(tmp_path / "turned/a/0.jpg", data)), PHOTO).mean() < 1.5
    write(tmp_path / "plain/a/0.jpg", encode(PHOTO, "PNG"))
    cases = [(TrainTransform(48), True), (TrainTransform(12), True), (EvalTransform(48), False)]
    for transform, training in [*cases, (np.array, False)]:
        datasets = [ImageDataset(tmp_path / name, "all", transform) for name in ("turned", "plain")]
        ours, expected = (
            next(iter(build_data_loader(d, 8, 0, training, seed=0)))[0] for d in datasets
        )
        assert error_between(ours, expected).mean() < 2.5


@pytest.mark.parametrize(
    "format, mode, options",
    [
        ("JPEG", "RGB", dict(progressive=True, quality=98, subsampling=0)),
        ("JPEG", "RGB", dict(keep_rgb=True, quality=98)),
        ("JPEG", "CMYK", dict(quality=98)),
        ("JPEG", "L", dict(quality=98)),
        *((format, "RGB", {}) for format in ("BMP", "TIFF", "PPM", "JPEG2000")),
        *(("PNG", mode, {}) for mode in ("1", "L", "P", "LA", "RGBA")),
        ("TIFF", "CMYK", {}),
        ("WEBP", "RGB", dict(lossless=True)),
        ("AVIF", "RGB", dict(quality=100, subsampling="4:4:4")),
        *(
            (f, "P", dict(save_all=True, append_images=[photo(160, 120, 1)]))
            for f in ("GIF", "TIFF")
        ),
        ("WEBP", "RGB", dict(save_all=True, append_images=[photo(160, 120, 1)], lossless=True)),
    ],
)
def test_formats_go_by_content(format, mode, options, tmp_path):
    general._formats()  # registers the plugins
    image = PHOTO.convert(mode)
    file = write(tmp_path / "misnamed.jpg", encode(image, format, **options))
    pixels = read_image(file)
    assert pixels.dtype == np.uint8 and error_between(pixels, image.convert("RGB")).mean() < 1.5
    assert general.has_image_signature(file.read_bytes()[:64])


def test_heic_is_read_or_its_extra_named(monkeypatch):
    pillow_heif.from_pillow(PHOTO).save(stream := io.BytesIO(), quality=95)
    assert error_between(decoded(stream.getvalue()), PHOTO).mean() < 3
    monkeypatch.setattr(general, "_formats", lambda: ("JPEG", "PNG"))
    with pytest.raises(UnreadableImage, match=r"HEIC needs .*\[heic\]"):
        decoded(stream.getvalue())


@pytest.mark.parametrize(
    "format, values",
    [
        *((format, GREY.astype(np.uint16) * 257) for format in ("PNG", "TIFF", "PPM")),
        ("TIFF", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("TIFF", GREY.astype(np.int32) * 257),
        ("TIFF", GREY.astype(np.float32) / 255),
    ],
)
def test_deep_images_are_scaled_not_clipped(format, values):
    assert np.array_equal(decoded(encode(Image.fromarray(values), format))[..., 1], GREY)


def test_deep_images_that_do_not_fit_their_type():
    for values in (np.float32([[-0.01, 0.2, 1.02]]), np.int32([[0, 51, 255]])):
        assert decoded(encode(Image.fromarray(values), "TIFF"))[0, :, 0].tolist() == [0, 51, 255]


def test_alpha_lies_on_white():
    pixels = np.array([[[200, 0, 0, 255], [200, 0, 0, 0], [0, 0, 0, 128]]], np.uint8)
    assert decoded(encode(Image.fromarray(pixels), "PNG")).tolist() == [
        [[200, 0, 0], [255] * 3, [127] * 3]
    ]
    assert (decoded(encode(Image.new("P", (2, 2)), "GIF", transparency=0)) == 255).all()


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 2)])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_extreme_shapes(size, format):
    picture, out = (
        open_picture(encode(Image.new("L", size, 90), format)),
        np.empty((3, 32, 32), np.uint8),
    )
    for seed, transform in enumerate([EvalTransform(32), *[TrainTransform(32)] * 5]):
        transform.draw(picture, seed, out)
        assert (out == 90).all()


def claiming(format, side):
    """A tiny file whose header claims `side` x `side` pixels."""
    data = bytearray(encode(PHOTO, format))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_giant_is_refused_from_its_header(format, side):
    with pytest.raises(UnreadableImage, match="250,000,000 pixels"):
        open_picture(claiming(format, side))


def test_the_largest_cameras_are_within_the_limit():
    assert open_picture(claiming("JPEG", 14_500)).size == (14_500, 14_500)
    general._formats()
    assert Image.open(io.BytesIO(claiming("PNG", 14_500))).size == (14_500, 14_500)


def test_a_truncated_jpeg_is_unreadable_even_above_the_cut():
    with pytest.raises(UnreadableImage, match="truncated"):
        drawn(open_picture(encode(PHOTO)[:-200]), Crop((0, 0, 16, 16)), 8)


def test_a_cut_jpeg_with_an_end_marker_is_unreadable():
    with pytest.raises(UnreadableImage, match="truncated"):
        decoded(encode(PHOTO)[:2000] + b"\xff\xd9")


def test_harmless_oddities_are_read():
    data = encode(PHOTO)
    stray = data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    for odd in (data + b"a phone's trailer", stray, data[:-2] + b"\0" * 20 + data[-2:]):
        assert np.array_equal(decoded(odd), decoded(data))


SEEDS = [oriented(6), encode(PHOTO), encode(PHOTO, progressive=True), encode(PHOTO.convert("L"))]
SEEDS += [encode(photo(9, 7), "PPM"), encode(photo(9, 7), "PNG")]
EDITS = st.lists(
    st.tuples(st.integers(0, 700) | st.integers(0, 4000), st.integers(0, 3), st.binary(max_size=3)),
    max_size=5,
)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 1500)))
@given(st.sampled_from(SEEDS), EDITS, st.integers(0, 99))
def test_fuzzed_images_are_drawn_or_refused(data, edits, seed):
    for at, length, piece in edits:
        data = data[:at] + piece + data[at + length :]
    results = []
    for fill in (0, 255):  # twice, over different bytes: all of the output must be written
        try:
            TrainTransform(16).draw(
                open_picture(data), seed, out := np.full((3, 16, 16), fill, np.uint8)
            )
            results.append(out.tobytes())
        except UnreadableImage as error:
            results.append(str(error))
    assert results[0] == results[1]


def test_the_shared_files_match_pillow_where_it_is_right(real_data):
    files = [file for file in (real_data / "formats").glob("*/*") if file.name != "LICENSE"]
    assert len(files) > 200
    for file in files:
        image, pixels = ImageOps.exif_transpose(Image.open(file)), read_image(file)
        if image.has_transparency_data:
            continue
        if image.mode.startswith("I"):
            assert error_between(pixels[..., 0], np.asarray(image) / 257).max() <= 0.51, file
        else:
            assert np.array_equal(pixels, image.convert("RGB")), file


def test_the_shared_orientations_agree(real_data):
    pictures = [read_image(file) for file in sorted((real_data / "formats").glob("exif*/*.jpg"))]
    assert (
        max(error_between(picture, pictures[1]).mean() for picture in pictures) < 5
    )  # each shows its own digit
