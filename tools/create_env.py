#!/usr/bin/env python3
"""Builds a conda environment with micromamba, mamba or conda, or else with py-rattler.

It runs on the system's Python before anything is installed, so it uses only the standard library.
"""

from __future__ import annotations

import argparse
import asyncio
import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHANNEL = "conda-forge"
CUDA_BUILD = "detectron2[build=cuda*]"
CPU_BUILD = "detectron2[build=cpu*]"
CUDA_ADVICE = (
    "error: The environment could not be built with CUDA builds. If the solver found none for this "
    "machine, update NVIDIA's driver. To install CPU builds, run `CONDA_OVERRIDE_CUDA= make setup`."
)


def read_specs(file: Path, pins: list[str]) -> list[str]:
    """Returns the file's dependencies. Each of `pins` replaces the dependency of the same name."""
    listed = file.read_text().split("dependencies:")[1]
    specs = re.findall(r"^\s*- *([^#\s]+)", listed, flags=re.MULTILINE)
    return list({re.split("[<>=]", spec)[0]: spec for spec in specs + pins}.values())


def wants_cuda() -> bool:
    """Whether NVIDIA's driver has a GPU. As in conda, CONDA_OVERRIDE_CUDA takes precedence."""
    if "CONDA_OVERRIDE_CUDA" in os.environ:
        return bool(os.environ["CONDA_OVERRIDE_CUDA"])
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # GPUs that this shell hides still count
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def choose_build(specs: list[str]) -> list[str]:
    """Asks for detectron2's CUDA or CPU build, which in turn requires the same kind of PyTorch.

    The two have the same version and build number, so a solver that is left to choose may take the
    CPU build on a machine with GPUs.
    """
    build = CUDA_BUILD if wants_cuda() else CPU_BUILD
    return [build if spec == "detectron2" else spec for spec in specs]


def create_with_rattler(prefix: Path, specs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "py-rattler"]
        if subprocess.call(pip):
            sys.exit("error: pip could not install py-rattler. Install micromamba, mamba or conda.")
        sys.path.insert(0, folder)
        import rattler

        async def create() -> None:
            overrides = rattler.VirtualPackageOverrides.from_env()  # such as CONDA_OVERRIDE_CUDA
            machine = rattler.VirtualPackage.detect(overrides)
            records = await rattler.solve([CHANNEL], specs, virtual_packages=machine)
            await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

        asyncio.run(create())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("pins", nargs="*", help="specs that replace the file's, as pytorch=2.8")
    args = parser.parse_args()
    prefix, specs = args.prefix.absolute(), choose_build(read_specs(args.file, args.pins))

    if (prefix / "conda-meta").is_dir():  # outdated, or left half built
        shutil.rmtree(prefix)
    client = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    kind = " for CUDA" if CUDA_BUILD in specs else ""
    print(f"Building {args.prefix}{kind} with {client or 'py-rattler'}", flush=True)
    try:
        if client:
            options = ["--yes", "--override-channels", "--channel", CHANNEL]
            subprocess.check_call([client, "create", *options, "--prefix", str(prefix), *specs])
        else:
            create_with_rattler(prefix, specs)
    except Exception as error:  # each of rattler's errors has a type of its own
        sys.exit(f"{error}\n{CUDA_ADVICE}" if CUDA_BUILD in specs else f"error: {error}")
    sys.stdout.flush()
    os._exit(0)  # rattler's threads can crash the interpreter's shutdown


if __name__ == "__main__":
    main()
