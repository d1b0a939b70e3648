"""Sets up logging and progress bars. The console gets short lines, and `log.txt` everything."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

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
    """Ignores write errors. If the disk is full, saving a checkpoint or result reports it."""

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


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")  # type: ignore[union-attr]


class _NotebookBar(tqdm):
    """A bar that updates one cell output, since Jupyter has no cursor and may lack widgets."""

    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        content = {"text/plain": str(self) if msg is None else msg}
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = display(content, raw=True, display_id=True)


def progress_bar(
    items: Any = None, desc: str | None = None, total: int | None = None, **options: Any
) -> tqdm:
    """Returns a `tqdm` bar that is visible only in a terminal or a notebook."""
    if not _in_notebook():
        is_main = os.environ.get("RANK", "0") == "0"
        is_shown = is_main and sys.stdout.isatty() and sys.stderr.isatty()
        options["disable"] = options.get("disable") or not is_shown
        return tqdm(items, desc, total, **options)
    delay = 0 if options.get("leave", True) else 1  # Each bar that appears leaves a blank output.
    options |= dict(file=io.StringIO(), ncols=110, dynamic_ncols=False, ascii=False, delay=delay)
    return _NotebookBar(items, desc, total, **options)


def log_to_console(stream: TextIO | None = None) -> contextlib.AbstractContextManager[None]:
    return _attached(_Console(stream or sys.stdout))


@contextlib.contextmanager
def only_on_console(package: str | tuple[str, ...]) -> Iterator[None]:
    """Shows on the console only warnings and the lines of `package`. Log files still get all."""
    consoles = [h for h in logging.getLogger(_LOGGERS[0]).handlers if isinstance(h, _Console)]

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or record.name.startswith(package)

    for console in consoles:
        console.addFilter(is_shown)
    try:
        yield
    finally:
        for console in consoles:
            console.removeFilter(is_shown)


def log_nowhere() -> contextlib.AbstractContextManager[None]:
    return _attached(logging.NullHandler())


def log_to_file(path: Path) -> contextlib.AbstractContextManager[None]:
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(levelname)s %(message)s", "%F %T"))
    return _attached(handler)
