"""Heatmaps land on an object whose place is known, whatever the preprocessing did to it."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from classifiers.data import EvalTransform, ImageDataset, TrainTransform
from classifiers.data.images import open_picture
from classifiers.inference.heatmaps import explain, overlay
from classifiers.modeling import ClassificationNet, build_network
from classifiers.utils.errors import UserError
from tests.helpers import ROOT, encode

RED, GREEN = 0, 1
TRANSFORMS = {
    "crop": dict(size=64, crop_ratio=0.8),
    "squash": dict(size=64, squash=True),
    "squash and crop": dict(size=64, squash=True, squash_crop_ratio=0.8),
    "pad": dict(size=64, pad=True),
    "wide": dict(size=(48, 96), crop_ratio=1.0),
    "tall and padded": dict(size=(96, 48), pad=True),
    "border": dict(size=64, crop_ratio=1.4),
    "squash and border": dict(size=64, squash=True, squash_crop_ratio=1.4),
}


@pytest.fixture(scope="module")
def model():
    """Its classes are how red and how green the image is."""
    colours = nn.Conv2d(3, 2, 1, bias=False)
    colours.weight.data = torch.tensor([[1.0, -1, 0], [-1, 1, 0]]).view(2, 3, 1, 1)
    layers = nn.AvgPool2d(2), colours, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return ClassificationNet(nn.Sequential(*layers), 0.5, 0.5)


def scene(orientation=1):
    """A file's picture with a red and a smaller green square, and how Pillow shows it."""
    image, exif = Image.new("RGB", (240, 180), "grey"), Image.Exif()
    image.paste("red", (70, 50, 94, 74))
    image.paste("lime", (140, 105, 158, 123))
    exif[0x0112] = orientation
    data = encode(image, exif=exif, quality=95)
    image.info["exif"] = exif.tobytes()
    return open_picture(data), np.asarray(ImageOps.exif_transpose(image))


def centre(weights):
    return [np.average(places, weights=weights) for places in np.indices(weights.shape)]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_class_is_found_where_it_is_in_the_upright_picture(model, name):
    for orientation in range(1, 9):
        picture, upright = scene(orientation)
        for target, channel in ((None, RED), (RED, RED), (GREEN, GREEN)):
            heat = explain(model, picture, EvalTransform(**TRANSFORMS[name]), target)
            assert heat.dtype == np.float32 and heat.shape == upright.shape[:2]
            assert heat.min() >= 0 and heat.max() == 1
            square = upright[..., channel] == 255
            assert square.flat[heat.argmax()]
            assert centre(heat * (heat > 0.3)) == pytest.approx(centre(square), abs=2.5)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_zero_is_for_what_the_network_is_not_shown(model, name):
    transform = EvalTransform(**TRANSFORMS[name], interpolation="nearest")
    ramps = np.dstack([*np.indices((180, 240)) + 1, np.zeros((180, 240))]).astype(np.uint8)
    picture = open_picture(encode(Image.fromarray(ramps), "PNG"))
    shown = np.empty((3, *np.broadcast_to(transform.size, 2)), np.uint8)
    transform.draw(picture, 0, shown)  # each pixel says where it came from
    seen = explain(model, picture, transform).nonzero()
    for places, plane in zip(seen, shown):
        came_from = plane[plane > 0] - 1
        assert places.min() == pytest.approx(int(came_from.min()), abs=3)
        assert places.max() == pytest.approx(int(came_from.max()), abs=3)


def test_the_overlay_colours_the_hot_dims_the_unseen_and_leaves_the_rest(model):
    picture, upright = scene(6)
    heat = explain(model, picture, EvalTransform(64, crop_ratio=0.8), GREEN)
    pixels = np.asarray(overlay(picture, heat)).astype(int)
    assert pixels.shape == upright.shape
    red, green, blue = pixels[np.unravel_index(heat.argmax(), heat.shape)]
    assert min(red, green) > 200 and blue < 100
    assert pixels[heat == 0].max() < 50
    cold = (heat > 0) & (heat < 0.001) & (upright == 128).all(2)
    assert np.median(pixels[cold]) == 128


def test_max_side_shrinks_the_map_and_the_overlay_alike(model):
    picture, transform = scene(6)[0], EvalTransform(64)
    whole, small = explain(model, picture, transform), explain(model, picture, transform, None, 80)
    assert small.shape == (80, 60) and abs(small - whole[1::3, 1::3]).mean() < 0.005
    one, other = (np.asarray(overlay(picture, heat, 80)).astype(int) for heat in (whole, small))
    assert one.shape == (80, 60, 3) and np.median(abs(one - other)) == 0
    assert explain(model, picture, transform, max_side=1000).shape == whole.shape


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
@pytest.mark.parametrize("name", ["crop", "pad", "border"])
def test_a_sliver_gets_a_map(model, size, name):
    picture = open_picture(encode(Image.new("RGB", size, "red"), "PNG"))
    heat = explain(model, picture, EvalTransform(**TRANSFORMS[name]), max_side=50)
    assert 0 < heat.max() <= 1 and overlay(picture, heat, 50).size == heat.shape[::-1]


def test_what_has_no_heatmap_is_refused(model):
    picture, transform = scene()[0], EvalTransform(8)
    flat = ClassificationNet(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)))
    for arguments, cause in (
        ((model, picture, lambda image: image), "custom transform"),
        ((model, picture, TrainTransform(8)), "custom transform"),
        ((model.model, picture, transform), "Only a ClassificationNet"),
        ((flat, picture, transform), "none of its layers puts out a feature map"),
        ((model, picture, transform, 2), "from 0 to 1, not 2"),
        ((model, picture, transform, -1), "from 0 to 1, not -1"),
        ((model, picture, transform, 0, 0), "max_side must be positive"),
    ):
        with pytest.raises(UserError, match=cause):
            explain(*arguments)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "hf/facebook/dinov2-small"])
def test_peaks_fall_on_a_photo_in_a_quarter_of_a_blank_canvas(real_data, name):
    flowers, transform = ImageDataset(real_data / "flowers", "val"), EvalTransform(224)
    photos = [Image.fromarray(flowers.open(n).upright()) for n in range(0, len(flowers), 2)]
    model = ClassificationNet(build_network(name, True, None if "resnet" in name else 5)).eval()
    if "dinov2" in name:  # it has no head, so each class gets the direction of its mean
        images = np.empty((len(photos), 3, 224, 224), np.uint8)
        for n, image in enumerate(images):
            transform.draw(flowers.open(2 * n), 0, image)
        with torch.no_grad():
            features, labels = model.features(torch.from_numpy(images)), flowers.labels[::2]
            means = torch.stack([features[labels == label].mean(0) for label in range(5)])
            model.model.classifier.weight.copy_(means - means.mean(0))
            model.model.classifier.bias.copy_(-(means - means.mean(0)) @ means.mean(0))
    alone = runpy.run_path(ROOT / "benchmarks/heatmaps.py")["alone"]
    assert np.mean(alone(model, transform, photos, None)) >= 0.8
