"""Measures a recipe's training speed, and compares it with its upper limit and two usual loops."""

from __future__ import annotations

import argparse

from classifiers.cli.arguments import add_config_arguments, add_timing_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_timing_arguments(parser, seconds=5)


def run(args: argparse.Namespace) -> None:
    from classifiers.benchmark.inputs import files_read
    from classifiers.benchmark.training import compare_training
    from classifiers.outputs import claim
    from classifiers.utils.files import write_json
    from classifiers.utils.logs import log_to_console

    if args.json:
        files = files_read([], args.config_file, args.opts)
        outputs = claim({args.json: "benchmark-train"}, args.overwrite, images=files)
    with log_to_console():
        results = compare_training(args.config_file, args.opts, args.rounds, args.seconds)
    if args.json:
        write_json(outputs[args.json], results)
