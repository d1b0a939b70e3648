"""Starts and watches one process for each device, with the environment that torchrun would give.

detectron2's launcher needs CUDA (in 0.6), supports neither XPU nor torchrun, and can leave
processes behind.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

from classifiers.engine.launch.signals import (
    LAUNCHER_VARIABLE,
    STOP_SIGNALS,
    die_with_parent,
    handling,
)
from classifiers.utils.errors import UserError, require
from classifiers.utils.ports import ReservedPort

_GRACE_SECONDS = 5
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Socket closed")


@dataclass(frozen=True)
class Rank:
    """This process's place in the job."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    url: str = "env://"


def assigned_rank() -> Rank | None:
    """The rank that our launcher or torchrun gave this process, or None if neither started it."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if not all(name in os.environ for name in names):
        return None
    rank, world_size, local_rank = (int(os.environ[name]) for name in names)
    url = (
        json.loads(os.environ[LAUNCHER_VARIABLE])["url"]
        if LAUNCHER_VARIABLE in os.environ
        else "env://"
    )
    return Rank(rank, world_size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), url)


def _program() -> list[str]:
    """This process's command line, up to the training arguments."""
    words = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return [*words, "train"] if sys.argv[1:2] == ["train"] else words


def typed_program() -> list[str] | None:
    """How the user started training. None under torchrun, whose command line a rank cannot see."""
    if LAUNCHER_VARIABLE in os.environ:
        return json.loads(os.environ[LAUNCHER_VARIABLE])["command"]
    return None if assigned_rank() else _program()


def run_as_rank(main: Callable[[], int]) -> NoReturn:
    """Runs `main`, tells the launcher why if it fails, and exits without waiting for any peer."""
    launcher = json.loads(os.environ.get(LAUNCHER_VARIABLE, "{}"))
    die_with_parent(launcher.get("pid", os.getppid()))
    code, message = 1, ""
    try:
        code = main()
    except UserError as error:
        message = f"error: {error}"
    except Exception as error:
        message = f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}"
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            message = (
                f"error: Rank {os.environ['RANK']} lost its connection: another process of the job "
                "has died, and its machine has the cause. Continue the run with --resume."
            )
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
        if message:
            os.write(launcher.get("pipe", 2), message[-60_000:].encode(errors="replace") + b"\n")
            if launcher:
                os.write(launcher["pipe"], b"\0")
    os._exit(code)


def run_on_ranks(arguments: list[str], processes: int, main: Callable[[Rank], int]) -> int:
    """Runs the command's `main` in this process, or in each of `processes` on this machine."""
    if rank := assigned_rank():
        require(
            processes in (1, rank.local_size),
            "Under torchrun, --nproc-per-node sets the number of processes. Drop --num-gpus.",
        )
        run_as_rank(lambda: main(rank))
    return launch(arguments, processes, 1, 0, None) if processes > 1 else main(Rank())


def launch(
    arguments: list[str], processes: int, machines: int, machine_rank: int, url: str | None
) -> int:
    """Runs `classifiers ARGUMENTS` as this machine's ranks, and returns the job's exit status."""
    require(0 <= machine_rank < machines, f"--machine-rank must be from 0 to {machines - 1}.")
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
    if url in (None, "auto"):
        require(machines == 1, "Several machines need --dist-url tcp://HOST:PORT of machine 0.")
        with ReservedPort() as port:
            return launch(arguments, processes, machines, machine_rank, port.url)
    require(
        re.fullmatch(r"tcp://.+:\d+|file://.+|env://", url or ""),
        f"--dist-url must be tcp://HOST:PORT, file://PATH, env:// or auto, not {url!r}.",
    )
    if machines == 1 and sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    failures, pipe = os.pipe()
    os.set_blocking(failures, False)
    environment[LAUNCHER_VARIABLE] = json.dumps(
        {"pid": os.getpid(), "pipe": pipe, "url": url, "command": _program()}
    )
    environment |= {"WORLD_SIZE": str(processes * machines), "LOCAL_WORLD_SIZE": str(processes)}

    ranks = _RankProcesses(failures)
    with handling(ranks.forward_signal), contextlib.closing(ranks):
        for local_rank in range(processes):
            rank = machine_rank * processes + local_rank
            ranks.processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", "classifiers", *arguments],
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)},
                pass_fds=[pipe],
            )
        os.close(pipe)
        return ranks.wait()


class _RankProcesses:
    def __init__(self, failures: int) -> None:
        self.processes: dict[int, subprocess.Popen] = {}
        self.failures, self.reports = failures, b""
        self.signals: list[int] = []

    def forward_signal(self, number: int, frame: FrameType | None) -> None:
        self.signals.append(number)
        self.send(signal.SIGKILL if self.signals.count(signal.SIGINT) > 1 else number)

    def send(self, number: int) -> None:
        for process in self.processes.values():
            process.send_signal(number)

    def poll(self) -> dict[int, int | None]:
        time.sleep(0.05)
        with contextlib.suppress(BlockingIOError):
            self.reports += os.read(self.failures, 1 << 20)
        return {rank: process.poll() for rank, process in self.processes.items()}

    def wait(self) -> int:
        codes = self.poll()
        while None in codes.values() and not any(codes.values()):
            codes = self.poll()
        failed = {rank: code for rank, code in codes.items() if code}
        if not failed:
            return 0
        self.send(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while None in self.poll().values() and time.monotonic() < deadline:
            pass
        return self.explain(failed)

    def explain(self, failed: dict[int, int]) -> int:
        """Prints the first failure only, since the other ranks fail just because of it."""
        rank, code = min(failed.items(), key=lambda item: item[1])
        report = self.reports.partition(b"\0")[0].decode(errors="replace")
        if self.signals.count(signal.SIGINT) > 1:
            message = "Stopped at once. Continue from the last checkpoint with --resume.\n"
        elif code < 0 and not self.signals:
            cause = " (is the machine out of memory?)" if code == -signal.SIGKILL else ""
            message = (
                f"error: Rank {rank} was killed by {signal.Signals(-code).name}{cause}. "
                "Continue the run with --resume.\n"
            )
        elif code < 0 or code - 128 in STOP_SIGNALS:
            message = ""  # rank 0 has said how to resume
        else:
            message = report or f"error: Rank {rank} exited with status {code}.\n"
        print(message, end="", file=sys.stderr, flush=True)
        if self.signals and code != 1:
            return 128 + self.signals[0]
        return 128 - code if code < 0 else code

    def close(self) -> None:
        self.send(signal.SIGKILL)
        for process in self.processes.values():
            process.wait()
        os.close(self.failures)
