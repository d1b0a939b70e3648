import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import rand_augment_transform
from torchvision.transforms import v2

from classifiers.data import TrainTransform
from classifiers.data.images import render
from classifiers.data.transforms.augment import (
    OPERATIONS,
    Policy,
    TimmPolicy,
    apply_operations,
    choices,
    shift,
    timm_choices,
)
from classifiers.data.transforms.device_operations import WITHOUT_WAITING
from classifiers.data.transforms.torchvision_operations import BY_NAME
from tests.helpers import error_between, photo


@pytest.mark.parametrize(
    "name, theirs", [("trivial", v2.TrivialAugmentWide), ("rand", v2.RandAugment)]
)
def test_policies_change_images_as_torchvisions_do(name, theirs):
    torch.manual_seed(0)
    image, policy = photo(32, 32), Policy(name, 2, 9)
    pixels, reference = v2.functional.pil_to_tensor(image).contiguous(), theirs(interpolation=2)
    ours = [policy(pixels, random.Random(seed)) for seed in range(1000)]
    expected = [v2.functional.pil_to_tensor(reference(image)) for _ in range(1000)]
    changes = [
        [(x.float() - pixels).abs().mean().item() for x in results] for results in (ours, expected)
    ]
    assert ks_2samp(*changes).pvalue > 0.001
    assert (
        len(
            Counter(op for seed in range(300) for op, _ in policy.draw(32, 32, random.Random(seed)))
        )
        == 14
    )


@pytest.mark.parametrize(
    "name, theirs", [("trivial", v2.TrivialAugmentWide), ("rand", v2.RandAugment)]
)
def test_every_result_of_torchvisions_policy_is_one_of_ours(name, theirs):
    torch.manual_seed(0)
    image = photo(45, 31)
    pixels = v2.functional.pil_to_tensor(image)
    ours = {
        apply_operations(pixels, [(operation, sign * amount)]).numpy().tobytes()
        for operation, amounts, signed in choices(name, 31, 45)
        for amount in amounts
        for sign in (1, -1)[: 1 + signed]
    }
    for n in range(620):
        options = dict(num_ops=1, magnitude=n % 31) if name == "rand" else {}
        result = theirs(interpolation=2, **options)(image)
        assert v2.functional.pil_to_tensor(result).numpy().tobytes() in ours


@pytest.mark.skipif(not render.kernel, reason="installed without a compiler")
@pytest.mark.parametrize("code, name", list(enumerate(OPERATIONS)))
def test_the_kernels_operations_are_pillows_to_the_bit(code, name):
    rng = np.random.default_rng(code)
    amounts = {0.0}
    for policy in ("trivial", "rand"):
        for operation, values, signed in choices(policy, 90, 90):
            if operation == name:
                amounts |= {*values, *(-value for value in values if signed)}
    for level, sign in itertools.product(np.linspace(0, 1, 12).tolist(), (1, -1)):
        amounts |= {value for known, value in timm_choices(level, sign, 90, 90) if known == name}
    if name == "Rotate":
        amounts |= {180, -180, 270, 360, 1e-9, *rng.uniform(-400, 400, 30).tolist()}
    for amount in sorted(amounts) * (2 if len(amounts) > 1 else 60):
        height, width = (rng.integers(1, rng.choice([4, 70, most])) for most in (70, 300))
        low, high = sorted(rng.integers(0, 256, 2))
        pixels = rng.integers(low, high + 1, (height, width, 3), np.uint8)
        if rng.random() < 0.5:  # flat areas, where interpolation lands on whole levels
            pixels = pixels // 64 * 85
        expected = np.asarray(BY_NAME[name](Image.fromarray(pixels), amount))
        for simd in (False, True):
            ours = pixels.transpose(2, 0, 1).copy()
            render.kernel.operate(ours, code, amount, simd)
            assert np.array_equal(ours.transpose(1, 2, 0), expected), (amount, pixels.shape, simd)


