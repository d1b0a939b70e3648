"""Measures what our own JPEG decoder gains over libjpeg-turbo, in the whole training loader.

It builds the extension a second time without that decoder. The two builds then take turns.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
MEASURE = """
import sys
from classifiers.benchmark import loaders, timing
from classifiers.data import ImageDataset, TrainTransform
from classifiers.device import CPU

dataset = ImageDataset(sys.argv[1], "train", holdout=0)
workload = loaders.Workload(dataset, TrainTransform(), 64, 2, CPU)
print(timing.race({"ours": loaders.native(workload)}, CPU, 3, 0.5)["ours"].median)
"""


def build_without_decoder(folder: Path) -> None:
    built = shutil.ignore_patterns("*.so")
    shutil.copytree(REPOSITORY / "classifiers", folder / "classifiers", ignore=built)
    for name in ("setup.py", "README.md"):
        shutil.copy(REPOSITORY / name, folder)
    environment = os.environ | {"CPPFLAGS": "-DONLY_LIBJPEG_TURBO"}
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    if not list(folder.rglob("_resize*.so")):
        sys.exit("error: The extension could not be built.")


def images_per_second(code: Path, photos: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-c", MEASURE, photos], cwd=code))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=lambda path: Path(path).resolve())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        build_without_decoder(Path(name))
        ratios = [
            images_per_second(REPOSITORY, options.photos)
            / images_per_second(Path(name), options.photos)
            for _ in range(options.rounds)
        ]
    print(
        f"With our decoder, the loader is {statistics.median(ratios):.2f} times as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
