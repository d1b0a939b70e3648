"""Packs a dataset into tar shards with an index. The pack goes wherever a dataset root goes."""

from __future__ import annotations

import argparse

from classifiers.cli import add_dataset_keys, add_overwrite_argument, positive
from classifiers.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="the dataset: a path, or a URL such as s3://bucket/photos")
    add("target", metavar="DST", help="a new or empty folder, or such a URL")
    add_dataset_keys(parser)
    add("--short-side", type=positive, metavar="N", help="shrink larger images to this")
    add("--raw", action="store_true", help="store pixels, which need no decoding")
    quality = "of shrunk JPEGs (default: 90); from 95, colour keeps its full resolution"
    add("--quality", type=positive, default=90, metavar="Q", help=quality)
    add("--shard-mb", type=positive, default=1024, metavar="N", help="default: 1024")
    add("-j", "--workers", type=positive, metavar="N", help="default: the cores available")
    add_overwrite_argument(parser, "the pack in DST, or write beside other files there")


def run(args: argparse.Namespace) -> None:
    require(args.quality <= 100, "--quality must be from 1 to 100.")
    from classifiers.data.bare_keys import parse_keys
    from classifiers.data.pack import pack_dataset
    from classifiers.data.sources.catalog import LEFT_OUT
    from classifiers.device import default_workers
    from classifiers.logs import log_to_console

    form = args.short_side, args.raw, args.quality, args.shard_mb << 20
    workers, keys = args.workers or default_workers(), parse_keys(args.keys)
    with log_to_console():
        pack = pack_dataset(args.source, args.target, *form, workers, args.overwrite, **keys)
    images = f"{(pack.final_labels != LEFT_OUT).sum():,} images of {len(pack.classes):,} classes"
    size = f"{sum(pack.shards.values()) / 1e6:,.1f} MB in {len(pack.shards)} shards"
    print(f"Packed {images} into {args.target}: {size}")
