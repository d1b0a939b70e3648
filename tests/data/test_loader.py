import gc
import random
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from classifiers import build_data_loader
from classifiers.data import EvalTransform, ImageDataset, TrainTransform
from classifiers.utils.errors import UserError
from tests.helpers import wait_for


class Noisy(torch.utils.data.Dataset):
    """Draws from every process-wide generator."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), float(torch.rand(()))]), index


@pytest.fixture(params=["fast", "our source, their transform", "theirs", "noisy"])
def dataset(request, digits):
    theirs = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
    return {
        "fast": lambda: ImageDataset(digits, "val", TrainTransform(16, augment="trivial", shift=2)),
        "our source, their transform": lambda: ImageDataset(digits, "val", theirs),
        "theirs": lambda: ImageFolder(digits / "val", theirs),
        "noisy": Noisy,
    }[request.param]()


def first(loader, count):
    return list(islice(loader, count))


def test_batches_depend_only_on_seed_and_position(dataset):
    expected = first(build_data_loader(dataset, 7, 0, seed=3), 9)
    assert all(len(images) == len(labels) == 7 for images, labels in expected)
    loader = build_data_loader(dataset, num_workers=2, total_batch_size=7, seed=3)
    loader.seek(5)
    for ours, theirs in zip(first(loader, 4), expected[5:]):
        assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1])
    assert not torch.equal(first(build_data_loader(dataset, 7, 0, seed=4), 1)[0][0], expected[0][0])


@pytest.mark.parametrize("workers", [0, 2])
def test_loading_leaves_the_callers_generator_alone(dataset, workers):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    first(build_data_loader(dataset, 4, workers), 2)
    assert torch.equal(torch.get_rng_state(), before)


def test_evaluation_drops_nothing(dataset):
    loader = build_data_loader(dataset, 7, 1, training=False)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert [index for batch in batches for index in batch.indices] == list(range(len(dataset)))
    assert torch.cat([labels for _, labels in batches]).tolist() == [
        label for _, label in map(dataset.__getitem__, range(len(dataset)))
    ]


def test_the_fast_path_gives_torchvisions_samples(digits):
    ours = ImageDataset(digits, "train", EvalTransform(28))
    theirs = ImageFolder(
        digits / "train", T.Compose([T.Resize(32), T.CenterCrop(28), T.PILToTensor()])
    )
    (batch,) = build_data_loader(ours, 1000, training=False)
    assert ours.classes == theirs.classes
    assert list(zip(batch.paths, batch[1].tolist())) == theirs.samples
    assert batch[0].dtype == torch.uint8
    assert (batch[0].int() - torch.stack([image for image, _ in theirs])).abs().max() <= 1


def test_buffers_are_reused_but_never_while_held(digits):
    batches = iter(build_data_loader(ImageDataset(digits, "train", TrainTransform(16)), 4, 2))
    held = [next(batches)[0][1:2], next(batches)[0].numpy()[0]]  # views, not the tensors
    copies = [np.array(view) for view in map(np.asarray, held)]
    addresses = {images.data_ptr() for images, _ in islice(batches, 50)}
    assert len(addresses) <= 6
    assert all(np.array_equal(view, copy) for view, copy in zip(held, copies))


def test_a_dropped_iterator_ends_its_threads(digits):
    first(build_data_loader(ImageDataset(digits), 4, 3), 2)
    gc.collect()
    wait_for(
        lambda: not [thread for thread in threading.enumerate() if "loader" in thread.name], 10
    )


def test_batch_size_decides_the_total():
    dataset = TensorDataset(torch.zeros(5, 1), torch.zeros(5))
    assert build_data_loader(dataset, 3, total_batch_size=64).total_batch_size == 3


def test_samples_that_do_not_stack_are_explained(digits):
    with pytest.raises(UserError, match="transform"):
        first(build_data_loader(ImageFolder(digits / "val"), 2, 1), 1)


@pytest.mark.parametrize("arguments", [{"batch_size": 0}, {"num_workers": -1}, {"repeats": 0}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(UserError, match=next(iter(arguments))):
        build_data_loader(Noisy(), **arguments)
