"""Compares the latest evaluations of two runs, and their configs."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_a", type=Path, metavar="RUN_A", help="an output folder")
    parser.add_argument("run_b", type=Path, metavar="RUN_B")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")


def run(args: argparse.Namespace) -> None:
    from classifiers.evaluation.compare import compare_runs, describe_comparison

    result = compare_runs(args.run_a, args.run_b)
    print(describe_comparison(result, args.run_a, args.run_b))
    if args.json:
        write_json(args.json, result)
