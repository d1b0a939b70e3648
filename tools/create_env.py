#!/usr/bin/env python3
"""Builds a conda environment with whichever client is on PATH, or else with py-rattler.

Runs on the system's Python, before anything is installed: standard library only.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHANNEL = "conda-forge"


def read_specs(file: Path, pins: list[str]) -> list[str]:
    """The file's dependencies, with `pins` in place of those of the same name."""
    listed = file.read_text().split("dependencies:")[1]
    specs = re.findall(r"^\s*- *([^#\s]+)", listed, flags=re.MULTILINE)
    return list({re.split("[<>=]", spec)[0]: spec for spec in specs + pins}.values())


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
    prefix, specs = args.prefix.absolute(), read_specs(args.file, args.pins)

    if (prefix / "conda-meta").is_dir():  # outdated, or left half built
        shutil.rmtree(prefix)
    client = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    print(f"Building {args.prefix} with {client or 'py-rattler'}", flush=True)
    if client:
        options = ["--yes", "--override-channels", "--channel", CHANNEL]
        sys.exit(subprocess.call([client, "create", *options, "--prefix", str(prefix), *specs]))
    create_with_rattler(prefix, specs)
    sys.stdout.flush()
    os._exit(0)  # rattler's threads can crash the interpreter's shutdown


if __name__ == "__main__":
    main()
