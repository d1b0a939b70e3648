import random
from collections import Counter

import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import v2

from classifiers.data import TrainTransform
from classifiers.data.augment import Policy, shift
from tests.helpers import photo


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
        len(Counter(op for seed in range(300) for op, _ in policy.draw(32, random.Random(seed))))
        == 14
    )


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
