"""Checks a dataset: classes, sizes, unreadable files, duplicates, leaks and label conflicts."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from classifiers.cli import add_dataset_keys, add_overwrite_argument, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="DIR", help="the dataset")
    add_dataset_keys(parser)
    add("--json", type=Path, metavar="FILE", help="write all findings here")
    add(
        "--html",
        type=Path,
        metavar="FILE",
        help="the page with thumbnails (default: beside --json, or output/check_dataset.html)",
    )
    add(
        "--corrections",
        type=Path,
        metavar="FILE",
        help="the corrections that would settle the findings (default: beside the page)",
    )
    strict = "exit with 1 on unreadable files, leaks, conflicts or divided groups"
    add("--strict", action="store_true", help=strict)
    add("-j", "--workers", type=positive, metavar="N", help="default: the cores available")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    from classifiers.api.checking import check_dataset
    from classifiers.audit.views import INDENT
    from classifiers.data.bare_keys import parse_keys

    found = check_dataset(
        args.root,
        json=args.json,
        html=args.html,
        proposals=args.corrections,
        workers=args.workers,
        overwrite=args.overwrite,
        **parse_keys(args.keys),
    )
    print(found.summary)
    print(f"{'Page:':{INDENT}}{found.page}")
    if found.proposals:
        key = shlex.quote(f"dataloader.train.dataset.corrections={found.proposals}")
        count = found.num_proposals
        print(f"{'Corrections:':{INDENT}}{count:,} proposed. Edit them, and add {key}")
    faults = [f"{key} {count:,}" for key, count in found.faults.items()]
    if args.strict and faults:
        print(f"error: --strict, and the check found: {', '.join(faults)}.", file=sys.stderr)
    return int(args.strict and bool(faults))
