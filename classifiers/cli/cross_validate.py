"""Trains a recipe once for each fold, and scores every image by a model that never saw it."""

from __future__ import annotations

import argparse
import signal
import sys
from types import FrameType
from typing import TYPE_CHECKING

from classifiers.cli.arguments import add_config_arguments, add_overwrite_argument, positive
from classifiers.utils.errors import Stopped

if TYPE_CHECKING:
    from classifiers.engine.launch.launcher import Rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--folds",
        type=positive,
        metavar="N",
        help="how many parts the training images are divided into (default: 5)",
    )
    add("--resume", action="store_true", help="continue the folds in train.output_dir, if any")
    add_overwrite_argument(
        parser, "the folds in train.output_dir, and other files that are in the way"
    )
    add(
        "--num-gpus",
        type=positive,
        default=1,
        metavar="N",
        help="how many processes train each fold together (default: 1)",
    )


def run(args: argparse.Namespace) -> int:
    from classifiers.engine.launch.launcher import run_on_ranks

    return run_on_ranks(args.argv, args.num_gpus, lambda rank: _run_rank(args, rank))


def _run_rank(args: argparse.Namespace, rank: Rank) -> int:
    from classifiers.engine.launch.signals import handling
    from classifiers.utils.logs import log_nowhere, log_to_console

    try:
        with handling(_stop), log_nowhere() if rank.rank else log_to_console():
            from classifiers.engine.cross_validation.run import run_folds
            from classifiers.engine.job import read_config

            cfg = read_config(args.config_file, args.opts)
            run_folds(cfg, args.folds, rank, args.config_file, args.resume, args.overwrite)
    except Stopped as stop:
        if rank.local_rank == 0:
            saved = f" and saved {stop.saved}" if stop.saved else ""
            flag = "--resume in place of --overwrite" if args.overwrite else "--resume"
            name = signal.Signals(stop.number).name
            text = f"Stopped by a signal ({name}){saved}. To go on, run it again with {flag}."
            print(text, file=sys.stderr, flush=True)
        return 128 + stop.number
    return 0


def _stop(number: int, frame: FrameType | None) -> None:
    """The signal handler between folds, when there is nothing to save."""
    raise Stopped(number)
