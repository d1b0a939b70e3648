"""Checks of what is installed and found. Each imports what it needs, as that may be broken."""

import importlib
import os
import platform
import shutil
import traceback

from classifiers import __version__
from classifiers.doctor.checks import FAILED, OK, SKIPPED, WARNING, Outcome, verdict
from classifiers.doctor.site import Site

_SHOWN = ("torch", "torchvision", "detectron2", "timm")
_MODULES = (
    *_SHOWN,
    *("numpy", "PIL", "scipy", "fvcore", "omegaconf", "yaml", "safetensors", "tensorboard"),
    *("jinja2", "charset_normalizer", "tqdm", "fasteners"),
)
_LEAST_TORCH = "2.8"
_SHARED_MEMORY, _LEAST_SHARED_BYTES = "/dev/shm", 1 << 30


def packages(site: Site) -> Outcome:
    versions = {"classifiers": __version__, "Python": platform.python_version()}
    missing, problems = [], []
    for name in _MODULES:
        try:
            versions[name] = str(getattr(importlib.import_module(name), "__version__", "present"))
        except Exception as error:  # beside the wrong torch, it is not even an ImportError
            traceback.print_exc()
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                missing.append(name)
            else:
                problems.append(f"{name} does not import: {type(error).__name__}: {error}")
    if missing:
        problems.insert(0, f"not installed: {', '.join(missing)}")
    if "torch" in versions and importlib.import_module("torch").__version__ < _LEAST_TORCH:
        problems.append(f"torch {versions['torch']} is older than {_LEAST_TORCH}")
    if problems:
        return Outcome(FAILED, "\n".join(problems), facts=versions)
    importlib.import_module("classifiers.engine.train")  # and so detectron2's compiled part
    shown = ", ".join(f"{name} {versions[name]}" for name in ("classifiers", "Python", *_SHOWN))
    return Outcome(OK, shown, facts=versions)


def hardware(site: Site) -> Outcome:
    from classifiers.device.hardware import unusable_hardware
    from classifiers.device.runtime import available_kinds

    if site.device_name == "cpu":
        return Outcome(SKIPPED, "--device cpu asks for no GPU")
    if problems := unusable_hardware():
        status = FAILED if available_kinds() == ["cpu"] else WARNING
        return Outcome(status, "there is a GPU that this PyTorch cannot use", "\n".join(problems))
    return Outcome(OK, "no GPU was found that this PyTorch cannot use")


def devices(site: Site) -> Outcome:
    import torch

    from classifiers.device import choose_precision
    from classifiers.device.inventory import describe
    from classifiers.device.runtime import count_devices

    device = site.device()
    facts = describe(device)
    # A build without kernels for this card finds it all the same, and fails only here.
    total = torch.arange(5).to(device.torch).sum().item()
    if total != 10:
        return verdict(False, f"{device} adds 0 to 4 up to {total}", **facts)
    details = ", ".join(f"{key} {value}" for key, value in facts.items())
    summary = f"{site.world_size} x {device}, trains in {choose_precision(device, None)}; {details}"
    if device.is_gpu and (present := count_devices(device.kind)) > site.world_size:
        summary += f"\n--num-gpus {present} checks all that are present"
    return Outcome(OK, summary, facts=facts)


def libjpeg_turbo(site: Site) -> Outcome:
    from classifiers.data.images import jpeg

    if jpeg.library():
        return Outcome(OK, "version 3 is found")
    return Outcome(
        WARNING,
        "version 3 is not found, so whole JPEGs are decoded where a crop would do",
        "conda install -c conda-forge 'libjpeg-turbo>=3'",
    )


def extension(site: Site) -> Outcome:
    from classifiers.data.images import render

    if render.kernel:
        return Outcome(OK, "the loader's C extension is built")
    return Outcome(
        WARNING,
        "the loader's C extension is not built or is out of date, so loading is slower",
        "With a C compiler installed, run `pip install --editable .` in the clone.",
    )


def cores(site: Site) -> Outcome:
    from classifiers.device.host import usable_cores

    usable, present = usable_cores(), os.cpu_count()
    summary = f"{usable} of {present} are usable, {usable / site.world_size:.3g} for each process"
    facts = {"usable": usable, "present": present}
    if usable >= site.world_size:
        return Outcome(OK, summary, facts=facts)
    fix = "Ask for more (docker run --cpus, SLURM's --cpus-per-task), or lower --num-gpus."
    return Outcome(WARNING, summary, fix, facts)


def shared_memory(site: Site) -> Outcome:
    if not os.path.isdir(_SHARED_MEMORY):
        return Outcome(SKIPPED, f"this system has no {_SHARED_MEMORY}")
    free = shutil.disk_usage(_SHARED_MEMORY).free
    summary, facts = f"{free / 2**20:,.0f} MiB are free in {_SHARED_MEMORY}", {"free_bytes": free}
    if free >= _LEAST_SHARED_BYTES:
        return Outcome(OK, summary, facts=facts)
    return Outcome(
        WARNING,
        f"{summary}. Several GPUs, and the worker processes of a custom dataset, may need more",
        "Start the container with --shm-size=8g or --ipc=host.",
        facts,
    )
