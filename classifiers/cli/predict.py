"""Predicts the classes or numbers of images with a checkpoint."""

from __future__ import annotations

import argparse
import dataclasses
import gc
from pathlib import Path
from typing import TYPE_CHECKING

from classifiers.cli.arguments import add_checkpoint_arguments, positive
from classifiers.utils.errors import require

if TYPE_CHECKING:
    from classifiers.engine.launch.launcher import Rank

_FORMATS = ("table", "csv", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="IMAGE_OR_DIR", help="the images or folders to classify")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="write to this .csv or .json file (default: the screen)",
    )
    add(
        "--format",
        choices=_FORMATS,
        help="the output format (default: the suffix of --output, or a table)",
    )
    add(
        "-k",
        "--top-k",
        type=positive,
        metavar="K",
        help="how many classes to list for each image (default: 3, but 1 in CSV and in a table"
        " of several outputs)",
    )
    add(
        "--probabilities",
        action="store_true",
        help="give the probability of every class; in CSV, each gets a column",
    )
    add(
        "--flip-averaging",
        action="store_true",
        help="average the predictions for each image and its mirror image",
    )
    add("--reject-unknown", action="store_true", help="mark images unlike the training images")
    add("--explain", type=Path, metavar="DIR", help="write a heatmap of each image to this folder")
    add(
        "--explain-target",
        metavar="NAME",
        help="the class that the heatmaps are for, or for several outputs a column or COLUMN=CLASS"
        " (default: the predicted class)",
    )
    add(
        "--intensity-range",
        metavar="LOW,HIGH",
        help="the values of black and white in images of more than 8 bits, or `image` to use"
        " each image's own range",
    )
    add(
        "-b",
        "--batch-size",
        type=positive,
        default=64,
        metavar="N",
        help="the batch size (default: 64)",
    )
    add(
        "-j",
        "--workers",
        type=positive,
        metavar="N",
        help="how many images to read at a time (default: the number of cores)",
    )
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:1, xpu or mps")
    add(
        "--num-gpus",
        type=positive,
        default=1,
        metavar="N",
        help="divide the images among N processes, one for each device (default: 1)",
    )
    add(
        "--max-unreadable",
        type=float,
        default=0.1,
        metavar="SHARE",
        help="exit with status 1 if a larger share of the images is unreadable (default: 0.1)",
    )


def run(args: argparse.Namespace) -> int:
    # Importing torch creates a million objects, which the garbage collector would scan repeatedly.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        return _predict(args)
    finally:
        gc.set_threshold(*thresholds)


def _predict(args: argparse.Namespace) -> int:
    form = args.format or (args.output.suffix[1:].lower() if args.output else "table")
    require(form in _FORMATS, f"--output must end in .csv or .json, unlike {args.output}.")
    require(0 <= args.max_unreadable <= 1, "--max-unreadable is a share, from 0 to 1.")
    require(args.explain or args.explain_target is None, "--explain-target needs --explain DIR.")
    if args.num_gpus == 1:
        _write(args, form)
        return 0
    from classifiers.engine.launch.launcher import run_on_ranks

    return run_on_ranks(args.argv, args.num_gpus, lambda rank: _run_rank(args, form, rank))


def _run_rank(args: argparse.Namespace, form: str, rank: Rank) -> int:
    from classifiers.device import select_device
    from classifiers.engine.job import joined

    device = select_device(args.device, rank.local_rank, rank.local_size)
    device.activate(tf32=False, autotune=False)
    args.device = str(device.torch)
    with joined(device, rank):
        _write(args, form)
    return 0


def _write(args: argparse.Namespace, form: str) -> None:
    from classifiers.deploy.predict_files import PredictOptions, predict_files

    names = [field.name for field in dataclasses.fields(PredictOptions)]
    predict_files(PredictOptions(**{name: getattr(args, name) for name in names}), form)
