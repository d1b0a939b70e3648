"""Streams, and the copies in flight on them. All other work is done as soon as it is queued."""

import contextlib
import threading
import time

import torch

from tests.standin import log
from tests.standin.memory import as_host

_lock = threading.RLock()
_thread = threading.local()
_in_flight = []  # the copies that the host has not waited for, oldest first


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _bytes(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class _Copy:
    """Holds its source, as torch's allocator of pinned memory does."""

    def __init__(self, target, source):
        self.target, self.line, self.landed = as_host(target), log.caller(), False
        # On the device, work that is queued later cannot overtake the copy. The host can.
        self.source = source.detach() if source.is_cpu else as_host(source).clone()
        self.expected = _bytes(self.source)
        self.before = {current_stream()}  # the streams whose next work comes after it
        self.target.fill_(float("nan") if target.is_floating_point() else 113)

    def land(self):
        if not self.landed:
            self.target.copy_(self.source)
            self.landed = True


def start_copy(target, source):
    with _lock:
        _in_flight.append(_Copy(target, source))


def before_use(tensors):
    """Lands the copies into `tensors` that the current stream comes after, and only those."""
    with _lock:
        if late := [copy for copy in _in_flight if not copy.landed]:
            addresses = set(map(_address, tensors))
            for copy in late:
                if _address(copy.target) not in addresses:
                    continue
                if current_stream() in copy.before:
                    copy.land()
                else:
                    log.races[f"{log.caller()} does not wait for the copy at {copy.line}"] += 1


def _finish(copies):
    with _lock:
        for copy in [copy for copy in _in_flight if copy in copies]:
            copy.land()
            _in_flight.remove(copy)
            if not torch.equal(_bytes(copy.source), copy.expected):
                log.races[f"the source of the copy at {copy.line} changed in flight"] += 1


def _wait_for(copies):
    log.waits[log.caller()] += 1
    _finish(copies)


def synchronize(device=None):
    _wait_for(set(_in_flight))


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = device

    def queued(self):
        with _lock:
            return {copy for copy in _in_flight if self in copy.before}

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def wait_event(self, event):
        for copy in event.copies:
            copy.before.add(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _wait_for(self.queued())


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.copies, self.time = set(), None

    def record(self, stream=None):
        self.copies, self.time = (stream or current_stream()).queued(), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _wait_for(self.copies)

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


_default = Stream()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return getattr(_thread, "stream", _default)


@contextlib.contextmanager
def stream(chosen):
    previous, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = previous
