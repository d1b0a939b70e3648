"""`classifiers benchmark-loader`: chooses the loaders to compare, times them and prints a table."""

import argparse
import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from classifiers.benchmark import loaders, optional_loaders
from classifiers.benchmark.gil import gil_share
from classifiers.benchmark.loaders import Workload
from classifiers.benchmark.timing import Contender, Speed, race
from classifiers.config import load_config
from classifiers.data import ImageDataset, TrainLoader, TrainTransform
from classifiers.data.preprocessing import fill_geometry
from classifiers.data.splits import open_training
from classifiers.device import Device, select_device
from classifiers.modeling.config import inherited_preprocessing
from classifiers.runtime.cores import usable_cores
from classifiers.utils.errors import install_hint, require
from classifiers.utils.sizes import shape_of

logger = logging.getLogger(__name__)
_EVALUATION = ("native evaluation", "torchvision evaluation")


class _Setup(NamedTuple):
    """What to measure, as given by a dataset or by a recipe."""

    make_native: Callable[[int], Contender]  # builds our loader with this number of workers
    workload: Workload | None  # None if other libraries cannot do the same work
    device: Device
    workers: int
    batch_size: int
    num_images: int


def compare_loaders(args: argparse.Namespace) -> dict[str, Any]:
    """Times the loaders, prints the table, and returns its figures by the loader's name."""
    setup = _from_recipe(args) if args.config_file else _from_data(args)
    make_native, workload, device, workers, batch, size = setup
    logger.info(
        f"Batches of {batch}, {workers} workers, {usable_cores()} cores, ending on {device}"
    )
    contenders = {"native": make_native(workers)} | (
        _other_contenders(workload, args) if workload else {}
    )
    if args.sweep:
        counts = _worker_counts()
        contenders |= {f"native -j {count}": make_native(count) for count in counts}
    speeds = race(contenders, device, args.rounds, args.seconds)
    results = _tabulate(speeds, batch, size)

    if args.sweep:
        speed_by_workers = {count: speeds[f"native -j {count}"].median for count in counts}
        enough = min(
            count
            for count, speed in speed_by_workers.items()
            if speed >= 0.95 * max(speed_by_workers.values())
        )
        results["native"]["recommended_workers"] = enough
        logger.info(f"Recommended: num_workers={enough}, the fewest within 5% of the fastest.")
    if args.gil and workload:
        for name, variant in ({"native": workload} | _pack_workloads(workload, args)).items():
            results[name]["gil_share"] = share = gil_share(variant, args.seconds)
            logger.info(
                f"{name}: at most {share:.1%} of the loader's time holds the GIL, "
                f"so one process can keep about {1 / share:.0f} cores busy."
            )
    return results


def _from_data(args: argparse.Namespace) -> _Setup:
    device = select_device(args.device or "auto")
    dataset = ImageDataset(args.data, "train", holdout=0)
    logger.info(str(dataset))
    workers = 2 if args.nThreads is None else args.nThreads
    workload = Workload(
        dataset, TrainTransform(augment=args.augment), args.batchSize or 256, workers, device
    )

    def make_native(count: int) -> Contender:
        return loaders.native(dataclasses.replace(workload, workers=count))

    return _Setup(make_native, workload, device, workers, workload.batch_size, len(dataset))


def _from_recipe(args: argparse.Namespace) -> _Setup:
    flags = {"num_workers": args.nThreads, "batch_size": args.batchSize}
    overrides = [f"dataloader.train.{key}={n}" for key, n in flags.items() if n is not None]
    cfg = load_config(args.config_file, [*args.opts, *overrides])
    device = select_device(args.device or cfg.train.device)
    fill_geometry(cfg.dataloader, inherited_preprocessing(cfg.model, None))
    split = open_training(cfg.dataloader.get("train"), cfg.dataloader.get("test"))
    split.place(device)
    loader = split.loader
    logger.info(split)
    require(isinstance(loader, TrainLoader) or not args.sweep, "--sweep needs build_data_loader.")
    workers = getattr(loader, "num_workers", 0)

    def make_native(count: int) -> Contender:
        def batches(seed: int) -> Any:
            if isinstance(loader, TrainLoader):
                loader.num_workers = count
                loader.seek(seed * 1000)
            return loader

        is_threaded = getattr(loader, "transform", None)
        pacing = dict(prefetch=3) if is_threaded else loaders.worker_pacing(count)
        return loaders.loader_contender(batches, device, **pacing)

    workload = workload_of(loader, device)
    keys = ("shift", "vertical_flip", "rotation", "color_jitter", "pad")
    if workload and (extra := [key for key in keys if getattr(workload.transform, key)]):
        logger.info(f"Only our loader applies the recipe's {', '.join(extra)}.")
    batch = getattr(loader, "batch_size", None) or len(next(iter(loader))[0])
    size = split.size or (split.num_batches or 0) * batch
    return _Setup(make_native, workload, device, workers, batch, size)


