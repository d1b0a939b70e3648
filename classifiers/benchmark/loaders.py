"""The loaders that `benchmark-loader` compares.

Each reads the same files, takes the same kind of random crop, resizes it with antialiasing, flips
it, applies the policy of augmentation if there is one, and ends in a normalised float batch on the
device.
"""

import contextlib
import importlib.util
import io
from collections.abc import Callable, Generator, Iterator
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
from classifiers.data.sampler import TrainingOrder
from classifiers.device import Device
from classifiers.errors import UserError
from classifiers.modeling.classification_net import IMAGENET_MEAN, IMAGENET_STD, Normalize
from classifiers.sizes import shape_of


@dataclass
class Workload:
    dataset: ImageDataset
    transform: TrainTransform
    batch_size: int
    workers: int
    device: Device

    @property
    def crop(self) -> dict[str, Any]:
        """The arguments of torchvision's RandomResizedCrop."""
        ours = self.transform
        method = InterpolationMode(ours.interpolation)
        return dict(
            size=ours.size, scale=ours.scale or (1, 1), ratio=ours.ratio, interpolation=method
        )

    def policy(self, library: Any) -> list[Any]:
        """Our policy, if there is one, from `torchvision.transforms` or its `v2`."""
        if not (ours := self.transform.policy):
            return []
        smooth = InterpolationMode.BILINEAR
        if ours.name == "trivial":
            return [library.TrivialAugmentWide(interpolation=smooth)]
        scale = 3 if ours.name == "timm" else 1  # torchvision counts to 30, and timm to 10
        magnitude = scale * (ours.magnitude or 0)
        return [library.RandAugment(ours.num_ops, magnitude, interpolation=smooth)]

    @property
    def evaluation(self) -> EvalTransform:
        return EvalTransform(self.transform.size, self.transform.interpolation)


def finished(batches: Callable[[int], Any], device: Device, **pacing: int) -> Contender:
    """A contender that takes `batches(seed)` to normalised floats on the device."""
    normalize = Normalize().to(device.torch)

    def start(seed: int) -> Generator[int, None, None]:
        loader = batches(seed)
        while True:
            for images, _ in loader:
                yield len(normalize(images.to(device.torch, non_blocking=device.is_gpu)))

    return Contender(start, **pacing)


def native(work: Workload, **options: Any) -> Contender:
    def batches(seed: int) -> Any:
        work.dataset.transform = work.transform
        loader = build_data_loader(
            work.dataset, work.batch_size, work.workers, seed=seed, **options
        )
        loader.device = work.device
        return loader

    return finished(batches, work.device, prefetch=3)


def native_evaluation(work: Workload) -> Contender:
    def batches(seed: int) -> Any:
        work.dataset.transform = work.evaluation
        loader = build_data_loader(work.dataset, work.batch_size, work.workers, training=False)
        loader.device = work.device
        return loader.load(TrainingOrder(len(work.dataset), work.batch_size, seed).steps(0))

    return finished(batches, work.device, prefetch=3)


@dataclass
class _Decoded(Dataset):
    """What `ImageFolder` does, for any of our layouts. Beyond its length, the source repeats."""

    source: ImageDataset
    decode: Callable[[int], Any]
    transform: Any
    length: int = 0

    def __len__(self) -> int:
        return self.length or len(self.source)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        for attempt in range(100):  # the peers would stop at an unreadable file; let them go on
            chosen = (index + attempt) % len(self.source)
            with contextlib.suppress(OSError, RuntimeError):
                return self.transform(self.decode(chosen)), int(self.source.labels[chosen])
        raise UserError(
            "torchvision cannot read these images, so there is nothing to compare with."
        )


def _in_workers(work: Workload, dataset: Dataset, seed: int) -> DataLoader:
    generator = torch.Generator().manual_seed(seed)
    endless = RandomSampler(dataset, True, 1 << 40, generator)  # type: ignore[arg-type]
    return DataLoader(
        dataset,
        work.batch_size,
        sampler=endless,
        num_workers=work.workers,
        pin_memory=work.device.is_gpu,
    )


def worker_pacing(workers: int) -> dict[str, int]:
    return dict(prefetch=2 * workers, burst=max(workers, 1))


