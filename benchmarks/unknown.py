#!/usr/bin/env python3
"""Measures how many images `--reject-unknown` rejects, from known and from unknown classes.

It trains on a random half of a dataset's classes. The validation images of the other half are the
"near" unknowns, and images of another kind are the "far" ones. Further arguments override keys of
the recipe.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import classifiers
from classifiers.data import ImageDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset of loose files, with one label an image")
    parser.add_argument("far", help="images of another kind")
    parser.add_argument("--layout", default="auto")
    parser.add_argument("--recipe", default="fewshot")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, overrides = parser.parse_known_args()
    splits = {name: ImageDataset(args.data, name, layout=args.layout) for name in ("train", "val")}
    rows = [
        (images.path(index), images.classes[label], name)
        for name, images in splits.items()
        for index, label in enumerate(images.labels)
    ]
    classes = splits["train"].classes
    for seed in args.seeds:
        trained_classes = set(random.Random(seed).sample(classes, (len(classes) + 1) // 2))
        with tempfile.TemporaryDirectory() as folder:
            with open(table := Path(folder, "labels.csv"), "w", newline="") as file:
                kept = (row for row in rows if row[1] in trained_classes)
                csv.writer(file).writerows([("path", "label", "split"), *kept])
            seeded = [f"train.seed={seed}", *overrides]
            run = classifiers.fit(table, args.recipe, Path(folder, "run"), seeded)
            predictor = classifiers.Predictor(run.checkpoint, reject_unknown=True)
        held_out = [
            (path, label in trained_classes) for path, label, split in rows if split == "val"
        ]
        groups = {
            "known": [path for path, is_known in held_out if is_known],
            "near": [path for path, is_known in held_out if not is_known],
            "far": [args.far],
        }
        for name, inputs in groups.items():
            rejections = [result.unknown for result in predictor(inputs) if not result.error]
            print(f"seed {seed}, {name}: {rejections.count(True)} of {len(rejections)} rejected")


if __name__ == "__main__":
    main()