def workload_of(loader: Any, device: Device) -> Workload | None:
    """Describes a loader's work for other libraries, or returns None if they cannot do it."""
    dataset, transform = getattr(loader, "dataset", None), getattr(loader, "transform", None)
    if isinstance(dataset, ImageDataset) and isinstance(transform, TrainTransform):
        return Workload(dataset, transform, loader.batch_size, loader.num_workers, device)
    return None


def _pack_workloads(workload: Workload, args: argparse.Namespace) -> dict[str, Workload]:
    """Returns the same workload on each pack given with --pack, by its name in the table."""
    names = [os.path.basename(os.path.normpath(pack)) for pack in args.pack]
    if len(set(names)) < len(names):
        names = args.pack
    return {
        f"native {name}": dataclasses.replace(
            workload, dataset=ImageDataset(pack, "train", holdout=0)
        )
        for name, pack in zip(names, args.pack)
    }


def _other_contenders(workload: Workload, args: argparse.Namespace) -> dict[str, Contender]:
    peers = {
        name: loaders.native(packed) for name, packed in _pack_workloads(workload, args).items()
    }
    if workload.device.is_gpu and not args.config_file:
        peers["native pipeline=gpu"] = loaders.native(workload, pipeline="gpu")
    peers["torchvision"] = loaders.torchvision(workload)
    peers["timm"] = loaders.timm_contender(workload)
    has_loose_files = workload.dataset.catalog.is_loose
    if not _holds_raw_pixels(workload.dataset):  # which torchvision's `decode_image` cannot read
        peers["torchvision-v2"] = loaders.torchvision_v2(workload)
    if args.accimage and loaders.is_installed("accimage") and has_loose_files:
        peers["accimage"] = loaders.torchvision(workload, accimage=True)
    elif args.accimage:
        reason = (
            "is not installed (conda install -c conda-forge accimage)"
            if has_loose_files
            else "reads only loose files"
        )
        logger.warning(f"accimage {reason}, so it is left out.")
    if workload.transform.policy:
        # The remaining libraries' policies differ from ours, and evaluation does not augment.
        return peers
    if not loaders.is_installed("nvidia.dali"):
        logger.info(
            f"DALI is not installed. To compare: {install_hint('dali', 'nvidia-dali-cuda120')}."
        )
    elif has_loose_files:
        peers["dali"] = optional_loaders.dali(workload)
    if loaders.is_installed("spdl") and has_loose_files:
        peers["spdl"] = optional_loaders.spdl(workload)
    height, width = shape_of(workload.transform.size)
    if loaders.is_installed("ffcv") and height == width:
        peers["ffcv pack"] = optional_loaders.ffcv(workload)
    if not args.config_file:
        peers["native evaluation"] = loaders.native_evaluation(workload)
        peers["torchvision evaluation"] = loaders.torchvision_evaluation(workload)
    return peers


def _holds_raw_pixels(dataset: ImageDataset) -> bool:
    """Whether its first image is a binary PPM, as every image of a raw pack is."""
    with contextlib.suppress(OSError):
        return dataset.read(0).startswith(b"P6")
    return False


def _worker_counts() -> list[int]:
    cores = usable_cores()
    return sorted({*(1 << n for n in range(cores.bit_length() + 1)), cores})


def _tabulate(speeds: dict[str, Speed], batch: int, size: int) -> dict[str, Any]:
    """Logs the table of speeds, and returns its figures by the loader's name."""
    width, results = max(map(len, speeds)), {}
    columns = f"{'minutes/dataset':>16}{'ms/batch':>10}{'ms/image':>10}{'images/s (spread)':>28}"
    logger.info(f"{'':{width}}{columns}{'x torchvision':>15}{'x timm':>8}")
    for name, speed in speeds.items():
        rate, kind = speed.median, " evaluation" if name in _EVALUATION else ""
        figures = dict(
            minutes_per_dataset=size / rate / 60,
            ms_per_batch=1e3 * batch / rate,
            ms_per_image=1e3 / rate,
        )
        results[name] = speed.as_json() | figures
        row = "{:>16.3g}{:>10.1f}{:>10.3f}".format(*figures.values()) + str(speed).rjust(28)
        for peer, column_width in (("torchvision", 15), ("timm", 8)):
            if baseline := speeds.get(peer + kind):
                row += f"{rate / baseline.median:>{column_width}.2f}"
        logger.info(f"{name:{width}}{row}")
    return results
