"""Packs a dataset into tar shards with an index. A pack can be used as any dataset root."""

from __future__ import annotations

import argparse

from classifiers.cli.arguments import add_dataset_keys, add_overwrite_argument, positive
from classifiers.utils.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="the dataset: a path, or a URL such as s3://bucket/photos")
    add("target", metavar="DST", help="where to write the pack: a new or empty folder, or a URL")
    add_dataset_keys(parser)
    add(
        "--short-side",
        type=positive,
        metavar="N",
        help="shrink larger images until their shorter side has N pixels",
    )
    add("--raw", action="store_true", help="store uncompressed pixels, which need no decoding")
    add(
        "--quality",
        type=positive,
        default=90,
        metavar="Q",
        help="the JPEG quality of shrunk images (default: 90); from 95, colour keeps its "
        "full resolution",
    )
    add(
        "--shard-mb",
        type=positive,
        default=1024,
        metavar="N",
        help="the size of each shard in MB (default: 1024)",
    )
    add(
        "-j",
        "--workers",
        type=positive,
        metavar="N",
        help="how many images to read at a time (default: the number of cores)",
    )
    add_overwrite_argument(parser, "the pack in DST, or write beside other files there")


def run(args: argparse.Namespace) -> None:
    require(args.quality <= 100, "--quality must be from 1 to 100.")
    from classifiers.data.command_line_keys import parse_keys
    from classifiers.data.index.catalog import LEFT_OUT
    from classifiers.data.packing.write import pack_dataset
    from classifiers.device import default_workers
    from classifiers.utils.errors import some_of
    from classifiers.utils.logs import log_to_console

    form = args.short_side, args.raw, args.quality, args.shard_mb << 20
    workers, keys = args.workers or default_workers(), parse_keys(args.keys)
    with log_to_console():
        pack = pack_dataset(args.source, args.target, *form, workers, args.overwrite, **keys)
    labels = f"of {len(pack.classes):,} classes"
    if pack.targets and not pack.has_only_flags:
        labels = f"with {some_of(repr(target.name) for target in pack.targets)}"
    images = f"{(pack.final_labels != LEFT_OUT).sum():,} images {labels}"
    size = f"{sum(pack.shards.values()) / 1e6:,.1f} MB in {len(pack.shards)} shards"
    print(f"Packed {images} into {args.target}: {size}")
