"""`build_data_loader`, and the two loaders it builds."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from detectron2.utils import comm
from torch.utils.data import IterableDataset

from classifiers.data.batch import Batch
from classifiers.data.labels import rarest_labels
from classifiers.data.sampler import Step, TrainingOrder, evaluation_steps
from classifiers.data.sources import ImageSource
from classifiers.data.threaded import BatchPlan, Slots, plan_on_host, prefetch
from classifiers.data.transforms import EvalTransform, TrainTransform, Transform
from classifiers.data.unreadable import UnreadableLog
from classifiers.data.workers import worker_batches
from classifiers.device import CPU, BufferPool, Device, default_workers
from classifiers.device.distributed import gather_all
from classifiers.errors import require


class Loader:
    """Turns steps into batches, on `device`: set it before iterating."""

    training: bool

    def __init__(
        self, dataset: Any, batch_size: int, num_workers: int, collate_fn: Callable | None
    ) -> None:
        self.dataset, self.batch_size, self.num_workers = dataset, batch_size, num_workers
        self.collate_fn = collate_fn
        self.device: Device = CPU
        self.unreadable = UnreadableLog(dataset)
        self.transform: Transform | None = None  # set on the fast path only
        if isinstance(dataset, ImageSource):
            transform = dataset.transform or (
                TrainTransform() if self.training else EvalTransform()
            )
            self.transform = transform if isinstance(transform, Transform) else None
        require(not (self.transform and collate_fn), "The fast path takes no collate_fn.")

    def _plan(self, transform: Transform, step: Step, buffers: BufferPool) -> BatchPlan[Batch]:
        return plan_on_host(
            Slots(self.dataset, step, self.training), transform, transform.size, buffers
        )

    def _check(self, indices: list[int], failures: dict[int, str]) -> None:
        pass

    def load(self, steps: Iterable[Step]) -> Iterator[Any]:
        pinned, workers = self.device.is_gpu, self.num_workers
        if transform := self.transform:
            buffers = BufferPool(pinned)
            batches = prefetch((self._plan(transform, step, buffers) for step in steps), workers)
            loaded: Iterator = ((batch, batch.indices, batch.unreadable) for batch in batches)
        else:
            collate = self.collate_fn
            loaded = worker_batches(self.dataset, steps, workers, collate, self.training, pinned)
        for data, indices, failures in loaded:
            self.unreadable.note(failures)
            self._check(indices, failures)
            yield data.to(self.device) if isinstance(data, Batch) and pinned else data


class EvalLoader(Loader):
    """This process's share of the dataset, once. Unreadable images are left out and reported."""

    training = False

    def _steps(self) -> list[Step]:
        rank, world_size = comm.get_rank(), comm.get_world_size()
        return evaluation_steps(len(self.dataset), self.batch_size, rank, world_size)

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[Any]:
        return self.load(self._steps())


class TrainLoader(Loader):
    """Full batches without end, as detectron2's loaders give. Unreadable images are replaced."""

    training = True

    def __init__(
        self,
        dataset: Any,
        order: TrainingOrder,
        num_workers: int,
        collate_fn: Callable | None,
        max_unreadable: float,
        pipeline: str,
    ) -> None:
        self.total_batch_size = order.total_batch_size
        batch_size = self.total_batch_size // comm.get_world_size()
        super().__init__(dataset, batch_size, num_workers, collate_fn)
        self.order, self.max_unreadable, self.pipeline = order, max_unreadable, pipeline
        require(pipeline in ("cpu", "gpu"), f"pipeline must be cpu or gpu, not {pipeline!r}.")
        require(
            pipeline == "cpu" or getattr(self.transform, "interpolation", "").startswith("bi"),
            "pipeline=gpu needs one of our datasets and transforms, resizing bilinear or bicubic.",
        )
        self.seek(0)

    def seek(self, step: int, num_steps: int | None = None) -> None:
        """Makes the next iterator start at `step`. Progressive resizing needs the run's length."""
        self._start, self._num_steps = step, num_steps

    def __iter__(self) -> Iterator[Any]:
        return self.load(self.order.steps(self._start, comm.get_rank(), comm.get_world_size()))

    def _plan(self, transform: Transform, step: Step, buffers: BufferPool) -> BatchPlan[Batch]:
        size = transform.size_at(step.number / self._num_steps if self._num_steps else 1)
        slots = Slots(self.dataset, step, replace=True)
        if self.pipeline == "gpu":
            from classifiers.data.hybrid import plan_on_device  # imports torchvision

            return plan_on_device(slots, transform, size, self.device)
        return plan_on_host(slots, transform, size, buffers)

    def _check(self, indices: list[int], failures: dict[int, str]) -> None:
        complete = len(indices) == self.batch_size
        self.unreadable.check(failures, len(indices), self.max_unreadable, complete)


def build_data_loader(
    dataset: Any,
    batch_size: int | None = None,
    num_workers: int | None = None,
    training: bool = True,
    *,
    total_batch_size: int | None = None,
    seed: int | None = None,
    repeats: int = 1,
    balanced: bool = False,
    max_unreadable: float = 0.1,
    pipeline: str = "cpu",
    collate_fn: Callable | None = None,
) -> Any:
    """A loader of `(images, labels)` batches for this process.

    An `ImageSource` with one of our transforms, or none, takes the fast path and gives uint8
    images. Any other dataset or transform runs in worker processes.

    Args:
        batch_size: images a process. When set, it decides the total.
        num_workers: threads or processes. By default, the cores that this process may use.
        total_batch_size: images a step, over all processes. With neither size, training takes 16
            to 128, by the size of the dataset, and evaluation 64 a process.
        seed: decides the order and the augmentation. By default, torch's seed on rank 0.
        repeats: repeated augmentation: how many times each drawn image appears.
        balanced: draw every class equally often.
        max_unreadable: the share of unreadable images at which training stops.
        pipeline: where training images are decoded and resized, `cpu` or `gpu`. Evaluation always
            uses the host, so that scores do not depend on it.
    """
    require(
        hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset),
        "build_data_loader needs a dataset with a length and indices. An iterable of batches can "
        "be dataloader.train itself.",
    )
    require(len(dataset), "The dataset is empty.")
    sizes = dict(batch_size=batch_size, total_batch_size=total_batch_size, repeats=repeats)
    for name, value in sizes.items():
        require(value is None or value > 0, f"{name} must be positive, not {value}.")
    workers = default_workers() if num_workers is None else num_workers
    require(workers >= 0, f"num_workers must not be negative, but is {workers}.")
    world_size = comm.get_world_size()

    if not training:
        share = -(-total_batch_size // world_size) if total_batch_size else 64
        return EvalLoader(dataset, batch_size or share, workers, collate_fn)

    total = batch_size * world_size if batch_size else total_batch_size or _batch_for(len(dataset))
    below = total // world_size * world_size
    require(
        total == below,
        f"The training batch of {total} does not divide among {world_size} processes. Set "
        f"dataloader.train.total_batch_size to a multiple of {world_size}, such as "
        f"{below or world_size}.",
    )
    if seed is None or seed < 0:
        seed = gather_all(torch.initial_seed())[0]
    labels = rarest_labels(dataset) if balanced else None
    order = TrainingOrder(len(dataset), total, seed, repeats, labels)
    return TrainLoader(dataset, order, workers, collate_fn, max_unreadable, pipeline)


def _batch_for(images: int) -> int:
    return 16 << sum(images >= bound for bound in (2_000, 20_000, 80_000))
