"""Changes 5% of the validation labels, and measures how many rank at the top of `suspects.csv`.

Further arguments are passed to `classifiers train --eval-only`. With --cross-validate, the training
labels are changed instead, and further arguments are passed to `classifiers cross-validate`.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from classifiers import cli
from classifiers.data import ImageDataset
from classifiers.utils.files import read_csv, write_csv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data")
    parser.add_argument("--cross-validate", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="chooses the labels to flip")
    args, overrides = parser.parse_known_args()
    split = {"split": "train", "holdout": 0} if args.cross_validate else {"split": "val"}
    dataset, rng = ImageDataset(args.data, **split), random.Random(args.seed)
    labels = {dataset.path(n): dataset.classes[label] for n, label in enumerate(dataset.labels)}
    flipped = rng.sample(sorted(labels), len(labels) // 20)
    for path in flipped:
        labels[path] = rng.choice([name for name in dataset.classes if name != labels[path]])

    with tempfile.TemporaryDirectory() as scratch:
        with open(table := Path(scratch, "labels.csv"), "w", encoding="utf-8", newline="") as file:
            write_csv(file, ["path", "label"], labels.items())
        command = ["train", "--eval-only", f"dataloader.test.dataset.root={table}"]
        if args.cross_validate:
            key = "dataloader.train.dataset"
            command = ["cross-validate", f"{key}.root={args.data}", f"{key}.corrections={table}"]
        if code := cli.main([*command, f"train.output_dir={scratch}/out", *overrides]):
            sys.exit(code)
        ranking = [row["path"] for row in read_csv(Path(scratch, "out/suspects.csv"))]
    for top in sorted(
        {len(flipped) // 5, len(flipped) // 2, len(flipped), len(ranking) // 20} - {0}
    ):
        hits = len(set(ranking[:top]) & set(flipped))
        print(
            f"top {top} of {len(ranking)}: {hits / top:.0%} are flipped labels "
            f"({hits} of the {len(flipped)})"
        )


if __name__ == "__main__":
    main()
