"""Starts and supervises the worker processes that run the checks, one for each rank.

Starting a worker is slow, so the workers are replaced only after a check has failed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from classifiers.doctor.checks import CRASHED, HUNG, SKIPPED, Outcome
from classifiers.utils.ports import ReservedPort

STACK_SIGNAL = signal.SIGUSR2  # makes a worker print where it is
_GRACE_SECONDS = 5  # how long other ranks get after one fails, as they may be waiting for it
_LOG_BYTES = 8000


class _Worker:
    """One worker process, with a pipe for requests and a file for its output."""

    def __init__(self, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        self.log, self.log_start = log, 0
        self.pipe: Connection
        self.pipe, child_pipe = Pipe()
        command = [sys.executable, "-P", "-u", "-m", "classifiers.doctor.worker"]
        with child_pipe, open(log, "wb") as output:
            self.process = subprocess.Popen(
                [*command, str(child_pipe.fileno()), str(os.getpid()), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[child_pipe.fileno()],
                start_new_session=True,  # so that compilers and the like end with it
            )

    def ask(self, function: str) -> None:
        self.log_start = self.log.stat().st_size
        with contextlib.suppress(OSError):  # `answer` finds that it has died
            self.pipe.send(function)

    def answer(self) -> Outcome | None:
        """Returns the outcome of the current check, or None while it is still running."""
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
        if (code := self.process.poll()) is None:
            return None
        if code >= 0:
            return Outcome(CRASHED, f"the process exited with status {code}")
        cause = " (is the machine out of memory?)" if code == -signal.SIGKILL else ""
        return Outcome(CRASHED, f"the process was killed by {signal.Signals(-code).name}{cause}")

    def output(self) -> str:
        return self.log.read_bytes()[self.log_start :][-_LOG_BYTES:].decode(errors="replace")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.pipe.close()


class Ranks:
    """The worker processes of all ranks. They are started by the first check."""

    def __init__(self, count: int, device: str, folder: Path) -> None:
        self.count, self.device, self.folder = count, device, folder
        self._workers: list[_Worker] = []
        self._ports = contextlib.ExitStack()

    def _start(self) -> None:
        url = self._ports.enter_context(ReservedPort()).url
        defaults = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        paths = [*sys.path, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        environment = {
            **defaults,
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
            "WORLD_SIZE": str(self.count),
            "LOCAL_WORLD_SIZE": str(self.count),
            "TQDM_DISABLE": "1",
        }
        for rank in map(str, range(self.count)):
            rank_environment = environment | {"RANK": rank, "LOCAL_RANK": rank}
            arguments = [self.device, url, str(self.folder)]
            self._workers.append(
                _Worker(arguments, rank_environment, self.folder / f"rank{rank}.log")
            )

    def run(self, function: str, seconds: float) -> list[Outcome]:
        """Runs a check on every rank, for at most `seconds`, and returns each rank's outcome."""
        if not self._workers:
            self._start()
        for worker in self._workers:
            worker.ask(function)
        answers: list[Outcome | None] = [None] * self.count
        deadline, has_failed = time.monotonic() + seconds, False
        while None in answers and time.monotonic() < deadline:
            time.sleep(0.02)
            answers = [answer or worker.answer() for answer, worker in zip(answers, self._workers)]
            if has_failed := any(answer and answer.is_failure for answer in answers):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if None in answers:
            for worker in self._workers:
                worker.process.send_signal(STACK_SIGNAL)
            time.sleep(0.5)
        unanswered = (
            (SKIPPED, "ended, as another rank had failed")
            if has_failed
            else (HUNG, f"no answer within {seconds} s (--time-limit gives it longer)")
        )
        outcomes = [answer or Outcome(*unanswered) for answer in answers]
        if any(outcome.is_failure for outcome in outcomes):
            for outcome, worker in zip(outcomes, self._workers):
                outcome.log = worker.output()
            self.close()  # a device or a process group may be left unusable
        return outcomes

    def close(self) -> None:
        self._ports.close()
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.kill()
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck inside a driver
                worker.process.wait(_GRACE_SECONDS)
