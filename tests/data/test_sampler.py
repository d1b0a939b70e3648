from collections import Counter
from itertools import islice

import numpy as np
import pytest

from classifiers.data.loading.sampler import TrainingOrder, evaluation_steps, scramble


def take(order, count, start=0, **place):
    return list(islice(order.steps(start, **place), count))


def test_the_hash_is_splitmix64():
    assert int(scramble(0)[0]) == 0xE220A8397B1DCDAF  # its published first output for seed 0


def test_the_order_never_changes():
    """Checkpoints of earlier releases resume into it."""
    assert take(TrainingOrder(10, 4, seed=1), 1, start=2)[0].indices == [0, 3, 7, 6]


@pytest.mark.parametrize("size, batch", [(10, 4), (3, 8), (12, 12)])
def test_each_epoch_has_each_image_once(size, batch):
    stream = [
        index for step in take(TrainingOrder(size, batch, 0), 3 * size) for index in step.indices
    ]
    epochs = np.reshape(stream, (-1, size))
    assert (np.sort(epochs) == np.arange(size)).all()
    assert len(set(map(tuple, epochs))) > 1


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_step_is_the_same_from_any_start_and_for_any_processes(repeats):
    whole = take(TrainingOrder(50, 12, 7, repeats), 9)[-1]
    for world in (2, 3):
        parts = [
            take(TrainingOrder(50, 12, 7, repeats), 1, 8, rank=r, world_size=world)[0]
            for r in range(world)
        ]
        assert [index for part in parts for index in part.indices] == whole.indices
        assert [seed for part in parts for seed in part.seeds] == whole.seeds


def test_a_late_start_replays_nothing():
    assert len(take(TrainingOrder(1000, 8, 0), 1, start=10**12)[0].indices) == 8


def test_repeats_come_with_their_own_seeds_and_apart():
    step = take(TrainingOrder(1000, 64, 0, repeats=4), 1)[0]
    assert set(Counter(step.indices).values()) == {4}
    assert len(set(step.seeds)) == 64
    assert np.mean(np.diff(step.indices) == 0) < 0.2


def test_balanced_sampling_draws_classes_equally():
    labels = np.repeat([0, 1, 2], [900, 90, 10])
    drawn = [
        i for step in take(TrainingOrder(1000, 100, 0, labels=labels), 60) for i in step.indices
    ]
    assert np.bincount(labels[drawn]) / 6000 == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize("size, world", [(10, 1), (10, 3), (2, 5)])
def test_evaluation_covers_each_image_once(size, world):
    steps = [step for rank in range(world) for step in evaluation_steps(size, 4, rank, world)]
    assert sorted(index for step in steps for index in step.indices) == list(range(size))
