"""Classifies images with a checkpoint."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from classifiers.cli import add_checkpoint_arguments, positive
from classifiers.errors import require
from classifiers.files import atomic_write
from classifiers.outputs import claim

if TYPE_CHECKING:
    from classifiers.deploy import Prediction

_FORMATS = ("table", "csv", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="IMAGE_OR_DIR")
    add("--output", type=Path, metavar="FILE", help="a .csv or .json file (default: the screen)")
    add("--format", choices=_FORMATS, help="default: by the suffix of --output, or a table")
    add("-k", "--top-k", type=positive, metavar="K", help="default: 1 in CSV, and otherwise 3")
    add("--probabilities", action="store_true", help="give every class's; in CSV, a column each")
    add("--flip-averaging", action="store_true", help="average with each image's mirror image")
    add("--reject-unknown", action="store_true", help="mark images unlike the training images")
    add("--explain", type=Path, metavar="DIR", help="write a heatmap of each image there")
    add("-b", "--batch-size", type=positive, default=64, metavar="N")
    add("-j", "--workers", type=positive, metavar="N", help="default: the cores available")
    add("--device", default="auto")


def run(args: argparse.Namespace) -> None:
    # Importing torch makes a million objects, which the collector would search again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        _predict(args)
    finally:
        gc.set_threshold(*thresholds)


def _predict(args: argparse.Namespace) -> None:
    form = args.format or (args.output.suffix[1:].lower() if args.output else "table")
    require(form in _FORMATS, f"--output must end in .csv or .json, unlike {args.output}.")
    from tqdm import tqdm

    from classifiers.data.sources.files import LooseImages
    from classifiers.data.sources.shards import pack_files
    from classifiers.deploy import Predictor
    from classifiers.deploy.explaining import heatmap_files, write_heatmap
    from classifiers.deploy.results import Writer
    from classifiers.logs import log_to_console

    with log_to_console(sys.stderr):
        images = LooseImages(args.inputs)
    paths = list(map(images.path, range(len(images))))
    places = list(map(os.path.abspath, paths)) if args.explain else []  # some may be URLs
    heatmaps = heatmap_files(args.explain, places, args.inputs) if args.explain else []
    outputs = dict.fromkeys(heatmaps, "heatmap")
    outputs |= {args.output: "predicted classes"} if args.output else {}
    packs = [file for name in args.inputs for file in pack_files(Path(name).expanduser())]
    claim(outputs, args.overwrite, [args.checkpoint, args.config_file, *args.inputs, *packs], paths)
    names = ("ema", "device", "batch_size", "reject_unknown", "flip_averaging")
    options = {name: getattr(args, name) for name in names} | {"num_workers": args.workers}
    predictor = Predictor(args.checkpoint, args.config_file, args.overrides, **options)
    require(
        predictor.classes or not (args.probabilities and form == "csv"),
        f"{args.checkpoint} names no classes, to title the columns with. Use --format json.",
    )
    print(f"Using {predictor.restored} of {args.checkpoint}", file=sys.stderr)
    top_k, counts = args.top_k or (1 if form == "csv" else 3), Counter[str]()

    def results() -> Iterator[Prediction]:
        stream = predictor.stream(images, sys.maxsize if args.probabilities else top_k)
        bar = tqdm(stream, total=len(images), leave=False, disable=None, unit=" images")
        for index, result in enumerate(bar):
            counts.update(unreadable=result.error is not None, unknown=bool(result.unknown))
            if heatmaps and result.classes:
                write_heatmap(heatmaps[index], predictor, images, index, result)
            yield result
        require(counts["unreadable"] < len(images), "None of the inputs is a readable image.")

    target = (
        atomic_write(args.output, text=True) if args.output else contextlib.nullcontext(sys.stdout)
    )
    with log_to_console(sys.stderr), target as file:
        every_class = predictor.classes if args.probabilities else ()
        write = getattr(Writer(file, predictor.weights, top_k, every_class), form)
        write(results() if args.output else list(results()))  # the screen waits for the bar
    if args.output or args.explain or counts.total():
        failed, where = counts["unreadable"], f" into {args.output}" if args.output else ""
        parts = [f"Classified {len(images) - failed:,} images{where}", f"{failed:,} unreadable"]
        parts += [f"{counts['unknown']:,} unknown"] if args.reject_unknown else []
        parts += [f"heatmaps in {args.explain}"] if args.explain else []
        print("; ".join(parts), file=sys.stderr)
