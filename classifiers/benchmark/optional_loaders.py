"""The loaders of DALI, SPDL and FFCV, which `benchmark-loader` includes if they are installed."""

import io
import itertools
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from classifiers.benchmark.loaders import Workload, loader_contender, pillow_dataset
from classifiers.benchmark.timing import Contender
from classifiers.modeling.classification_net import IMAGENET_MEAN, IMAGENET_STD
from classifiers.utils.sizes import shape_of

_FFCV_IMAGES = 5000  # the length of FFCV's file, for which the dataset is cut or repeated


def dali(workload: Workload) -> Contender:
    """NVIDIA DALI's loader, which decodes only the crop, as ours does.

    It decodes with nvJPEG on a CUDA device, and otherwise on the CPU.
    """
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    on_gpu, transform = (
        workload.device.is_gpu and bool(workload.device.jpeg_decoder),
        workload.transform,
    )
    files = [workload.dataset.path(index) for index in range(len(workload.dataset))]
    filters = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}

    @pipeline_def(batch_size=workload.batch_size, num_threads=max(workload.workers, 1))
    def pipeline() -> Any:
        data, labels = fn.readers.file(
            files=files, labels=workload.dataset.labels.tolist(), shuffle_after_epoch=True
        )
        images = fn.decoders.image_random_crop(
            data,
            device="mixed" if on_gpu else "cpu",
            random_area=list(transform.scale or (1, 1)),
            random_aspect_ratio=list(transform.ratio),
            num_attempts=transform.attempts,
        )
        method = filters.get(transform.interpolation, types.INTERP_LINEAR)
        images = fn.resize(
            images, size=list(shape_of(transform.size)), interp_type=method, antialias=True
        )
        mean, std = ([255 * value for value in values] for values in (IMAGENET_MEAN, IMAGENET_STD))
        flip = fn.random.coin_flip(probability=transform.flip)
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=flip), labels

    def batches(seed: int) -> Iterator[Any]:
        built = pipeline(seed=seed + 1, device_id=workload.device.torch.index if on_gpu else None)
        for (outputs,) in DALIGenericIterator(built, ["images", "labels"]):
            yield outputs["images"], outputs["labels"]

    return loader_contender(batches, workload.device, prefetch=3)


def spdl(workload: Workload) -> Contender:
    """Meta's SPDL, whose threads decode, crop and resize with FFmpeg."""
    from spdl import io as spdl_io
    from spdl.pipeline import PipelineBuilder

    dataset, transform = workload.dataset, workload.transform
    height, width = shape_of(transform.size)

    def load(seed: int) -> Any:
        rng = random.Random(seed)
        data = dataset.read(rng.randrange(len(dataset)))
        crop = transform.crop(*Image.open(io.BytesIO(data)).size, rng)  # reads only the header
        left, top, right, bottom = map(int, crop.box)
        filters = [f"crop={right - left}:{bottom - top}:{left}:{top}"]
        filters += [f"scale={width}:{height}:flags={transform.interpolation}"]
        filters += ["hflip"] * crop.flip + ["format=rgb24"]
        return spdl_io.decode_packets(spdl_io.demux_image(data), filter_desc=",".join(filters))

    def collate(frames: list[Any]) -> tuple[torch.Tensor, None]:
        return spdl_io.to_torch(spdl_io.convert_frames(frames)).permute(0, 3, 1, 2), None

    def batches(seed: int) -> Iterator[Any]:
        threads = max(workload.workers, 1)
        builder = PipelineBuilder().add_source(itertools.count(seed << 32))
        builder = builder.pipe(load, concurrency=threads).aggregate(workload.batch_size)
        pipeline = builder.pipe(collate).add_sink(2).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return loader_contender(batches, workload.device, prefetch=4)


def ffcv(workload: Workload) -> Contender:
    """FFCV's loader. It reads only its own format, so the images are first packed into that.

    The pack holds JPEG files with a long side of at most 500 pixels, as in FFCV's ImageNet example.
    """
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage
    from ffcv.writer import DatasetWriter

    folder, threads = tempfile.TemporaryDirectory(), max(workload.workers, 1)
    images = pillow_dataset(workload, length=max(_FFCV_IMAGES, workload.batch_size))
    images.transform = Image.Image.copy
    fields = {"image": RGBImageField("jpg", max_resolution=500), "label": IntField()}
    DatasetWriter(f"{folder.name}/pack", fields, num_workers=threads).from_indexed_dataset(images)
    crop = workload.crop
    steps = [
        RandomResizedCropRGBImageDecoder(shape_of(crop["size"]), crop["scale"], crop["ratio"]),
        RandomHorizontalFlip(workload.transform.flip),
        ToTensor(),
        ToTorchImage(),
    ]
    loader = Loader(
        f"{folder.name}/pack",
        workload.batch_size,
        threads,
        order=OrderOption.RANDOM,
        pipelines={"image": steps},
    )
    # The default argument keeps the folder until the contender is dropped.
    return loader_contender(lambda _, keep=folder: loader, workload.device, prefetch=5)  # type: ignore[misc]
