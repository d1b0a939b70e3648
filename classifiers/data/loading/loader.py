"""`build_data_loader`, and the training and evaluation loaders that it builds."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from detectron2.utils import comm
from torch.utils.data import IterableDataset

from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.labels import rarest_labels
from classifiers.data.datasets.partly_labelled import PartlyLabelled
from classifiers.data.loading.batch import Batch
from classifiers.data.loading.sampler import Step, TrainingOrder, evaluation_steps
from classifiers.data.loading.threaded import BatchPlan, Slots, plan_on_host, prefetch
from classifiers.data.loading.unreadable import MAX_UNREADABLE, UnreadableLog
from classifiers.data.loading.workers import worker_batches
from classifiers.data.transforms.geometry import EvalTransform, TrainTransform, Transform
from classifiers.device import CPU, BufferPool, Device, default_workers
from classifiers.device.distributed import gather_all
from classifiers.utils.errors import require


class Loader:
    """The base of both loaders, which turns the sampler's steps into batches.

    The batches arrive on `device`, so set that attribute before iterating. They come from `source`,
    which is `dataset` with any unlabelled images added.
    """

    training: bool
    max_unreadable: float

    def __init__(
        self, dataset: Any, batch_size: int, num_workers: int, collate_fn: Callable | None
    ) -> None:
        self.dataset, self.batch_size, self.num_workers = dataset, batch_size, num_workers
        self.collate_fn = collate_fn
        self.source = dataset
        if isinstance(dataset, PartlyLabelled):
            self.dataset = dataset = dataset.labelled
        self.device: Device = CPU
        self.unreadable = UnreadableLog(self.source)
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
        """Called for every batch, so that a subclass can act on its unreadable images."""
        pass

    def load(self, steps: Iterable[Step]) -> Iterator[Any]:
        """Yields one batch for each of `steps`."""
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
    """Yields this process's part of the dataset once, leaving out unreadable images."""

    training = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        num_workers: int,
        collate_fn: Callable | None,
        max_unreadable: float = MAX_UNREADABLE,
    ) -> None:
        super().__init__(dataset, batch_size, num_workers, collate_fn)
        self.max_unreadable = max_unreadable
        self.failed: set[int] = set()  # the unreadable images of the latest pass, on this rank

    def load(self, steps: Iterable[Step]) -> Iterator[Any]:
        self.failed = set()
        return super().load(steps)

    def _check(self, indices: list[int], failures: dict[int, str]) -> None:
        self.failed.update(failures)

    def require_readable(self, failed: set[int], num_tried: int, key: str | None = None) -> None:
        """Checks that enough images were readable for the scores to be meaningful.

        Args:
            failed: the indices of the unreadable images.
            num_tried: the number of images that the loader tried to read.
            key: the config key that sets the limit, for the error message.

        Raises:
            UserError: if too many images are unreadable, or all the images of a class are.
        """
        self.unreadable.check_share(failed, num_tried, self.max_unreadable, key)
        self.unreadable.check_classes(failed, self.max_unreadable, key)

    def _steps(self) -> list[Step]:
        rank, world_size = comm.get_rank(), comm.get_world_size()
        return evaluation_steps(len(self.dataset), self.batch_size, rank, world_size)

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[Any]:
        return self.load(self._steps())


