"""Measures the speed of our loader, torchvision's, timm's and DALI on your data."""

from __future__ import annotations

import argparse

from classifiers.cli.arguments import add_timing_arguments, positive
from classifiers.utils.errors import require


def _count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        metavar="DIR",
        help="the dataset to load: its training split, or all of it if it has no splits",
    )
    add(
        "--config-file",
        metavar="FILE",
        help="measure this config's training loader instead of --data",
    )
    add(
        "-j",
        "--nThreads",
        type=_count,
        metavar="N",
        help="the number of workers (default: 2, or the config's)",
    )
    add(
        "-b",
        "--batchSize",
        type=positive,
        metavar="N",
        help="the batch size (default: 256, or the config's)",
    )
    add("--augment", choices=("rand", "trivial", "timm"), help="add this augmentation policy")
    add("--accimage", action="store_true", help="also try torchvision with accimage")
    add(
        "--pack",
        action="append",
        default=[],
        metavar="DIR",
        help="also measure this pack or zip archive of the dataset (may be repeated)",
    )
    add("--sweep", action="store_true", help="measure our loader with several numbers of workers")
    add(
        "--gil",
        action="store_true",
        help="measure how much of its time the loader holds Python's GIL",
    )
    add("--device", help="the device that batches are copied to (default: auto)")
    add_timing_arguments(parser, seconds=2)
    add("opts", nargs="*", metavar="key=value", help="overrides of the recipe")


def run(args: argparse.Namespace) -> None:
    require(bool(args.data) != bool(args.config_file), "Give either --data or --config-file.")
    require(args.config_file or not args.opts, f"Overrides need --config-file: {args.opts[:1]}")
    require(
        args.data or not args.augment,
        "--augment needs --data. With a recipe, set dataloader.train.dataset.transform.augment.",
    )
    from classifiers.benchmark.inputs import files_read
    from classifiers.benchmark.loader_report import compare_loaders
    from classifiers.outputs import claim
    from classifiers.utils.files import write_json
    from classifiers.utils.logs import log_to_console

    if args.json:
        files = files_read([args.data, *args.pack], args.config_file, args.opts)
        outputs = claim({args.json: "benchmark-loader"}, args.overwrite, images=files)
    with log_to_console():
        results = compare_loaders(args)
    if args.json:
        write_json(outputs[args.json], results)
