"""Compares the latest evaluations of two runs, and their configs."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.cli.arguments import add_overwrite_argument
from classifiers.outputs import claim
from classifiers.utils.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_a", type=Path, metavar="RUN_A", help="the output folder of one run")
    parser.add_argument(
        "run_b", type=Path, metavar="RUN_B", help="the output folder of the other run"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the result to this file"
    )
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from classifiers.evaluation.compare import compare_runs, describe_comparison

    if args.json:
        names = ("eval.json", "predictions.csv", "config.yaml")
        inputs = [run / name for run in (args.run_a, args.run_b) for name in names]
        outputs = claim({args.json: "comparison"}, args.overwrite, inputs)
    result = compare_runs(args.run_a, args.run_b)
    print(describe_comparison(result, args.run_a, args.run_b))
    if args.json:
        write_json(outputs[args.json], result)
