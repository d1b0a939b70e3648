"""Trains, resumes or evaluates a LazyConfig recipe."""

from __future__ import annotations

import argparse
import shlex
import signal
import sys
from typing import TYPE_CHECKING

from classifiers.cli.arguments import add_config_arguments, add_overwrite_argument, positive
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.errors import Stopped, require

if TYPE_CHECKING:
    from classifiers.engine.launch.launcher import Rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--resume", action="store_true", help="continue the run in train.output_dir, if any")
    add_overwrite_argument(
        parser, "the run in train.output_dir, and other files that are in the way"
    )
    add(
        "--eval-only",
        action="store_true",
        help="score train.init_checkpoint or, with --resume, the run's latest checkpoint",
    )
    add(
        "--num-gpus",
        type=positive,
        default=1,
        metavar="N",
        help="the number of processes on each machine, one for each device (default: 1)",
    )
    add(
        "--num-machines",
        type=positive,
        default=1,
        metavar="N",
        help="the number of machines (default: 1)",
    )
    add("--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0")
    add(
        "--dist-url",
        metavar="URL",
        help="tcp://HOST:PORT of machine 0, needed only with several machines",
    )


def run(args: argparse.Namespace) -> int:
    from classifiers.engine.launch.launcher import Rank, assigned_rank, launch, run_as_rank

    require(
        args.eval_only or not (args.overwrite and args.resume),
        "--overwrite starts a new run, so it does not go with --resume.",
    )
    if rank := assigned_rank():
        require(
            args.num_gpus in (1, rank.local_size),
            "Under torchrun, --nproc-per-node sets the number of processes. Drop --num-gpus.",
        )
        run_as_rank(lambda: _run_rank(args, rank))
    if args.num_gpus * args.num_machines > 1 or args.machine_rank:
        return launch(args.argv, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    return _run_rank(args, Rank())


def _run_rank(args: argparse.Namespace, rank: Rank) -> int:
    from classifiers.engine.launch.signals import exit_at_once, handling
    from classifiers.utils.logs import log_nowhere, log_to_console

    with handling(exit_at_once), log_nowhere() if rank.rank else log_to_console():
        from classifiers.engine.job import read_config
        from classifiers.engine.run import run_job

        try:
            cfg = read_config(args.config_file, args.opts)
            run_job(
                cfg,
                rank,
                config_file=args.config_file,
                resume=args.resume,
                overwrite=args.overwrite,
                eval_only=args.eval_only,
                overrides=args.opts,
            )
        except Stopped as stop:
            if rank.local_rank == 0:
                print(_resume_advice(args, stop.number, stop.saved), file=sys.stderr, flush=True)
            return 128 + stop.number
    return 0


def _resume_advice(args: argparse.Namespace, number: int, saved: str) -> str:
    from classifiers.engine.launch.launcher import typed_program

    stopped = f"Stopped by a signal ({signal.Signals(number).name})"
    if not saved:
        return f"{stopped}. Run the same command to evaluate again."
    words = (word for word in args.argv[1:] if word not in ("--overwrite", "--resume"))
    kept = map(hide_credentials, words)
    program = typed_program()
    command = f":\n  {shlex.join([*program, *kept, '--resume'])}" if program else "."
    return f"{stopped} and saved {saved}. To resume, add --resume{command}"
