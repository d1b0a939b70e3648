"""The loaders that `benchmark-loader` compares.

Each reads the same files, takes the same kind of random crop, resizes it with antialiasing, flips
it, applies the policy of augmentation if there is one, and ends in a normalised float batch on the
device.
"""

import contextlib
import importlib.util
import io
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import timm.data
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import InterpolationMode, v2

from classifiers.benchmark.timing import Contender
from classifiers.data import EvalTransform, ImageDataset, TrainTransform, build_data_loader
from classifiers.data.loading.sampler import TrainingOrder
from classifiers.device import Device
from classifiers.modeling.classification_net import IMAGENET_MEAN, IMAGENET_STD, Normalize
from classifiers.utils.errors import UserError
from classifiers.utils.sizes import shape_of


@dataclass
class Workload:
    """The work that every loader in a comparison has to do."""

    dataset: ImageDataset
    transform: TrainTransform
    batch_size: int
    workers: int
    device: Device

    @property
    def crop(self) -> dict[str, Any]:
        """The arguments of torchvision's RandomResizedCrop."""
        transform = self.transform
        method = InterpolationMode(transform.interpolation)
        return dict(
            size=transform.size,
            scale=transform.scale or (1, 1),
            ratio=transform.ratio,
            interpolation=method,
        )

    def policy(self, library: Any) -> list[Any]:
        """Returns the matching augmentation, if any, from `torchvision.transforms` or `v2`."""
        if not (policy := self.transform.policy):
            return []
        bilinear = InterpolationMode.BILINEAR
        if policy.name == "trivial":
            return [library.TrivialAugmentWide(interpolation=bilinear)]
        scale = 3 if policy.name == "timm" else 1  # torchvision counts to 30, and timm to 10
        magnitude = scale * (policy.magnitude or 0)
        return [library.RandAugment(policy.num_ops, magnitude, interpolation=bilinear)]

    @property
    def evaluation(self) -> EvalTransform:
        return EvalTransform(self.transform.size, self.transform.interpolation)


def loader_contender(batches: Callable[[int], Any], device: Device, **pacing: int) -> Contender:
    """Wraps the loader `batches(seed)` as a contender that ends in normalised device tensors."""
    normalize = Normalize().to(device.torch)

    def start(seed: int) -> Generator[int, None, None]:
        loader = batches(seed)
        while True:
            for images, _ in loader:
                yield len(normalize(images.to(device.torch, non_blocking=device.is_gpu)))

    return Contender(start, **pacing)


def native(workload: Workload, **options: Any) -> Contender:
    """Our training loader. `options` are passed to `build_data_loader`."""

    def batches(seed: int) -> Any:
        workload.dataset.transform = workload.transform
        loader = build_data_loader(
            workload.dataset, workload.batch_size, workload.workers, seed=seed, **options
        )
        loader.device = workload.device
        return loader

    return loader_contender(batches, workload.device, prefetch=3)


def native_evaluation(workload: Workload) -> Contender:
    def batches(seed: int) -> Any:
        workload.dataset.transform = workload.evaluation
        loader = build_data_loader(
            workload.dataset, workload.batch_size, workload.workers, training=False
        )
        loader.device = workload.device
        return loader.load(TrainingOrder(len(workload.dataset), workload.batch_size, seed).steps(0))

    return loader_contender(batches, workload.device, prefetch=3)


@dataclass
class _DecodingDataset(Dataset):
    """Does what `ImageFolder` does, for any of our layouts.

    If `length` is more than the source's length, the source is repeated.
    """

    source: ImageDataset
    decode: Callable[[int], Any]
    transform: Any
    length: int = 0

    def __len__(self) -> int:
        return self.length or len(self.source)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        for attempt in range(100):  # skip unreadable files, at which other libraries would stop
            chosen = (index + attempt) % len(self.source)
            with contextlib.suppress(OSError, RuntimeError):
                return self.transform(self.decode(chosen)), int(self.source.labels[chosen])
        raise UserError(
            "torchvision cannot read these images, so there is nothing to compare with."
        )


