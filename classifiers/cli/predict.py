"""Classifies images with a checkpoint."""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING

from classifiers.cli import add_checkpoint_arguments, positive
from classifiers.errors import require
from classifiers.files import atomic_write, write_csv
from classifiers.outputs import claim

if TYPE_CHECKING:
    from classifiers.deploy import Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="IMAGE_OR_DIR")
    add("--output", type=Path, metavar="FILE", help="a .csv or .json file (default: the screen)")
    add("--format", choices=_WRITERS, help="default: by the suffix of --output, or a table")
    add("-k", "--top-k", type=positive, metavar="K", help="default: 1 in CSV, and otherwise 3")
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
    require(form in _WRITERS, f"--output must end in .csv or .json, unlike {args.output}.")
    from tqdm import tqdm

    from classifiers.data.sources.files import LooseImages
    from classifiers.data.sources.shards import pack_files
    from classifiers.deploy import Predictor
    from classifiers.logs import log_to_console

    images = LooseImages(args.inputs)
    if args.output:
        packs = [file for name in args.inputs for file in pack_files(Path(name).expanduser())]
        inputs = [args.checkpoint, args.config_file, *args.inputs, *packs]
        files = map(images.path, range(len(images)))
        claim({args.output: "predicted classes"}, args.overwrite, inputs, files)
    options = dict(
        ema=args.ema, device=args.device, batch_size=args.batch_size, num_workers=args.workers
    )
    predictor = Predictor(args.checkpoint, args.config_file, args.overrides, **options)
    print(f"Using {predictor.restored} of {args.checkpoint}", file=sys.stderr)
    target = (
        atomic_write(args.output, text=True) if args.output else contextlib.nullcontext(sys.stdout)
    )
    with log_to_console(sys.stderr), target as file:
        top_k = args.top_k or (1 if form == "csv" else 3)
        stream = predictor.stream(images, top_k)
        results = list(tqdm(stream, total=len(images), leave=False, disable=None, unit=" images"))
        failed = sum(result.error is not None for result in results)
        require(failed < len(results), "None of the inputs is a readable image.")
        _WRITERS[form](file, results, predictor.weights, top_k)
    if args.output or failed:
        where = f" into {args.output}" if args.output else ""
        print(
            f"Classified {len(results) - failed:,} images{where}; {failed:,} unreadable",
            file=sys.stderr,
        )


def _write_table(file: IO[str], results: list[Prediction], weights: str, top_k: int) -> None:
    good = [result for result in results if result.classes]
    paths = [min(result.path, os.path.relpath(result.path), key=len) for result in good]
    width = max(map(len, paths))
    for path, result in zip(paths, good):
        guesses = (f"{name} {p:.1%}" for name, p in zip(result.classes, result.probabilities))
        labels = f"[{result.prediction}]  " if hasattr(result, "labels") else ""
        print(f"{path:{width}}  {labels}{', '.join(guesses)}", file=file)


def _write_csv(file: IO[str], results: list[Prediction], weights: str, top_k: int) -> None:
    good = [result for result in results if result.classes]
    # With one label an image, the likeliest class is the prediction itself.
    ranks = range(
        0 if hasattr(good[0], "labels") and top_k > 1 else 1, min(top_k, len(good[0].classes))
    )
    suffixes = ["", *(f"_{rank + 1}" for rank in ranks)]
    header = ["path", *(name + end for end in suffixes for name in ("prediction", "confidence"))]

    def row(result: Prediction) -> list[str | None]:
        pairs = [(result.prediction, result.confidence)]
        pairs += [(result.classes[rank], result.probabilities[rank]) for rank in ranks]
        return [result.path, *(cell for name, p in pairs for cell in (name, f"{p:.6f}"))]

    write_csv(file, header, map(row, good))


def _write_json(file: IO[str], results: list[Prediction], weights: str, top_k: int) -> None:
    rows = [
        {"prediction": r.prediction, "confidence": r.confidence, **vars(r), "weights": weights}
        for r in results
    ]
    print(json.dumps(rows, indent=1), file=file)


_WRITERS = {"table": _write_table, "csv": _write_csv, "json": _write_json}
