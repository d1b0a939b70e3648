"""One rank: runs each check that the command names, and sends back its outcome."""

import faulthandler
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from classifiers.doctor.checks import FAILED, Outcome
from classifiers.doctor.ranks import STACK_SIGNAL
from classifiers.doctor.site import Site
from classifiers.errors import UserError


def run_check(function: str, site: Site) -> Outcome:
    module, _, name = function.partition(":")
    try:
        return getattr(importlib.import_module(module, __package__), name)(site)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        is_plain = isinstance(error, UserError)
        return Outcome(FAILED, str(error) if is_plain else f"{type(error).__name__}: {first_line}")


def _end_with(parent: int) -> None:
    """Covers `kill -9` of the command. It takes along whatever this process has started."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(descriptor: str, parent: str, device: str, url: str, folder: str) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL)
    threading.Thread(target=_end_with, args=[int(parent)], name="lifeline", daemon=True).start()
    site = Site(Path(folder), device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), url)
    with Connection(int(descriptor)) as pipe:
        try:
            while True:
                pipe.send(run_check(pipe.recv(), site))
        except (EOFError, OSError):
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
