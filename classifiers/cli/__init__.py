"""The `classifiers` command. Each subcommand is a module with `add_arguments` and `run`.

They import torch only inside `run`, so that `--help` answers at once.
"""

from __future__ import annotations

import _thread
import argparse
import contextlib
import importlib
import importlib.util
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from classifiers import __version__
from classifiers.utils.errors import UserError, require

COMMANDS = {
    "auto": "find and train the best model in the time that you have",
    "train": "train, resume or evaluate a recipe",
    "cross-validate": "score a recipe over folds, and find wrong labels",
    "suggest": "pick the images to label next, and write a page to label them on",
    "review": "write a page on which to correct a run's likely wrong labels",
    "check": "find what is wrong with a dataset",
    "preview": "draw what the network will see",
    "predict": "classify images with a checkpoint",
    "calibrate": "fit a checkpoint's probabilities and thresholds to a dataset",
    "export": "write a checkpoint as ONNX, or in another form to deploy or share",
    "compare": "compare runs by their scores, speed and size",
    "pack": "write a dataset as tar shards",
    "doctor": "check that this machine trains correctly, and how fast",
    "benchmark-loader": "compare the data loader's speed with other loaders'",
    "benchmark-train": "measure training speed, and the time spent waiting for data",
}
_NO_DETECTRON2 = (
    f"detectron2 is not installed for {sys.executable}. It comes from conda-forge, not from PyPI.\n"
    "In a clone, `make setup` builds an environment with it: then use .conda/bin/python.\n"
    "Elsewhere: conda install -c conda-forge detectron2 pytorch torchvision"
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:18}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "classifiers",
        description="Image classification on detectron2.",
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = parser.parse_args(arguments[:1] or ["--help"]).command

    command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(f"classifiers {name}", description=command.__doc__)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(arguments[1:])
    args.argv = arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # any file name must be printable
        sys.stdout.reconfigure(errors="backslashreplace")
    # torch reads these variables when it is imported. Without the first, idle OpenMP threads spin
    # on the cores that the loader needs.
    os.environ.setdefault("KMP_BLOCKTIME", "0")
    # Without huge pages, large tensors cause a page fault for every 4 KB at each step.
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        require(name == "doctor" or importlib.util.find_spec("detectron2"), _NO_DETECTRON2)
        with _unwinding_on_signals():
            return command.run(args) or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `classifiers predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turns these signals into `SystemExit`, so that partial files are removed before the end."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1) if is_main else ()
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    def deliver_again(ignored: Any) -> None:
        """Python ignores what a handler raises if the signal arrives during a finaliser."""
        error = ignored.exc_value
        if isinstance(error, KeyboardInterrupt):
            number: int = signal.SIGINT
        elif isinstance(error, SystemExit) and error.code in [128 + each for each in taken]:
            number = int(error.code) - 128
        else:
            return earlier_hook(ignored)
        threading.Timer(0.05, _thread.interrupt_main, [number]).start()

    earlier_hook, sys.unraisablehook = sys.unraisablehook, deliver_again
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
