"""Requests to stop, and making sure that no process outlives its parent."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from classifiers.errors import Stopped as Stopped
from classifiers.files import abandon_writes
from classifiers.interrupts import HAS_CALLER

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.2
_guarding: list[int] = []


@contextlib.contextmanager
def handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it may handle signals
        yield
        return
    # Python can't put back a handler that it did not install, and shows that as None.
    before = {n: found for n in STOP_SIGNALS if (found := signal.getsignal(n)) is not None}
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def exit_at_once(number: int, frame: FrameType | None) -> None:
    """The handler for start-up, when there is nothing to save yet."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        name = signal.Signals(number).name
        _say(f"Stopped by {name} during start-up. Run the same command to start again.")
    abandon_writes()
    os._exit(128 + number)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"\n{message}\n".encode())  # `print` may be what the signal interrupted


class StopRequest:
    """The handler once there is work to lose. It only notes the signal; the loop acts on it."""

    def __init__(self) -> None:
        self.number = 0
        # A command ends at a second Ctrl-C, even inside a C call. A caller in Python lives on.
        self._second = signal.default_int_handler if HAS_CALLER.get() else signal.SIG_DFL

    def received(self) -> int:
        return self.number

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, self._second)
            if os.environ.get("LOCAL_RANK", "0") == "0":
                _say("Stopping after this step. Press Ctrl-C again to stop at once.")
        self.number = self.number or number


def die_with_parent(parent: int) -> None:
    """Covers `kill -9` of the parent, which gives it no chance to end its children."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        abandon_writes()
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


@contextlib.contextmanager
def guard_forked_workers() -> Iterator[None]:
    """Makes the workers of any `DataLoader` die with this process, and obey only its signals.

    A signal to the whole group would otherwise kill them, and their death would end the rank
    before it saves.
    """
    _register_guard(os.getpid())
    _guarding.append(os.getpid())
    try:
        yield
    finally:
        _guarding.pop()


@functools.cache
def _register_guard(parent: int) -> None:
    """Python can't take this back, so outside `guard_forked_workers` it does nothing."""

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait(STOP_SIGNALS, _POLL_SECONDS)
            if sent and sent.si_pid == parent:
                os._exit(0)
        os._exit(1)

    def in_child() -> None:
        if parent in _guarding and os.getppid() == parent:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            threading.Thread(target=watch, name="lifeline", daemon=True).start()

    if hasattr(signal, "sigtimedwait"):  # macOS lacks it, and does not fork its workers
        os.register_at_fork(after_in_child=in_child)
