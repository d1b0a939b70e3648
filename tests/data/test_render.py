"""The fast path against Pillow. docs/loader.md states the bounds that these tests hold."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as T

from classifiers.data import Crop, EvalTransform
from classifiers.data.images import jpeg, open_picture, render
from classifiers.runtime.images import jpeg_header
from classifiers.runtime.images.picture import DecodedPicture
from classifiers.runtime.images.render import FILTERS
from tests.helpers import encode, error_between, photo

needs_kernel = pytest.mark.skipif(not render.kernel, reason="installed without a compiler")
SAMPLINGS = ["4:4:4", "4:2:2", "4:2:0", "4:4:0", "4:1:1", "4:4:1", "grey"]


def jpeg_of(image, sampling, progressive=False):
    if sampling == "grey":
        return encode(image.convert("L"), quality=90, progressive=progressive)
    if sampling in SAMPLINGS[:3]:
        return encode(image, quality=90, subsampling=sampling, progressive=progressive)
    return turbo_encode(image, {"4:4:0": 4, "4:1:1": 5, "4:4:1": 6}[sampling], progressive)


def turbo_encode(image, sampling, progressive):
    """For the samplings that Pillow cannot write."""
    import ctypes as c

    turbo = jpeg.library()
    handle, size, out = turbo.tj3Init(0), c.c_size_t(), c.c_void_p()
    for parameter, value in ((3, 90), (4, sampling), (12, progressive)):
        turbo.tj3Set(handle, parameter, value)
    shape = image.width, 0, image.height, 0
    assert not turbo.tj3Compress8(
        c.c_void_p(handle), image.tobytes(), *shape, c.byref(out), c.byref(size)
    )
    data = c.string_at(out, size.value)
    turbo.tj3Free(out)
    turbo.tj3Destroy(handle)
    return data


@st.composite
def boxes(draw, largest=400):
    width, height = draw(st.integers(1, largest)), draw(st.integers(1, largest))
    w, h = width - draw(st.integers(0, width - 1)), height - draw(st.integers(0, height - 1))
    left, top = draw(st.integers(0, width - w)), draw(st.integers(0, height - h))
    return width, height, (left, top, left + w, top + h)


def drawn(picture, crop, size, method="bilinear", **options):
    out = np.empty((3, size, size), np.uint8)
    render.render(picture, crop, out, method, **options)
    return out.transpose(1, 2, 0)


def pillows(data, box, size, method="bilinear"):
    image = Image.open(io.BytesIO(data)).convert("RGB").crop(box)
    return np.asarray(image.resize((size, size), Image.Resampling[method.upper()]))


def assert_close(error, method):
    """Pillow resizes sideways first, and so clips a bicubic's overshoot at another point."""
    assert error.mean() < 1.5 and (method == "bicubic" or error.max() <= 2)


def test_libjpeg_turbo_3_is_found():
    assert jpeg.library()


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=60)
@given(boxes(), st.booleans(), st.sampled_from([1, 2, 4, 8]))
def test_a_region_has_exactly_the_pixels_of_the_whole(sampling, shape, progressive, reduction):
    width, height, (left, top, right, bottom) = shape
    data = jpeg_of(photo(width, height), sampling, progressive)
    header = jpeg_header.read_header(data)
    left, top, right, bottom = (
        left // reduction,
        top // reduction,
        -(-right // reduction),
        -(-bottom // reduction),
    )
    whole = open_picture(data).whole(reduction).copy()
    region = jpeg.decode_region(data, header, (left, top, right, bottom), reduction)
    assert np.array_equal(region, whole[top:bottom, left:right])
    if reduction == 1:
        assert np.array_equal(whole, Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=60)
@given(
    boxes(),
    st.sampled_from([17, 32, 64, 224]),
    st.booleans(),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_crops_match_pillow(sampling, shape, size, flip, method):
    width, height, box = shape
    data = jpeg_of(photo(width, height, seed=size), sampling)
    ours, expected = (
        drawn(open_picture(data), Crop(box, flip), size, method),
        pillows(data, box, size, method),
    )
    error = error_between(ours, expected[:, ::-1] if flip else expected)
    if min(box[2] - box[0], box[3] - box[1]) < 2 * size:  # decoded at full scale
        assert_close(error, method)
    else:
        assert error.mean() < 4


def test_a_reduced_decode_does_not_shift_the_picture():
    ramp = np.tile(2 * np.arange(128, dtype=np.uint8), (128, 1))
    picture = open_picture(encode(Image.fromarray(ramp), quality=100))
    for left in range(8, 16):
        row = drawn(picture, Crop((left, 0, left + 96, 96)), 12)[5, :, 0]  # decoded at 1/8
        exact = 2 * (left + 3.5 + 8 * np.arange(12))
        assert error_between(row, exact)[1:-1].max() <= 1  # a shift of one pixel would give 2


@settings(max_examples=60)
@given(
    st.integers(1, 500),
    st.integers(1, 500),
    st.sampled_from([0.875, 0.95, 1.0]),
    st.sampled_from(list(FILTERS)[1:]),
)
def test_evaluation_matches_resize_and_centre_crop(width, height, ratio, method):
    image, out = photo(width, height), np.empty((3, 64, 64), np.uint8)
    EvalTransform(64, method, ratio).draw(DecodedPicture(np.asarray(image)), 0, out)
    expected = T.CenterCrop(64)(T.Resize(int(64 / ratio), T.InterpolationMode(method))(image))
    assert_close(error_between(out.transpose(1, 2, 0), expected), method)


@pytest.mark.parametrize("missing", ["kernel", "libjpeg-turbo"])
@settings(max_examples=30)
@given(boxes(), st.booleans())
def test_the_fallbacks_give_the_same_picture(missing, shape, flip):
    width, height, box = shape
    data = jpeg_of(photo(width, height), "4:2:0")
    fast = drawn(open_picture(data), Crop(box, flip), 32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            *((render, "kernel", None) if missing == "kernel" else (jpeg, "library", lambda: None))
        )
        assert error_between(drawn(open_picture(data), Crop(box, flip), 32), fast).max() <= 2


@needs_kernel
@given(boxes(), st.integers(1, 70), st.integers(1, 70), st.booleans(), st.booleans())
def test_the_kernel_is_the_same_with_and_without_simd(shape, out_height, out_width, flip, cubic):
    width, height, box = shape
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    results = np.zeros((2, 3, out_height, out_width), np.uint8)
    for simd in (0, 1):
        render.kernel.resize(
            noise, (box[0] + 0.3, box[1], box[2], box[3] - 0.4), results[simd], flip, cubic, simd
        )
    assert np.array_equal(*results)


@needs_kernel
@pytest.mark.parametrize(
    "box", [(0, 0, 9, 8), (-1, 0, 4, 4), (4, 0, 4, 4), (0, 0, float("nan"), 4)]
)
def test_the_kernel_refuses_a_box_outside_the_pixels(box):
    with pytest.raises(ValueError):
        render.kernel.resize(
            np.zeros((8, 8, 3), np.uint8), box, np.zeros((3, 4, 4), np.uint8), 0, 0
        )
