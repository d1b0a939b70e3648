"""`benchmark-loader`: who takes part, and the table."""

import argparse
import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any

from classifiers.benchmark import loaders
from classifiers.benchmark.gil import gil_share
from classifiers.benchmark.loaders import Workload
from classifiers.benchmark.timing import Contender, Speed, race
from classifiers.config import load_config
from classifiers.data import ImageDataset, TrainLoader, TrainTransform
from classifiers.data.preprocessing import fill_geometry
from classifiers.data.splits import open_training
from classifiers.device import Device, select_device
from classifiers.device.host import usable_cores
from classifiers.errors import install_hint, require
from classifiers.modeling.config import inherited_preprocessing

logger = logging.getLogger(__name__)
Ours = Callable[[int], Contender]  # from a number of workers
_EVALUATION = ("native evaluation", "torchvision evaluation")


def compare_loaders(args: argparse.Namespace) -> dict[str, Any]:
    """Prints the table, and returns its figures by contender."""
    ours, work, device, workers, batch, size = (_from_recipe if args.config_file else _from_data)(
        args
    )
    logger.info(
        f"Batches of {batch}, {workers} workers, {usable_cores()} cores, ending on {device}"
    )
    contenders = {"native": ours(workers)} | (_peers(work, args) if work else {})
    if args.sweep:
        counts = _worker_counts()
        contenders |= {f"native -j {count}": ours(count) for count in counts}
    speeds = race(contenders, device, args.rounds, args.seconds)
    results = _tabulate(speeds, batch, size)

    if args.sweep:
        swept = {count: speeds[f"native -j {count}"].median for count in counts}
        enough = min(count for count, speed in swept.items() if speed >= 0.95 * max(swept.values()))
        results["native"]["recommended_workers"] = enough
        logger.info(f"Recommended: num_workers={enough}, the fewest within 5% of the fastest.")
    if args.gil and work:
        for name, each in ({"native": work} | _packed(work, args)).items():
            results[name]["gil_share"] = share = gil_share(each, args.seconds)
            logger.info(
                f"{name}: at most {share:.1%} of the loader's time holds the GIL, "
                f"so one process can keep about {1 / share:.0f} cores busy."
            )
    return results


def _from_data(args: argparse.Namespace) -> tuple[Ours, Workload | None, Device, int, int, int]:
    device = select_device(args.device or "auto")
    dataset = ImageDataset(args.data, "train", holdout=0)
    logger.info(str(dataset))
    workers = 2 if args.nThreads is None else args.nThreads
    work = Workload(
        dataset, TrainTransform(augment=args.augment), args.batchSize or 256, workers, device
    )

    def ours(count: int) -> Contender:
        return loaders.native(dataclasses.replace(work, workers=count))

    return ours, work, device, workers, work.batch_size, len(dataset)


def _from_recipe(args: argparse.Namespace) -> tuple[Ours, Workload | None, Device, int, int, int]:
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

    def ours(count: int) -> Contender:
        def batches(seed: int) -> Any:
            if isinstance(loader, TrainLoader):
                loader.num_workers = count
                loader.seek(seed * 1000)
            return loader

        is_threaded = getattr(loader, "transform", None)
        pacing = dict(prefetch=3) if is_threaded else loaders.worker_pacing(count)
        return loaders.finished(batches, device, **pacing)

    work = workload_of(loader, device)
    keys = ("shift", "vertical_flip", "rotation", "color_jitter", "pad")
    if work and (extra := [key for key in keys if getattr(work.transform, key)]):
        logger.info(f"Only our loader applies the recipe's {', '.join(extra)}.")
    batch = getattr(loader, "batch_size", None) or len(next(iter(loader))[0])
    size = split.size or (split.num_batches or 0) * batch
    return ours, work, device, workers, batch, size


def workload_of(loader: Any, device: Device) -> Workload | None:
    """What the peers need to do a loader's work, if it is of a kind that they can do."""
    dataset, transform = getattr(loader, "dataset", None), getattr(loader, "transform", None)
    if isinstance(dataset, ImageDataset) and isinstance(transform, TrainTransform):
        return Workload(dataset, transform, loader.batch_size, loader.num_workers, device)
    return None


def _packed(work: Workload, args: argparse.Namespace) -> dict[str, Workload]:
    names = [os.path.basename(os.path.normpath(pack)) for pack in args.pack]
    if len(set(names)) < len(names):
        names = args.pack
    return {
        f"native {name}": dataclasses.replace(work, dataset=ImageDataset(pack, "train", holdout=0))
        for name, pack in zip(names, args.pack)
    }


def _peers(work: Workload, args: argparse.Namespace) -> dict[str, Contender]:
    peers = {name: loaders.native(packed) for name, packed in _packed(work, args).items()}
    if work.device.is_gpu and not args.config_file:
        peers["native pipeline=gpu"] = loaders.native(work, pipeline="gpu")
    peers["torchvision"] = loaders.torchvision(work)
    peers["timm"] = loaders.timm_peer(work)
    in_files = work.dataset.catalog.is_loose
    if "raw" not in work.dataset.catalog.layout.split():  # `decode_image` has no raw format
        peers["torchvision-v2"] = loaders.torchvision_v2(work)
    if args.accimage and loaders.is_installed("accimage") and in_files:
        peers["accimage"] = loaders.torchvision(work, accimage=True)
    elif args.accimage:
        why = (
            "is not installed (conda install -c conda-forge accimage)"
            if in_files
            else "reads only loose files"
        )
        logger.warning(f"accimage {why}, so it is left out.")
    if work.transform.policy:
        return peers  # DALI's policies are not ours, and evaluation does not augment
    if not loaders.is_installed("nvidia.dali"):
        logger.info(
            f"DALI is not installed. To compare: {install_hint('dali', 'nvidia-dali-cuda120')}."
        )
    elif in_files:
        peers["dali"] = loaders.dali(work)
    if not args.config_file:
        peers["native evaluation"] = loaders.native_evaluation(work)
        peers["torchvision evaluation"] = loaders.torchvision_evaluation(work)
    return peers


def _worker_counts() -> list[int]:
    cores = usable_cores()
    return sorted({*(1 << n for n in range(cores.bit_length() + 1)), cores})


def _tabulate(speeds: dict[str, Speed], batch: int, size: int) -> dict[str, Any]:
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
        for peer, room in (("torchvision", 15), ("timm", 8)):
            if baseline := speeds.get(peer + kind):
                row += f"{rate / baseline.median:>{room}.2f}"
        logger.info(f"{name:{width}}{row}")
    return results
