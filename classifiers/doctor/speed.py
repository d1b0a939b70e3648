"""Measures the speed of ResNet-50 and of the loader, and recommends loader settings.

The "ceiling" is the training speed on a batch that is already on the device.
"""

import math

from classifiers.benchmark import loaders
from classifiers.benchmark.timing import race
from classifiers.benchmark.training import ceiling_of
from classifiers.data import ImageDataset, TrainTransform
from classifiers.device import default_workers
from classifiers.device.distributed import gather_all
from classifiers.doctor.checks import OK, WARNING, Outcome
from classifiers.doctor.context import CheckContext
from classifiers.doctor.runs import job_for
from classifiers.doctor.samples import photos

_NETWORK = ["model.model.num_classes=1000"]
_SECONDS = 3
_HEADROOM = 1.25  # a loader that only just keeps up is late for many steps
_IMAGENET_IMAGES = 1_281_167


def speed(context: CheckContext) -> Outcome:
    """Measures all ranks at once, because they share the cores and the links between devices."""
    device, workers = context.join(), default_workers()
    batch = 64 if device.is_gpu else 4
    job = job_for(context, "imagenet_r50", [*_NETWORK, f"dataloader.train.batch_size={batch}"])
    dataset = ImageDataset(str(photos(context)), "train")
    workload = loaders.Workload(dataset, TrainTransform(), 64, workers, device)
    contenders = {"ceiling": ceiling_of(job), "loader": loaders.native(workload)}
    if device.is_gpu and device.jpeg_decoder:
        contenders["gpu_pipeline"] = loaders.native(workload, pipeline="gpu")
    speeds = race(contenders, device, 1, _SECONDS)
    rates = {name: sum(gather_all(speed.median)) for name, speed in speeds.items()}
    outcome = advise(workers, **rates)
    minutes = _IMAGENET_IMAGES / rates["ceiling"] / 60
    epoch = f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
    outcome.summary = (
        f"ResNet-50's ceiling is {rates['ceiling']:,.1f} images/s ({job.precision}, batch "
        f"{context.world_size} x {batch}): {epoch} an ImageNet epoch\n"
        f"the loader gives {rates['loader']:,.0f} images/s (workers: "
        f"{context.world_size} x {workers}; files in memory)\n{outcome.summary}"
    )
    outcome.facts |= {"images_per_second": rates, "batch_size": batch, "num_workers": workers}
    return outcome


def advise(workers: int, ceiling: float, loader: float, gpu_pipeline: float = 0) -> Outcome:
    """Recommends loader settings, given the measured speeds in images per second.

    It assumes that the loader's speed is proportional to its number of workers.
    """
    needed = math.ceil(_HEADROOM * ceiling / loader * workers)
    facts = {"workers_needed": needed}
    if needed <= workers:
        summary = f"the defaults will do; dataloader.train.num_workers={needed} would keep up"
        return Outcome(OK, summary, facts=facts)
    fixes = [
        f"Give each process {needed} cores, and set dataloader.train.num_workers={needed}.",
        "Or train from smaller images: `classifiers pack DATASET PACK --short-side 256`.",
    ]
    if gpu_pipeline > loader:
        fixes.append(
            f"Or set dataloader.pipeline=gpu, which gives {gpu_pipeline:,.0f} images/s on devices "
            "that do nothing else. `classifiers benchmark-train` measures it in training."
        )
    return Outcome(WARNING, "training is likely to wait for data", " ".join(fixes), facts)
