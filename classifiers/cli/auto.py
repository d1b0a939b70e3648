"""Finds and trains the best model for a dataset, in the number of minutes that you give it."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from classifiers.cli.arguments import add_overwrite_argument, positive
from classifiers.utils.errors import Stopped

if TYPE_CHECKING:
    from classifiers.engine.launch.launcher import Rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="ROOT", help="the dataset")
    add(
        "keys",
        nargs="*",
        metavar="key=value",
        help="options of the dataset, such as label_column=1, or overrides, such as train.seed=1",
    )
    add("--minutes", type=float, default=10.0, help="the time to spend (default: 10)")
    add("--max-ms", type=float, metavar="MS", help="the most that the model may take for one image")
    add("--unlabelled", metavar="DIR", help="further images, which a fast model can learn from")
    add("--networks", metavar="NAME,NAME", help="the networks to try, starting with the cheapest")
    add("--output-dir", type=Path, metavar="DIR", help="the run's folder (default: output/auto)")
    add_overwrite_argument(parser, "the run in that folder, and other files that are in the way")
    add(
        "--num-gpus",
        type=positive,
        default=1,
        metavar="N",
        help="the number of processes, one for each device (default: 1)",
    )


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from classifiers.engine.launch.launcher import run_on_ranks

    return run_on_ranks(args.argv, args.num_gpus, lambda rank: _run_rank(args, rank, started))


def _run_rank(args: argparse.Namespace, rank: Rank, started: float) -> int:
    from classifiers.engine.launch.signals import StopRequest, exit_at_once, handling
    from classifiers.utils.logs import log_nowhere, log_to_console

    with handling(exit_at_once), log_nowhere() if rank.rank else log_to_console():
        from classifiers.auto.request import Request
        from classifiers.auto.search import run_search

        networks = [name.strip() for name in (args.networks or "").split(",") if name.strip()]
        request = Request(
            args.root, args.minutes, args.max_ms, args.unlabelled, networks, args.keys
        )
        try:
            run_search(request, args.output_dir, args.overwrite, started, StopRequest(), rank)
        except Stopped as stop:
            if rank.local_rank == 0:
                saved = f" The best model so far is {stop.saved}." if stop.saved else ""
                again = "the same command" + " without --overwrite" * args.overwrite
                name = signal.Signals(stop.number).name
                text = f"Stopped by a signal ({name}).{saved} To continue, run {again}."
                print(text, file=sys.stderr, flush=True)
            return 128 + stop.number
    return 0
