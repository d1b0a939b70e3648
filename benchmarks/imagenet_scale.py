"""Measures start-up time and memory on a dataset of ImageNet's size.

It compares the start-up time with ImageFolder's, and tracks memory across workers and epochs. For
that it writes 1,281,167 small JPEGs (5 GB), made from the given photos, to a scratch folder. One in
a hundred is a copy of another, and the rest all differ.
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import psutil
from PIL import Image
from torchvision.datasets import ImageFolder

from classifiers import build_data_loader
from classifiers.data import ImageDataset
from classifiers.data.datasets import index_cache
from classifiers.data.datasets.digests import content_digests

BATCH = 64


def small_jpeg(photo: Path) -> bytes:
    Image.open(photo).convert("RGB").resize((64, 64)).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def write_dataset(root: Path, photos: list[Path], count: int) -> None:
    """Writes the dataset. A number appended to each JPEG makes the files differ."""
    jpegs = list(map(small_jpeg, photos[:100]))
    for label in range(1000):
        (folder := root / f"train/n{label:08d}").mkdir(parents=True)
        for number in range(label, count, 1000):
            content = number + 1 if number % 100 == 0 else number
            with open(f"{folder}/n{label:08d}_{number // 1000}.JPEG", "wb") as file:
                file.write(jpegs[content % len(jpegs)] + b"%d" % content)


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
        write_dataset(root, sorted(args.photos.glob("*/*")), args.count)
        time.sleep(0.1)

        first = seconds(lambda: content_digests(ImageDataset(root)))
        index_cache._read.cache_clear()  # as in a new process
        second = seconds(lambda: content_digests(ImageDataset(root)))
        print(f"first start {first:.2f} s, second {second:.3f} s ({second / first:.1%})")
        dataset = ImageDataset(root)
        shared = sum(file.stat().st_size for file in index_cache.cache_folder().glob("*.index"))
        private = dataset.rows.nbytes + dataset.labels.nbytes + dataset.catalog.digests.nbytes
        print(f"index: {shared / 1e6:.0f} MB shared, {private / 1e6:.0f} MB in each process")

        for workers in (2, 8):
            loader = build_data_loader(dataset, BATCH, workers, seed=0)
            sizes = []
            for epoch in range(6):  # across each epoch's end, where the order is drawn anew
                loader.seek((epoch + 1) * len(dataset) // BATCH - 4)
                sizes.append(max(megabytes() for _ in islice(loader, 8)))
            print(f"{workers} workers, MB at each epoch: {[round(size) for size in sizes]}")
        image_folder = seconds(lambda: ImageFolder(root / "train"))
        print(f"ImageFolder starts in {image_folder:.2f} s")


if __name__ == "__main__":
    main()
