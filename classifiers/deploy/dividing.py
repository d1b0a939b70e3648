"""Divides the images of a prediction among the processes of a job."""

import itertools
from collections.abc import Iterator

from detectron2.utils import comm

from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.deploy.predictor import Predictor
from classifiers.device.distributed import gather_all
from classifiers.runtime.results import Prediction


def stream_together(predictor: Predictor, images: LooseImages, top_k: int) -> Iterator[Prediction]:
    """Yields every image's result in order, on every rank. All ranks must exhaust it.

    The ranks take whole batches in turn, and exchange their results after each round. So the
    batches are those of a single process, and no rank holds more than a round.
    """
    size, rank, count = predictor.batch_size, comm.get_rank(), comm.get_world_size()
    own = predictor.stream(images, top_k, rank, count)
    for _ in range(0, len(images), size * count):
        for part in gather_all(list(itertools.islice(own, size))):
            yield from part
    yield from own  # it has no more, but this lets the loader finish
