"""Fits a temperature and thresholds on labelled images, and writes them into a new checkpoint."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.api.calibrating import calibrate_checkpoint
from classifiers.cli import add_checkpoint_arguments, add_dataset_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add("root", metavar="DATASET", help="with images that the model was not trained on")
    add_dataset_keys(parser)
    add("--aim", help="for thresholds: f1, precision=0.95 or recall=0.9 (default: no thresholds)")
    add(
        "--class",
        dest="classes",
        action="append",
        default=[],
        metavar="NAME",
        help="a class that gets a threshold (default: all)",
    )
    add("--split", choices=("train", "val", "test", "all"), help="default: as in evaluation")
    add("--output", type=Path, metavar="FILE", help="default: NAME_calibrated.pth, beside it")
    add("--device", default="auto")


def run(args: argparse.Namespace) -> None:
    names = ("aim", "classes", "split", "config_file", "overrides", "ema", "device")
    options = {name: getattr(args, name) for name in (*names, "overwrite")}
    if args.keys:
        from classifiers.data.bare_keys import parse_keys

        options |= parse_keys(args.keys)
    print(calibrate_checkpoint(args.checkpoint, args.root, args.output, **options))