def pillow_dataset(work: Workload, accimage: bool = False, length: int = 0) -> Any:
    def decode(index: int) -> Any:
        if accimage:
            return importlib.import_module("accimage").Image(work.dataset.path(index))
        return Image.open(io.BytesIO(work.dataset.read(index))).convert("RGB")

    usual = [
        transforms.RandomResizedCrop(**work.crop),
        transforms.RandomHorizontalFlip(work.transform.flip),
        *work.policy(transforms),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
    return _Decoded(work.dataset, decode, transforms.Compose(usual), length)


def usual_loader(work: Workload, seed: int, accimage: bool = False) -> DataLoader:
    return _in_workers(work, pillow_dataset(work, accimage=accimage), seed)


def torchvision(work: Workload, accimage: bool = False) -> Contender:
    pacing = worker_pacing(work.workers)
    return finished(lambda seed: usual_loader(work, seed, accimage), work.device, **pacing)


def torchvision_v2(work: Workload) -> Contender:
    def decode(index: int) -> torch.Tensor:
        data = torch.frombuffer(bytearray(work.dataset.read(index) or b"\0"), dtype=torch.uint8)
        return decode_image(data, ImageReadMode.RGB)

    steps = [v2.RandomResizedCrop(**work.crop), v2.RandomHorizontalFlip(work.transform.flip)]
    dataset = _Decoded(work.dataset, decode, v2.Compose([*steps, *work.policy(v2)]))
    pacing = worker_pacing(work.workers)
    return finished(lambda seed: _in_workers(work, dataset, seed), work.device, **pacing)


def torchvision_evaluation(work: Workload) -> Contender:
    ours, dataset = work.evaluation, pillow_dataset(work)
    usual = [
        transforms.Resize(ours.resize, InterpolationMode(ours.interpolation)),
        transforms.CenterCrop(ours.size),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
    dataset.transform, pacing = transforms.Compose(usual), worker_pacing(work.workers)
    return finished(lambda seed: _in_workers(work, dataset, seed), work.device, **pacing)


def timm_loader(work: Workload, seed: int) -> Any:
    """With timm's own RandAugment, which skips half of its operations, or with torchvision's
    TrivialAugment, which timm lacks."""
    torch.manual_seed(seed)
    ours, crop, policy = work.transform, work.crop, work.transform.policy
    dataset = pillow_dataset(work, length=max(len(work.dataset), 1 << 20))
    rand = None
    if policy and policy.name != "trivial":
        rand = f"rand-m{policy.magnitude}-n{policy.num_ops}"
        rand += "-mstd0.5-inc1" if policy.name == "timm" else ""
    loader = timm.data.create_loader(
        dataset,
        (3, *shape_of(ours.size)),
        work.batch_size,
        is_training=True,
        scale=crop["scale"],
        ratio=crop["ratio"],
        hflip=ours.flip,
        color_jitter=0.0,
        auto_augment=rand,
        interpolation=ours.interpolation,
        num_workers=work.workers,
        persistent_workers=False,
        pin_memory=work.device.is_gpu,
        device=work.device.torch,
    )
    if not rand:
        dataset.transform.transforms[-1:-1] = work.policy(transforms)
    return loader


def timm_peer(work: Workload) -> Contender:
    pacing = worker_pacing(work.workers)
    return finished(lambda seed: timm_loader(work, seed), work.device, **pacing)


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def dali(work: Workload) -> Contender:
    """Decodes only the crop, as we do: on a CUDA device with nvJPEG, and otherwise on the CPU."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    on_gpu, ours = work.device.is_gpu and bool(work.device.jpeg_decoder), work.transform
    files = [work.dataset.path(index) for index in range(len(work.dataset))]
    filters = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}

    @pipeline_def(batch_size=work.batch_size, num_threads=max(work.workers, 1))
    def pipeline() -> Any:
        data, labels = fn.readers.file(
            files=files, labels=work.dataset.labels.tolist(), shuffle_after_epoch=True
        )
        images = fn.decoders.image_random_crop(
            data,
            device="mixed" if on_gpu else "cpu",
            random_area=list(ours.scale or (1, 1)),
            random_aspect_ratio=list(ours.ratio),
            num_attempts=ours.attempts,
        )
        method = filters.get(ours.interpolation, types.INTERP_LINEAR)
        images = fn.resize(
            images, size=list(shape_of(ours.size)), interp_type=method, antialias=True
        )
        mean, std = ([255 * value for value in values] for values in (IMAGENET_MEAN, IMAGENET_STD))
        flip = fn.random.coin_flip(probability=ours.flip)
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=flip), labels

    def batches(seed: int) -> Iterator[Any]:
        built = pipeline(seed=seed + 1, device_id=work.device.torch.index if on_gpu else None)
        for (outputs,) in DALIGenericIterator(built, ["images", "labels"]):
            yield outputs["images"], outputs["labels"]

    return finished(batches, work.device, prefetch=3)
