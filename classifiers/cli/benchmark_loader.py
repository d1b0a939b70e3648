"""Measures our loader beside torchvision's, timm's and DALI, on your data, taking turns."""

from __future__ import annotations

import argparse

from classifiers.cli import add_timing_arguments, positive
from classifiers.errors import require


def _count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="DIR", help="a dataset: its training split, or all of an unsplit one")
    add("--config-file", metavar="FILE", help="measure this recipe's own training loader instead")
    add("-j", "--nThreads", type=_count, metavar="N", help="workers (default: 2, or the recipe's)")
    add("-b", "--batchSize", type=positive, metavar="N", help="default: 256, or the recipe's")
    add("--augment", choices=("rand", "trivial", "timm"), help="add this policy of augmentation")
    add("--accimage", action="store_true", help="also try torchvision with accimage")
    add(
        "--pack", action="append", default=[], metavar="DIR", help="also try this pack or zip of it"
    )
    add("--sweep", action="store_true", help="try our loader at several worker counts")
    add(
        "--gil",
        action="store_true",
        help="measure the share of the loader's time that holds the GIL",
    )
    add("--device", help="where the batches end up (default: auto)")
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
    from classifiers.files import write_json
    from classifiers.logs import log_to_console
    from classifiers.outputs import claim

    if args.json:
        files = files_read([args.data, *args.pack], args.config_file, args.opts)
        claim({args.json: "benchmark-loader"}, args.overwrite, images=files)
    with log_to_console():
        results = compare_loaders(args)
    if args.json:
        write_json(args.json, results)
