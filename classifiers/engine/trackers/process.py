"""Runs a tracker in a separate process, which gets calls as pickles and replies in text lines."""

import contextlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from classifiers.engine.trackers.tracker import Row, Status, TrackedRun, Tracker
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.files import locked

logger = logging.getLogger(__name__)
Call = tuple[str, tuple[Any, ...]]  # a method of `Tracker`, and its arguments
_SECONDS_BEFORE_MARKING = 3.0  # after the job's end, for the last uploads to go first


class TrackerProcess:
    """The job's handle on a tracker. Only `wait` blocks, and a failure only logs one warning."""

    def __init__(self, tracker: Tracker, run: TrackedRun) -> None:
        self._tracker, self._name = tracker, type(tracker).__name__
        self._advice = " Later, --resume sends what it lacks." if run.kind == "train" else ""
        self._calls = queue.SimpleQueue[Call]()
        self._is_over, self._has_failed = threading.Event(), threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._reader = threading.Thread(target=self._run, args=(run,), daemon=True)
        self._reader.start()

    def call(self, method: str, *arguments: Any) -> None:
        if not self._is_over.is_set():
            self._calls.put((method, arguments))

    def wait(self, since: float, is_interrupted: Callable[[], bool]) -> None:
        """Waits for the tracker's `close`, which was called at the time `since`."""
        deadline = since + self._tracker.timeout
        while self._reader.is_alive() and time.monotonic() < deadline and not is_interrupted():
            self._reader.join(0.05)
        if self._reader.is_alive():
            self._fail(f"it had not finished after {time.monotonic() - since:.0f} s")
            self._is_over.set()
            if self._process:
                self._process.kill()
            self._reader.join(1)

    def _fail(self, cause: str) -> None:
        if not (self._has_failed.is_set() or self._is_over.is_set()):
            self._has_failed.set()
            logger.warning(
                f"Tracking with {self._name} has stopped: {cause.rstrip('.')}. The job and its "
                f"files are not affected.{self._advice}"
            )

    def _run(self, run: TrackedRun) -> None:
        try:
            start = pickle.dumps((self._tracker, run))
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as process; process.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the job, which then says how it ended
            )
        except Exception as error:
            self._fail(str(error))
            return self._is_over.set()
        writer = threading.Thread(target=self._feed, args=(process.stdin, start), daemon=True)
        writer.start()
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                kind, _, text = line.decode(errors="replace").strip().partition(" ")
                if kind == "opened":
                    logger.info(f"Tracking:   {self._name}, {text}")
                elif kind == "failed":
                    self._fail(text)
                else:
                    self._is_over.set()
        self._fail(f"its process ended with status {process.wait()}")
        self._is_over.set()
        self._calls.put(("close", ()))  # ends the writer
        writer.join()

    def _feed(self, pipe: Any, start: bytes) -> None:
        method = ""
        with contextlib.suppress(OSError), pipe:
            pipe.write(start)
            while method != "close":
                pipe.flush()
                method, _ = call = self._calls.get()
                pipe.write(pickle.dumps(call))


def serve() -> None:
    """The process's main function."""
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler sends them to all of a job
        signal.signal(number, signal.SIG_IGN)
    # The clients get neither pipe, to print to or to ask for a login.
    calls_in, news = os.fdopen(os.dup(0), "rb"), os.dup(1)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    tracker, run = pickle.load(calls_in)
    calls = queue.SimpleQueue[Call]()

    def tell(kind: str, text: str = "") -> None:
        line = " ".join(hide_credentials(text).split())
        line = f"{line[:200]} ... {line[-100:]}" if len(line) > 300 else line  # the cause is last
        with contextlib.suppress(OSError):  # the job may be gone
            os.write(news, f"{kind} {line}\n".encode(errors="replace"))

    def tell_failure(error: Exception) -> None:
        variables = (v for k, v in os.environ.items() if k.startswith(tracker.package.upper()))
        given = [*variables, *(v for v in vars(tracker).values() if isinstance(v, str))]
        tell("failed", hide_credentials(f"{type(error).__name__}: {error}", given))

    def listen() -> None:
        call: Call = "", ()
        while call[0] != "close":
            try:
                call = pickle.load(calls_in)
            except (EOFError, pickle.UnpicklingError):  # the job was killed
                call = "close", ("stopped",)
            calls.put(call)
        threading.Thread(target=_mark_ended, args=(tracker, *call[1]), daemon=True).start()
        time.sleep(tracker.timeout + 1)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        # The process of a job that was killed may still be sending.
        with locked(run.folder / f".{tracker.package}.lock"):
            try:
                tell("opened", tracker.open(run))
                status = _obey(tracker, calls)
            except Exception as error:
                if not tracker.has_run:
                    raise
                tell_failure(error)
                status = _skip_to_close(calls)
            tracker.close(status)
        tell("closed")
    except Exception as error:
        tell_failure(error)
        os._exit(1)  # a client's own clean-up would wait again, or call the run finished


def _obey(tracker: Tracker, calls: queue.SimpleQueue[Call]) -> Status:
    """Makes the calls before `close`, and returns its status.

    Rows that have piled up go together, so a slow server does not fall ever further behind.
    """
    rows = list[Row]()
    while True:
        method, arguments = call = calls.get()
        rows += arguments[0] if method == "write" else []
        if method == "close":
            calls.put(call)  # for `_skip_to_close`, should the last rows fail
        if rows and (method != "write" or calls.empty()):
            tracker.write(rows)
            rows = []
        if method == "close":
            return arguments[0]
        if method != "write":
            getattr(tracker, method)(*arguments)


def _skip_to_close(calls: queue.SimpleQueue[Call]) -> Status:
    """After a failure nothing more is sent, but the tracked run must still end as the job does."""
    method, arguments = calls.get()
    while method != "close":
        method, arguments = calls.get()
    return arguments[0]


def _mark_ended(tracker: Tracker, status: Status) -> None:
    """A client can retry an upload for longer than the job waits, and so never get to `close`."""
    time.sleep(min(_SECONDS_BEFORE_MARKING, tracker.timeout / 2))
    while not tracker.has_run:
        time.sleep(0.1)
    with contextlib.suppress(Exception):  # `close` tries again, and reports
        tracker.mark_ended(status)
