"""Rectangles, padding, and the further augmentations."""

import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from classifiers.data import EvalTransform, TrainTransform
from classifiers.data.images import open_picture
from classifiers.utils.errors import UserError
from tests.data.test_formats import PHOTO, oriented
from tests.helpers import encode, error_between

PICTURE = open_picture(encode(PHOTO, "PNG"))


def drawn(transform, seed=0, picture=PICTURE):
    out = np.full((3, *np.broadcast_to(transform.size, 2)), 77, np.uint8)
    transform.draw(picture, seed, out)
    return out.transpose(1, 2, 0)


@pytest.mark.parametrize(
    "size, options, resized, corner",
    [
        ((20, 60), dict(crop_ratio=0.75), (80, 60), (10, 20)),
        ((60, 20), dict(crop_ratio=1), (80, 60), (30, 0)),
        ((20, 60), dict(crop_ratio=1.5), (40, 30), (-10, 5)),
        ((20, 60), dict(squash=True), (60, 20), (0, 0)),
        ((20, 60), dict(squash=True, squash_crop_ratio=0.5), (120, 40), (30, 10)),
        ((30, 60), dict(pad=True, squash=True), (40, 30), (-10, 0)),
        ((60, 40), dict(pad=True), (40, 30), (0, -15)),
    ],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_evaluation_is_pillows_resize_and_crop(size, options, resized, corner, orientation):
    box = (*corner, corner[0] + size[1], corner[1] + size[0])
    ours = drawn(EvalTransform(size, **options), 0, open_picture(oriented(orientation, "PNG")))
    assert error_between(ours, PHOTO.resize(resized, Image.BILINEAR).crop(box)).max() <= 2


def test_padded_training_keeps_the_whole_image():
    whole = ImageOps.pad(PHOTO, (64, 64), Image.BILINEAR)
    errors = np.array(
        [
            [error_between(ours, one).max() for one in (whole, ImageOps.mirror(whole))]
            for ours in (drawn(TrainTransform(64, pad=True), seed) for seed in range(8))
        ]
    )
    assert errors.min(1).max() <= 2 and set(errors.argmin(1)) == {0, 1}


def test_crops_have_the_shape_of_the_output():
    for seed in range(100):
        left, top, right, bottom = TrainTransform((32, 128)).crop(900, 250, random.Random(seed)).box
        assert 2.9 < (right - left) / (bottom - top) < 5.4


@pytest.mark.parametrize("start", [32, [32, 96]])
def test_a_rectangle_grows(start):
    transform = TrainTransform([64, 192], start_size=start)
    sizes = [transform.size_at(share) for share in (0, 0.3, 0.6, 1)]
    assert sizes == [(32, 96), (40, 128), (48, 160), (64, 192)]


@pytest.mark.parametrize("augment", ["rand", "trivial"])
def test_policies_take_rectangles(augment):
    transform = TrainTransform((24, 56), augment=augment, shift=30)
    assert len({drawn(transform, seed).tobytes() for seed in range(30)}) == 30


@pytest.mark.parametrize("seed", range(6))
def test_flips_rotation_and_jitter_are_pillows(seed):
    plain = dict(size=(60, 80), scale=None)
    image, rng = Image.fromarray(drawn(TrainTransform(**plain), seed)), random.Random(seed)
    rng.random()  # the mirroring
    image = ImageOps.flip(image) if rng.random() < 0.5 else image
    image = image.rotate(rng.uniform(-30, 30), Image.BILINEAR)
    for enhance in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhance(image).enhance(1 + rng.uniform(-0.4, 0.4))
    ours = drawn(TrainTransform(**plain, vertical_flip=0.5, rotation=30, color_jitter=0.4), seed)
    assert error_between(ours, image).mean() < 3


@pytest.mark.parametrize(
    "options",
    [
        dict(size=[32]),
        dict(size=[32, 0]),
        dict(size=[32, 1.5]),
        dict(start_size=[300, 8]),
        dict(vertical_flip=2),
        dict(rotation=-1),
        dict(color_jitter=-1),
        dict(intensity_range=[5, 5]),
        dict(intensity_range="auto"),
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        TrainTransform(**options)
