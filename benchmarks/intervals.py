#!/usr/bin/env python3
"""Measures how many held-out images the prediction intervals of a number cover.

For each seed, the images are divided at random: half train a model, a quarter calibrate it, and a
quarter test the intervals. Further arguments override keys of the recipe.
"""

import argparse
import csv
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import classifiers
from classifiers.data import ImageDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a table of loose files")
    parser.add_argument("column", help="its column of numbers")
    parser.add_argument("--coverage", type=float, default=0.9)
    parser.add_argument("--recipe", default="fewshot")
    parser.add_argument("--seeds", type=int, default=10, help="how many divisions to try")
    args, overrides = parser.parse_known_args()
    images = ImageDataset(args.data, "all", number_column=args.column)
    paths, values = np.array(list(map(images.path, range(len(images))))), images.labels.ravel()
    tested, covered = [], []
    for seed in range(args.seeds):
        order = np.random.default_rng(seed).permutation(len(paths))
        splits = np.array(["train", "train", "val", "test"])[order % 4]
        is_test = splits == "test"
        with tempfile.TemporaryDirectory() as folder:
            with open(table := Path(folder, "labels.csv"), "w", newline="") as file:
                rows = zip(paths[~is_test], values[~is_test], splits[~is_test])
                csv.writer(file).writerows([("path", "value", "split"), *rows])
            keys = ["dataloader.train.dataset.number_column=value", f"train.seed={seed}"]
            run = classifiers.fit(table, args.recipe, Path(folder, "run"), [*keys, *overrides])
            calibrated = classifiers.calibrate(run.checkpoint, table, coverage=args.coverage)
            results: Any = classifiers.Predictor(calibrated)(paths[is_test].tolist())
        low, high = np.array([result.interval for result in results]).T
        tested.append(values[is_test])
        covered.append((low <= values[is_test]) & (values[is_test] <= high))
        print(f"seed {seed}: {covered[-1].mean():.1%} covered, width {(high - low).mean():.3g}")
    truth, is_covered = np.concatenate(tested), np.concatenate(covered)
    print(f"all seeds: {is_covered.mean():.1%} of {len(truth):,} covered")
    for value in np.unique(truth) if len(np.unique(truth)) <= 10 else ():
        own = is_covered[truth == value]
        print(f"true value {value:g}: {own.mean():.1%} of {len(own):,} covered")


if __name__ == "__main__":
    main()
