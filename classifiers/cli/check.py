"""Checks a dataset: classes, sizes, unreadable files, duplicates, leaks and label conflicts."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from classifiers.cli.arguments import add_dataset_keys, add_overwrite_argument, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="DIR", help="the dataset")
    add_dataset_keys(parser)
    add("--json", type=Path, metavar="FILE", help="write all findings to this file")
    add(
        "--html",
        type=Path,
        metavar="FILE",
        help="where to write the page with thumbnails (default: beside --json, or "
        "output/check_dataset.html)",
    )
    add(
        "--corrections",
        type=Path,
        metavar="FILE",
        help="where to write the proposed corrections (default: beside the page)",
    )
    add(
        "--strict",
        action="store_true",
        help="exit with status 1 if there are unreadable files, leaks, label conflicts or "
        "groups that span several splits",
    )
    add(
        "--no-labels",
        action="store_true",
        help="check every image below DIR, and ignore whatever looks like labels",
    )
    add(
        "-j",
        "--workers",
        type=positive,
        metavar="N",
        help="how many images to read at a time (default: the number of cores)",
    )
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    from classifiers.api.checking import check_dataset
    from classifiers.audit.views import INDENT
    from classifiers.data.command_line_keys import parse_keys

    result = check_dataset(
        args.root,
        json=args.json,
        html=args.html,
        proposals=args.corrections,
        workers=args.workers,
        overwrite=args.overwrite,
        no_labels=args.no_labels,
        **parse_keys(args.keys),
    )
    print(result.summary)
    print(f"{'Page:':{INDENT}}{result.page}")
    if result.proposals:
        key = shlex.quote(f"dataloader.train.dataset.corrections={result.proposals}")
        count = result.num_proposals
        print(f"{'Corrections:':{INDENT}}{count:,} proposed. Edit them, and add {key}")
    faults = [f"{key} {count:,}" for key, count in result.faults.items()]
    if args.strict and faults:
        print(f"error: --strict, and the check found: {', '.join(faults)}.", file=sys.stderr)
    return int(args.strict and bool(faults))
