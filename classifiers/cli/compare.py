"""Compares runs: their latest evaluations, their speed and size, and their configs."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.cli.arguments import add_overwrite_argument
from classifiers.outputs import claim
from classifiers.utils.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=Path, metavar="RUN", help="the output folder of a run")
    add("second", type=Path, metavar="RUN", help="the run to compare with that one")
    add(
        "more",
        type=Path,
        nargs="*",
        default=[],
        metavar="RUN",
        help="any further runs to compare with it",
    )
    add("--json", type=Path, metavar="FILE", help="also write the result to this file")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from classifiers.deploy.footprint import footprint
    from classifiers.evaluation.compare import compare_runs, describe_comparison
    from classifiers.evaluation.overview import describe_runs, main_score

    first, *others = runs = [args.first, args.second, *args.more]
    if args.json:
        names = ("eval.json", "predictions.csv", "config.yaml", "model_final.pth")
        inputs = [run / name for run in runs for name in names]
        outputs = claim({args.json: "comparison"}, args.overwrite, inputs)
    comparisons = [compare_runs(first, other) for other in others]
    rows = [{"run": str(run), **main_score(run), **footprint(run)} for run in runs]
    for other, comparison in zip(others, comparisons):
        print(describe_comparison(comparison, first, other), end="\n\n")
    print(describe_runs(rows, not any(each.get("not_compared") for each in comparisons)))
    if args.json:
        result = comparisons[0] if len(runs) == 2 else {"comparisons": comparisons}
        write_json(outputs[args.json], result | {"runs": rows})
