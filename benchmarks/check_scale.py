"""Measures how the time and peak memory of `classifiers check` grow with the dataset's size.

The images are collages of small crops of the given photos. Every image has a copy in another split
and class, so every path appears in all four lists of the JSON report.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_collages(root: Path, photos: list[np.ndarray], numbers: range) -> None:
    """Writes images of four random patches each, so that an image's only copy is its hard link."""
    for number in numbers:
        rng = random.Random(number)
        patches = [
            rng.choice(photos)[(y := rng.randrange(64)) : y + 32, (x := rng.randrange(64)) : x + 32]
            for _ in range(4)
        ]
        file = root / f"train/{number % 100}/{number}.jpg"
        link = root / f"val/{(number + 1) % 100}/{number}.jpg"
        for folder in (file.parent, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.vstack([np.hstack(patches[:2]), np.hstack(patches[2:])])).save(file)
        link.hardlink_to(file)


def check(root: Path, findings: Path) -> int:
    """Runs the command, and returns its peak resident bytes."""
    process = subprocess.Popen(
        [sys.executable, "-m", "classifiers", "check", root, "--json", findings],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"CLASSIFIERS_CACHE": str(findings.parent / "cache")},
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit("The check failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of class folders")
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000, 1_281_168])
    args = parser.parse_args()
    files = sorted(args.photos.glob("*/*"))
    photos = [np.asarray(Image.open(file).convert("RGB").resize((96, 96))) for file in files]
    with tempfile.TemporaryDirectory() as folder:
        root, written = Path(folder, "data"), 0
        for count in sorted(args.images):
            write_collages(root, photos, range(written, count // 2))
            written, findings = count // 2, Path(folder, f"{count}.json")
            start = time.perf_counter()
            peak = check(root, findings)
            seconds = time.perf_counter() - start
            groups = len(json.loads(findings.read_text())["duplicates"])
            print(
                f"{2 * written:,} images: {seconds:.0f} s, {peak / 1e6:,.0f} MB at the peak, "
                f"{groups:,} groups, {findings.stat().st_size / 1e6:,.0f} MB of JSON",
                flush=True,
            )


if __name__ == "__main__":
    main()
