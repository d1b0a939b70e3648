"""Short lines on the console; everything in `log.txt`."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

_LOGGERS = ("classifiers", "detectron2", "fvcore")


class _Console(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(logging.INFO)
        self.stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if record.exc_info or not (is_warning or record.name.startswith("classifiers")):
            return  # whoever catches an exception prints it
        prefix = "warning: " if is_warning else ""
        text = (prefix + record.getMessage()).encode(errors="replace").decode()
        with contextlib.suppress(OSError):  # a closed terminal must not end a run
            tqdm.write(text, self.stream)
            self.stream.flush()


class _File(logging.FileHandler):
    """A full disk is reported, once, by the writes that matter."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@contextlib.contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, before):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
        handler.close()


def shows_bars() -> bool:
    is_main = os.environ.get("RANK", "0") == "0"
    return is_main and sys.stdout.isatty() and sys.stderr.isatty()


def log_to_console(stream: TextIO | None = None) -> contextlib.AbstractContextManager[None]:
    return _attached(_Console(stream or sys.stdout))


def log_nowhere() -> contextlib.AbstractContextManager[None]:
    return _attached(logging.NullHandler())


def log_to_file(path: Path) -> contextlib.AbstractContextManager[None]:
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(levelname)s %(message)s", "%F %T"))
    return _attached(handler)
