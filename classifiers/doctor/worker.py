"""The program of one worker process: it runs each requested check and sends back the outcome."""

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
from classifiers.doctor.context import CheckContext
from classifiers.doctor.ranks import STACK_SIGNAL
from classifiers.utils.errors import UserError


def run_check(function: str, context: CheckContext) -> Outcome:
    """Calls the check named `module:name`. An exception becomes a failed outcome."""
    module, _, name = function.partition(":")
    try:
        return getattr(importlib.import_module(module, __package__), name)(context)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        is_user_error = isinstance(error, UserError)
        return Outcome(
            FAILED, str(error) if is_user_error else f"{type(error).__name__}: {first_line}"
        )


def _exit_with_parent(parent: int) -> None:
    """Kills this process and its children once the command has died, even by `kill -9`."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(descriptor: str, parent: str, device: str, url: str, folder: str) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL)
    threading.Thread(
        target=_exit_with_parent, args=[int(parent)], name="lifeline", daemon=True
    ).start()
    context = CheckContext(
        Path(folder), device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), url
    )
    with Connection(int(descriptor)) as pipe:
        try:
            while True:
                pipe.send(run_check(pipe.recv(), context))
        except (EOFError, OSError):
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
