"""Flips 5% of the validation labels, and measures how many top `suspects.csv`.

Any further arguments go to `classifiers train --eval-only`.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from classifiers import cli
from classifiers.data import ImageDataset
from classifiers.files import read_csv, write_csv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    args, more = parser.parse_known_args()
    dataset, rng = ImageDataset(args.data, "val"), random.Random(0)
    labels = {dataset.path(n): dataset.classes[label] for n, label in enumerate(dataset.labels)}
    flipped = rng.sample(sorted(labels), len(labels) // 20)
    for path in flipped:
        labels[path] = rng.choice([name for name in dataset.classes if name != labels[path]])

    with tempfile.TemporaryDirectory() as scratch:
        with open(table := Path(scratch, "labels.csv"), "w", encoding="utf-8", newline="") as file:
            write_csv(file, ["path", "label"], labels.items())
        places = f"dataloader.test.dataset.root={table}", f"train.output_dir={scratch}/out"
        if code := cli.main(["train", "--eval-only", *places, *more]):
            sys.exit(code)
        ranking = [row["path"] for row in read_csv(Path(scratch, "out/suspects.csv"))]
    for top in (len(flipped) // 5, len(flipped) // 2, len(flipped)):
        print(f"top {top}: {len(set(ranking[:top]) & set(flipped)) / top:.0%} are flipped labels")


if __name__ == "__main__":
    main()
