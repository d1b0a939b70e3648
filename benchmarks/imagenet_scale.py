"""The index at ImageNet's scale: start-up beside ImageFolder's, and memory over workers and epochs.

Builds 1,281,167 links to the given photos in a scratch folder.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import psutil
from torchvision.datasets import ImageFolder

from classifiers import build_data_loader
from classifiers.data import ImageDataset
from classifiers.data.sources import index_cache

BATCH = 64


def link_farm(root: Path, photos: list[Path], count: int) -> None:
    targets = [str(photo.resolve()) for photo in photos]
    for label in range(1000):
        (folder := root / f"train/n{label:08d}").mkdir(parents=True)
        for number in range(label, count, 1000):
            link = f"{folder}/n{label:08d}_{number // 1000}.JPEG"
            os.symlink(targets[number % len(targets)], link)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of class folders of JPEGs")
    parser.add_argument("--count", type=int, default=1_281_167)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, os.environ["CLASSIFIERS_CACHE"] = Path(scratch, "data"), f"{scratch}/cache"
        link_farm(root, sorted(args.photos.glob("*/*")), args.count)
        time.sleep(0.1)

        first = seconds(lambda: ImageDataset(root, holdout=0))
        index_cache._read.cache_clear()  # as in a new process
        second = seconds(lambda: ImageDataset(root, holdout=0))
        print(f"first start {first:.2f} s, second {second:.3f} s ({second / first:.1%})")
        dataset = ImageDataset(root, holdout=0)
        shared = sum(file.stat().st_size for file in index_cache.cache_folder().iterdir())
        own = dataset.rows.nbytes + dataset.labels.nbytes
        print(f"index: {shared / 1e6:.0f} MB shared, {own / 1e6:.0f} MB in each process")

        for workers in (2, 8):
            loader = build_data_loader(dataset, BATCH, workers, seed=0)
            sizes = []
            for epoch in range(6):  # across each epoch's end, where the order is drawn anew
                loader.seek((epoch + 1) * len(dataset) // BATCH - 4)
                sizes.append(max(megabytes() for _ in islice(loader, 8)))
            print(f"{workers} workers, MB at each epoch: {[round(size) for size in sizes]}")
        peer = seconds(lambda: ImageFolder(root / "train"))
        print(f"ImageFolder starts in {peer:.2f} s")


if __name__ == "__main__":
    main()