class TrainLoader(Loader):
    """Yields full batches endlessly, as detectron2's loaders do.

    An unreadable image is replaced by another one from the dataset.
    """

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
        interpolation = self.transform.interpolation if self.transform else None
        require(
            pipeline == "cpu" or interpolation in ("bilinear", "bicubic"),
            "pipeline=gpu needs one of our datasets and transforms, with bilinear or bicubic "
            "interpolation.",
        )
        self.seek(0)

    def seek(self, step: int, num_steps: int | None = None) -> None:
        """Makes the next iterator start at `step`.

        `num_steps` is the length of the run, which progressive resizing needs.
        """
        self._start, self._num_steps = step, num_steps

    def __iter__(self) -> Iterator[Any]:
        return self.load(self.order.steps(self._start, comm.get_rank(), comm.get_world_size()))

    def _plan(self, transform: Transform, step: Step, buffers: BufferPool) -> BatchPlan[Batch]:
        size = transform.size_at(step.number / self._num_steps if self._num_steps else 1)
        slots = Slots(self.source, step, replace=True)
        if self.pipeline == "gpu":
            from classifiers.data.loading.gpu_pipeline import plan_on_device  # imports torchvision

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
    max_unreadable: float = MAX_UNREADABLE,
    pipeline: str = "cpu",
    collate_fn: Callable | None = None,
    unlabelled: str | os.PathLike[str] | None = None,
    max_unlabelled: int | None = None,
    distinct_crops: int | None = None,
) -> Any:
    """Builds a loader of `(images, labels)` batches for this process.

    An `ImageSource` with one of our transforms, or with none, takes the fast path: threads decode
    its images into uint8 batches. Any other dataset or transform runs in worker processes, as with
    PyTorch's `DataLoader`.

    Args:
        dataset: any dataset that has a length and can be indexed.
        batch_size: the batch size of each process. It takes precedence over `total_batch_size`.
        num_workers: the number of threads or processes. The default is the number of cores that
            this process may use, up to 16.
        training: whether to yield shuffled batches endlessly, or every image once and in order.
        total_batch_size: the batch size summed over all processes. If neither size is given,
            training uses 16 to 128, depending on the size of the dataset, and evaluation uses 64
            for each process.
        seed: decides the order and the augmentation. The default is torch's seed on rank 0.
        repeats: for repeated augmentation, how many times each sampled image appears.
        balanced: whether to sample every class equally often.
        max_unreadable: the fraction of unreadable images above which training or evaluation stops.
        pipeline: where training images are decoded and resized, `cpu` or `gpu`. Evaluation always
            uses the CPU, so that scores do not depend on this setting.
        collate_fn: merges a list of samples into a batch. The fast path does not accept one.
        unlabelled: a folder of further training images, for `model.teacher` to label.
        max_unlabelled: use only a random sample of this many of those.
        distinct_crops: repeat about this many augmented images in all, and at least one of each
            image, instead of drawing new ones in each epoch. A teacher's outputs are then cached.

    Returns:
        A `TrainLoader`, or an `EvalLoader` if `training` is false.

    Raises:
        UserError: if the dataset is empty or cannot be indexed, if an argument is out of range, or
            if the training batch does not divide evenly among the processes.
    """
    require(
        hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset),
        "build_data_loader needs a dataset with a length and indices. An iterable of batches can "
        "be dataloader.train itself.",
    )
    require(len(dataset), "The dataset is empty.")
    sizes = dict(batch_size=batch_size, total_batch_size=total_batch_size, repeats=repeats)
    sizes |= dict(max_unlabelled=max_unlabelled, distinct_crops=distinct_crops)
    for name, value in sizes.items():
        require(value is None or value > 0, f"{name} must be positive, not {value}.")
    workers = default_workers() if num_workers is None else num_workers
    require(workers >= 0, f"num_workers must not be negative, but is {workers}.")
    world_size = comm.get_world_size()

    if not training:
        per_process = -(-total_batch_size // world_size) if total_batch_size else 64
        return EvalLoader(dataset, batch_size or per_process, workers, collate_fn, max_unreadable)

    if unlabelled is not None:
        require(
            isinstance(dataset, ImageSource)
            and isinstance(dataset.transform, Transform | None)
            and not balanced,
            "Unlabelled images need one of our datasets and transforms, and balanced=false.",
        )
        dataset = PartlyLabelled(dataset, unlabelled, max_unlabelled)
    total = (
        batch_size * world_size
        if batch_size
        else total_batch_size or _default_batch_size(len(dataset))
    )
    rounded_down = total // world_size * world_size
    require(
        total == rounded_down,
        f"The training batch of {total} does not divide among {world_size} processes. Set "
        f"dataloader.train.total_batch_size to a multiple of {world_size}, such as "
        f"{rounded_down or world_size}.",
    )
    if seed is None or seed < 0:
        seed = gather_all(torch.initial_seed())[0]
    labels = rarest_labels(dataset) if balanced else None
    views = distinct_crops and max(1, round(distinct_crops / len(dataset)))
    order = TrainingOrder(len(dataset), total, seed, repeats, labels, views)
    return TrainLoader(dataset, order, workers, collate_fn, max_unreadable, pipeline)


def _default_batch_size(num_images: int) -> int:
    """Returns 16, 32, 64 or 128: the larger the dataset, the larger the batch."""
    return 16 << sum(num_images >= bound for bound in (2_000, 20_000, 80_000))