def _endless_loader(workload: Workload, dataset: Dataset, seed: int) -> DataLoader:
    generator = torch.Generator().manual_seed(seed)
    endless = RandomSampler(dataset, True, 1 << 40, generator)  # type: ignore[arg-type]
    return DataLoader(
        dataset,
        workload.batch_size,
        sampler=endless,
        num_workers=workload.workers,
        pin_memory=workload.device.is_gpu,
    )


def worker_pacing(workers: int) -> dict[str, int]:
    """Returns a `Contender`'s `prefetch` and `burst` for a `DataLoader` with these workers."""
    return dict(prefetch=2 * workers, burst=max(workers, 1))


def pillow_dataset(workload: Workload, accimage: bool = False, length: int = 0) -> Any:
    def decode(index: int) -> Any:
        if accimage:
            return importlib.import_module("accimage").Image(workload.dataset.path(index))
        return Image.open(io.BytesIO(workload.dataset.read(index))).convert("RGB")

    steps = [
        transforms.RandomResizedCrop(**workload.crop),
        transforms.RandomHorizontalFlip(workload.transform.flip),
        *workload.policy(transforms),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
    return _DecodingDataset(workload.dataset, decode, transforms.Compose(steps), length)


def torchvision_loader(workload: Workload, seed: int, accimage: bool = False) -> DataLoader:
    return _endless_loader(workload, pillow_dataset(workload, accimage=accimage), seed)


def torchvision(workload: Workload, accimage: bool = False) -> Contender:
    pacing = worker_pacing(workload.workers)
    return loader_contender(
        lambda seed: torchvision_loader(workload, seed, accimage), workload.device, **pacing
    )


def torchvision_v2(workload: Workload) -> Contender:
    def decode(index: int) -> torch.Tensor:
        data = torch.frombuffer(bytearray(workload.dataset.read(index) or b"\0"), dtype=torch.uint8)
        return decode_image(data, ImageReadMode.RGB)

    steps = [
        v2.RandomResizedCrop(**workload.crop),
        v2.RandomHorizontalFlip(workload.transform.flip),
    ]
    dataset = _DecodingDataset(workload.dataset, decode, v2.Compose([*steps, *workload.policy(v2)]))
    pacing = worker_pacing(workload.workers)
    return loader_contender(
        lambda seed: _endless_loader(workload, dataset, seed), workload.device, **pacing
    )


def torchvision_evaluation(workload: Workload) -> Contender:
    transform, dataset = workload.evaluation, pillow_dataset(workload)
    steps = [
        transforms.Resize(transform.resize, InterpolationMode(transform.interpolation)),
        transforms.CenterCrop(transform.size),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
    dataset.transform, pacing = transforms.Compose(steps), worker_pacing(workload.workers)
    return loader_contender(
        lambda seed: _endless_loader(workload, dataset, seed), workload.device, **pacing
    )


def timm_loader(workload: Workload, seed: int) -> Any:
    """Builds timm's training loader.

    For RandAugment it uses timm's version, which skips half of its operations. For TrivialAugment,
    which timm lacks, it uses torchvision's.
    """
    torch.manual_seed(seed)
    transform, crop, policy = workload.transform, workload.crop, workload.transform.policy
    dataset = pillow_dataset(workload, length=max(len(workload.dataset), 1 << 20))
    auto_augment = None
    if policy and policy.name != "trivial":
        auto_augment = f"rand-m{policy.magnitude}-n{policy.num_ops}"
        auto_augment += "-mstd0.5-inc1" if policy.name == "timm" else ""
    loader = timm.data.create_loader(
        dataset,
        (3, *shape_of(transform.size)),
        workload.batch_size,
        is_training=True,
        scale=crop["scale"],
        ratio=crop["ratio"],
        hflip=transform.flip,
        color_jitter=0.0,
        auto_augment=auto_augment,
        interpolation=transform.interpolation,
        num_workers=workload.workers,
        persistent_workers=False,
        pin_memory=workload.device.is_gpu,
        device=workload.device.torch,
    )
    if not auto_augment:
        dataset.transform.transforms[-1:-1] = workload.policy(transforms)
    return loader


def timm_contender(workload: Workload) -> Contender:
    pacing = worker_pacing(workload.workers)
    return loader_contender(lambda seed: timm_loader(workload, seed), workload.device, **pacing)


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
