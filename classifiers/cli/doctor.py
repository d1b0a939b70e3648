"""Checks that this machine trains correctly, and measures how fast. It needs no dataset."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from classifiers.cli.arguments import add_overwrite_argument, positive
from classifiers.utils.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--num-gpus",
        type=positive,
        default=1,
        metavar="N",
        help="the number of processes, one for each device (default: 1)",
    )
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:1, xpu or mps")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="CHECK",
        help="run only these checks and those that they depend on",
    )
    add(
        "--skip",
        nargs="+",
        default=[],
        metavar="CHECK",
        help="leave out these checks, such as compile",
    )
    add(
        "--time-limit",
        type=positive,
        metavar="SECONDS",
        help="the time limit for every check (default: each has its own)",
    )
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write the results to this file, for a bug report",
    )
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    require(
        sys.version_info >= (3, 11),
        f"classifiers needs Python 3.11 or later, and this is {sys.version.split()[0]}. In a "
        "clone, `make setup` builds an environment: then use .conda/bin/python.",
    )
    from classifiers.doctor.checks import choose_checks
    from classifiers.doctor.report import examine
    from classifiers.outputs import claim
    from classifiers.utils.files import write_json

    checks = choose_checks(args.only, args.skip)
    if args.json:
        outputs = claim({args.json: "doctor"}, args.overwrite)
    report = examine(checks, args.device, args.num_gpus, args.time_limit)
    if args.json:
        write_json(outputs[args.json], report)
    return 0 if report["passed"] else 1
