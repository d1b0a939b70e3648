"""Checks the installed packages, the devices and the machine's resources.

Each check does its own imports, because any of them may be broken.
"""

import importlib
import os
import platform
import shutil
import traceback

from classifiers import __version__
from classifiers.doctor.checks import FAILED, OK, SKIPPED, WARNING, Outcome, verdict
from classifiers.doctor.context import CheckContext

_SHOWN = ("torch", "torchvision", "detectron2", "timm")
_MODULES = (
    *_SHOWN,
    *("numpy", "PIL", "scipy", "fvcore", "omegaconf", "yaml", "safetensors", "tensorboard"),
    *("jinja2", "regex", "tqdm", "fasteners"),
)
_MIN_TORCH = "2.8"
_SHARED_MEMORY, _MIN_SHARED_BYTES = "/dev/shm", 1 << 30


def packages(context: CheckContext) -> Outcome:
    versions = {"classifiers": __version__, "Python": platform.python_version()}
    missing, problems = [], []
    for name in _MODULES:
        try:
            versions[name] = str(getattr(importlib.import_module(name), "__version__", "present"))
        except Exception as error:  # with the wrong torch, it need not be an ImportError
            traceback.print_exc()
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                missing.append(name)
            else:
                problems.append(f"{name} does not import: {type(error).__name__}: {error}")
    if missing:
        problems.insert(0, f"not installed: {', '.join(missing)}")
    if "torch" in versions and importlib.import_module("torch").__version__ < _MIN_TORCH:
        problems.append(f"torch {versions['torch']} is older than {_MIN_TORCH}")
    if problems:
        return Outcome(FAILED, "\n".join(problems), facts=versions)
    importlib.import_module("classifiers.engine.train")  # also loads detectron2's C++ extension
    shown = ", ".join(f"{name} {versions[name]}" for name in ("classifiers", "Python", *_SHOWN))
    return Outcome(OK, shown, facts=versions)


def hardware(context: CheckContext) -> Outcome:
    from classifiers.device.hardware import unusable_hardware
    from classifiers.device.runtime import available_kinds

    if context.device_name == "cpu":
        return Outcome(SKIPPED, "--device cpu asks for no GPU")
    if problems := unusable_hardware():
        status = FAILED if available_kinds() == ["cpu"] else WARNING
        return Outcome(status, "there is a GPU that this PyTorch cannot use", "\n".join(problems))
    return Outcome(OK, "no GPU was found that this PyTorch cannot use")


def devices(context: CheckContext) -> Outcome:
    import torch

    from classifiers.device import choose_precision
    from classifiers.device.inventory import describe
    from classifiers.device.runtime import count_devices

    device = context.device()
    facts = describe(device)
    # A PyTorch build without kernels for this GPU still detects it, and fails only when it
    # computes.
    total = torch.arange(5).to(device.torch).sum().item()
    if total != 10:
        return verdict(False, f"{device} adds 0 to 4 up to {total}", **facts)
    details = ", ".join(f"{key} {value}" for key, value in facts.items())
    summary = (
        f"{context.world_size} x {device}, trains in {choose_precision(device, None)}; {details}"
    )
    if device.is_gpu and (present := count_devices(device.kind)) > context.world_size:
        summary += f"\n--num-gpus {present} checks all that are present"
    return Outcome(OK, summary, facts=facts)


def libjpeg_turbo(context: CheckContext) -> Outcome:
    from classifiers.data.images import jpeg

    if jpeg.library():
        return Outcome(OK, "version 3 is found")
    return Outcome(
        WARNING,
        "version 3 is not found, so whole JPEGs are decoded where a crop would do",
        "conda install -c conda-forge 'libjpeg-turbo>=3'",
    )


def extension(context: CheckContext) -> Outcome:
    from classifiers.data.images import render

    if render.kernel:
        return Outcome(OK, "the loader's C extension is built")
    return Outcome(
        WARNING,
        "the loader's C extension is not built or is out of date, so loading is slower",
        "With a C compiler installed, run `pip install --editable .` in the clone.",
    )


def cores(context: CheckContext) -> Outcome:
    from classifiers.runtime.cores import usable_cores

    usable, present = usable_cores(), os.cpu_count()
    summary = (
        f"{usable} of {present} are usable, {usable / context.world_size:.3g} for each process"
    )
    facts = {"usable": usable, "present": present}
    if usable >= context.world_size:
        return Outcome(OK, summary, facts=facts)
    fix = "Ask for more (docker run --cpus, SLURM's --cpus-per-task), or lower --num-gpus."
    return Outcome(WARNING, summary, fix, facts)


def shared_memory(context: CheckContext) -> Outcome:
    if not os.path.isdir(_SHARED_MEMORY):
        return Outcome(SKIPPED, f"this system has no {_SHARED_MEMORY}")
    free = shutil.disk_usage(_SHARED_MEMORY).free
    summary, facts = f"{free / 2**20:,.0f} MiB are free in {_SHARED_MEMORY}", {"free_bytes": free}
    if free >= _MIN_SHARED_BYTES:
        return Outcome(OK, summary, facts=facts)
    return Outcome(
        WARNING,
        f"{summary}. Several GPUs, and the worker processes of a custom dataset, may need more",
        "Start the container with --shm-size=8g or --ipc=host.",
        facts,
    )
