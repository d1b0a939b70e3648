"""Checks that misbehave, for worker processes. They import no torch, so they start at once."""

import os
import signal
import subprocess
import sys
import time

from classifiers.doctor.checks import OK, Outcome


def passes(context):
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    return Outcome(OK, "fine", facts={"pid": os.getpid(), "child": child.pid})


def hangs(context):
    if context.rank == 1:
        time.sleep(600)
    return Outcome(OK, "fine")


def crashes(context):
    if context.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return Outcome(OK, "fine")


def raises(context):
    if context.rank == 1:
        raise RuntimeError(f"nothing in {os.path.expanduser('~')}/data\nand more")
    time.sleep(600)  # as in a collective