def timms(config):
    return rand_augment_transform(config, dict(img_mean=(124, 116, 104), interpolation=2))


@pytest.mark.parametrize("magnitude", [0, 1.3, 5.77, 6.41, 10])
def test_timms_operations_are_ours(magnitude):
    image = photo(45, 31)
    pixels = v2.functional.pil_to_tensor(image)
    ours = [
        apply_operations(pixels, [choice]).permute(1, 2, 0).numpy()
        for sign in (1, -1)
        for choice in timm_choices(magnitude / 10, sign, 31, 45)
    ]
    operations = timms("rand-p1-inc1").ops
    assert len(ours) == 2 * len(operations)
    for operation in operations * 6:
        operation.magnitude = magnitude
        expected = np.asarray(operation(image), int)  # an amount's last bit may differ
        assert min(np.abs(expected - result).max() for result in ours) <= 1, operation


def test_timms_policy_changes_images_as_much_and_as_often():
    random.seed(0), np.random.seed(0)
    image, reference = photo(24, 24), timms("rand-m6-mstd0.5-inc1")
    pixels = v2.functional.pil_to_tensor(image)
    ours = [TimmPolicy(2, 6)(pixels, random.Random(seed)) for seed in range(2000)]
    expected = [v2.functional.pil_to_tensor(reference(image)) for _ in range(2000)]
    changes = [[(x.float() - pixels).abs().mean().item() for x in xs] for xs in (ours, expected)]
    assert ks_2samp(*changes).pvalue > 0.001
    draws = TimmPolicy(30_000, 6).draw(24, 24, random.Random(0))
    magnitudes = [abs(degrees) / 3 for name, degrees in draws if name == "RotateOnMean"]
    assert (np.mean(magnitudes), np.std(magnitudes)) == pytest.approx((6, 0.5), abs=0.05)


def test_timms_operations_on_a_devices_tensors_are_close():
    pixels = v2.functional.pil_to_tensor(photo(64, 48))
    for name, amount in timm_choices(0.63, -1, 48, 64):
        expected = apply_operations(pixels, [(name, amount)]).float()
        assert (BY_NAME[name](pixels, amount) - expected).abs().mean() < 1.5, name


def test_without_the_kernel_the_pixels_are_the_same(monkeypatch):
    pixels, policy = v2.functional.pil_to_tensor(photo(40, 30)), Policy("rand", 3, 12)
    expected = [policy(pixels, random.Random(seed)) for seed in range(60)]
    monkeypatch.setattr(render, "kernel", None)
    assert all(torch.equal(policy(pixels, random.Random(n)), expected[n]) for n in range(60))


@pytest.mark.parametrize("name", WITHOUT_WAITING)
def test_the_devices_operations_are_torchvisions(name):
    plain = name.removesuffix("OnMean")
    (amounts,) = (values for each, values, _ in choices("trivial", 31, 45) if each == plain)
    for size in ((45, 31), (16, 16), (2, 5)):
        pixels = v2.functional.pil_to_tensor(photo(*size))
        pixels[2] = 90  # a flat channel
        before = pixels.clone()
        for amount in (sign * amount for amount in amounts[::5] for sign in (1, -1)):
            ours, expected = WITHOUT_WAITING[name](pixels, amount), BY_NAME[name](before, amount)
            assert ours.dtype == torch.uint8 and error_between(ours, expected).max() <= 1
        assert torch.equal(pixels, before)


def test_shift_reaches_every_offset():
    image = torch.arange(81, dtype=torch.uint8).view(1, 9, 9)
    centres = {int(shift(image, 1, random.Random(seed))[0, 4, 4]) for seed in range(200)}
    assert centres == set(image[0, 3:6, 3:6].flatten().tolist())


def test_progressive_resizing_ends_at_the_full_size():
    transform = TrainTransform(224, start_size=128)
    assert [transform.size_at(share) for share in (0, 0.3, 0.6, 0.8, 1)] == [
        128,
        160,
        192,
        224,
        224,
    ]
