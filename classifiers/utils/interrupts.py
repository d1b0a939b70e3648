"""Delays Ctrl-C during imports, for a process that goes on afterwards, such as a notebook."""

import _thread
import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_RETRY_SECONDS = 0.05


def _imports_under_way(frame: FrameType | None) -> int:
    return sum(f.f_code.co_name == "_find_and_load" for f, _ in traceback.walk_stack(frame))


@contextlib.contextmanager
def sparing_imports() -> Iterator[None]:
    """Delays `KeyboardInterrupt` until imports end, since a half-imported torch is unusable."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    outer, retries = _imports_under_way(sys._getframe()), list[threading.Timer]()

    def cancel() -> bool:
        waiting = bool(retries)
        while retries:
            (retry := retries.pop()).cancel()
            retry.join()
        return waiting

    def interrupt(number: int, frame: FrameType | None) -> None:
        cancel()
        if _imports_under_way(frame) <= outer:
            raise KeyboardInterrupt
        (retry := threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)).start()
        retries.append(retry)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if cancel():
            raise KeyboardInterrupt
