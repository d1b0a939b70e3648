"""Picks the images to label next, and writes a table and a page for labelling them."""

from __future__ import annotations

import argparse

from classifiers.cli.arguments import add_dataset_keys, add_overwrite_argument, positive

_OPTIONS = ("labelled", "classes", "count", "output", "network", "sample", "seed", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the images, in a folder, a zip archive or a pack")
    add_dataset_keys(parser)
    add(
        "--labelled",
        action="append",
        metavar="ROOT",
        help="the labels so far: a folder of earlier rounds' tables, a table (may be repeated), or "
        "any dataset of classes",
    )
    add("--classes", metavar="NAME,NAME", help="their names, which give the first guesses")
    add("--count", type=positive, metavar="N", help="how many images to pick (default: 30)")
    add("--output", metavar="FILE", help="the table, with the page beside it (default: next.csv)")
    add("--network", metavar="NAME", help="what compares the images (default: DINOv2-small)")
    add("--sample", type=positive, metavar="N", help="the most to pick among (default: 3,000)")
    add("--seed", type=int, metavar="N", help="chooses that sample (default: 0)")
    add("--device", help="auto (the default), cpu, cuda, cuda:1, xpu or mps")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from classifiers.api.suggesting import suggest_next
    from classifiers.data.command_line_keys import parse_keys

    stated = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    print(suggest_next(args.folder, overwrite=args.overwrite, **stated, **parse_keys(args.keys)))
