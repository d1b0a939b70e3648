"""Handles the signals that stop a job, and makes sure that no process outlives its parent."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from classifiers.utils.files import abandon_writes

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
LAUNCHER_VARIABLE = "CLASSIFIERS_LAUNCHER"  # JSON: its pid, command and pipe for failures; the URL
_POLL_SECONDS = 0.2
_guarding: list[int] = []


@contextlib.contextmanager
def handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Installs `handler` for the stop signals, and restores the previous handlers afterwards."""
    if threading.current_thread() is not threading.main_thread():  # only it may handle signals
        yield
        return
    # Python can't put back a handler that it did not install, and shows that as None.
    previous_handlers = {
        n: current for n in STOP_SIGNALS if (current := signal.getsignal(n)) is not None
    }
    try:
        for number in previous_handlers:
            signal.signal(number, handler)
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


def exit_at_once(number: int, frame: FrameType | None) -> None:
    """The handler for start-up, when there is nothing to save yet."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        name = signal.Signals(number).name
        _print_from_handler(
            f"Stopped by {name} during start-up. Run the same command to start again."
        )
    abandon_writes()
    os._exit(128 + number)


def _print_from_handler(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"\n{message}\n".encode())  # `print` may be what the signal interrupted


class StopRequest:
    """The signal handler during training. It records the signal, and the loop then saves and stops.

    Args:
        on_second_interrupt: the handler for a second Ctrl-C. The default ends the process, even
            inside a C call.
    """

    def __init__(self, on_second_interrupt: Any = signal.SIG_DFL) -> None:
        self.number = 0
        self._on_second_interrupt = on_second_interrupt

    def received(self) -> int:
        return self.number

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            # A rank may get one Ctrl-C from both the terminal and our launcher, so there it is the
            # launcher that counts them.
            if LAUNCHER_VARIABLE not in os.environ:
                signal.signal(signal.SIGINT, self._on_second_interrupt)
            if os.environ.get("LOCAL_RANK", "0") == "0" and self.number != number:
                _print_from_handler("Stopping after this step. Press Ctrl-C again to stop at once.")
        self.number = self.number or number


def die_with_parent(parent: int) -> None:
    """Exits when the parent is gone. After `kill -9`, the parent cannot end its children itself."""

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
    """Registers a fork hook. Hooks cannot be removed, so it acts only in `guard_forked_workers`."""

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
