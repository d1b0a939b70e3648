"""Compares the latest evaluations of two runs, and their configs."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.cli import add_overwrite_argument
from classifiers.files import write_json
from classifiers.outputs import claim


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_a", type=Path, metavar="RUN_A", help="an output folder")
    parser.add_argument("run_b", type=Path, metavar="RUN_B")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from classifiers.evaluation.compare import compare_runs, describe_comparison

    if args.json:
        names = ("eval.json", "predictions.csv", "config.yaml")
        inputs = [run / name for run in (args.run_a, args.run_b) for name in names]
        claim({args.json: "comparison"}, args.overwrite, inputs)
    result = compare_runs(args.run_a, args.run_b)
    print(describe_comparison(result, args.run_a, args.run_b))
    if args.json:
        write_json(args.json, result)
