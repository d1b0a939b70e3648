"""Fits a temperature, thresholds or prediction intervals, and writes a new checkpoint."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.api.calibrating import calibrate_checkpoint
from classifiers.cli.arguments import add_checkpoint_arguments, add_dataset_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser, "the file at --output, even an earlier model")
    add = parser.add_argument
    add("root", metavar="DATASET", help="labelled images that the model was not trained on")
    add_dataset_keys(parser)
    add(
        "--aim",
        help="what the thresholds are chosen for: f1, or a minimum such as precision=0.95 or"
        " recall=0.9 that must hold on new images (default: no thresholds)",
    )
    add(
        "--class",
        dest="classes",
        action="append",
        default=[],
        metavar="NAME",
        help="a class that gets a threshold, or COLUMN=CLASS among several outputs; may be repeated"
        " (default: all classes)",
    )
    add(
        "--coverage",
        metavar="SHARE",
        help="for a number, the share of new images whose true value is to lie within its"
        " prediction interval (default: 0.9)",
    )
    add(
        "--split",
        choices=("train", "val", "test", "all"),
        help="the split to use (default: the one that evaluation uses)",
    )
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="the new checkpoint (default: NAME_calibrated.pth, beside CHECKPOINT)",
    )
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:1, xpu or mps")


def run(args: argparse.Namespace) -> None:
    names = ("aim", "classes", "coverage", "split", "config_file", "overrides", "ema", "device")
    options = {name: getattr(args, name) for name in (*names, "overwrite")}
    if args.keys:
        from classifiers.data.command_line_keys import parse_scoring_keys

        options |= parse_scoring_keys(args.keys)
    print(calibrate_checkpoint(args.checkpoint, args.root, args.output, **options))
