"""Measures a recipe's training speed from disk, beside its ceiling and two usual loops."""

from __future__ import annotations

import argparse

from classifiers.cli import add_timing_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", required=True, metavar="FILE", help="a config, or a shipped recipe's name")
    add_timing_arguments(parser, seconds=5)
    add("opts", nargs="*", metavar="key=value", help="overrides of the config")


def run(args: argparse.Namespace) -> None:
    from classifiers.benchmark.inputs import files_read
    from classifiers.benchmark.training import compare_training
    from classifiers.files import write_json
    from classifiers.logs import log_to_console
    from classifiers.outputs import claim

    if args.json:
        files = files_read([], args.config_file, args.opts)
        claim({args.json: "benchmark-train"}, args.overwrite, images=files)
    with log_to_console():
        results = compare_training(args.config_file, args.opts, args.rounds, args.seconds)
    if args.json:
        write_json(args.json, results)
