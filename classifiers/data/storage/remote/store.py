"""An object store, or whatever else fsspec reaches, with errors that are fit to print."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Generator, Iterable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from classifiers.data.storage.remote.refusals import (
    BUSY_STATUSES,
    Busy,
    Missing,
    answer_in,
    explain,
)
from classifiers.utils.errors import UserError, import_extra, install_hint, require

logger = logging.getLogger(__name__)
# With no handler at all, Python would print gcsfs's tracebacks, which quote the server's answer.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())
# How long one request waits for a busy store, and how often while no other request gets through.
MAX_WAIT_SECONDS, MAX_WAITS = 300, 8
T = TypeVar("T")
# What the drivers call a mark that changes with an object's content, the best first.
_MARKS = ["ETag", "etag", "generation", "blob_id", "sha", "LastModified", "Last-Modified"]
_MARKS += ["last_modified", "mtime", "modify", "created"]


class Object(NamedTuple):
    """`size` is -1 if the store does not tell it. `mark` changes with the content."""

    size: int
    mark: str = ""
    is_folder: bool = False


def is_safe_name(name: str) -> bool:
    """Whether a name that a store or a note gives can only be that of an entry in a folder."""
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def path_in(folder: Path, name: str) -> Path:
    """`folder / name`, which neither the name nor a link on the way may lead out of."""
    require(
        all(map(is_safe_name, name.split("/")))
        and os.path.realpath(folder / name) == os.path.join(os.path.realpath(folder), name),
        f"The dataset names a file {name!r:.200}, which would lie outside its copy in {folder}. "
        "Delete that folder, or pack the dataset again.",
    )
    return folder / name


def in_parallel(
    function: Callable[[Any], T], items: Iterable[Any], threads: int
) -> Generator[T, None, None]:
    """In any order. Unlike an executor's, these threads cannot keep a stopped process alive."""
    with ThreadPool(threads) as pool:
        yield from pool.imap_unordered(function, items)


class Store:
    """The store that `url` is in. Its methods take whole URLs, and may be called from threads.

    Attributes:
        address: `url` without the query that a link may have.
    """

    DEFAULT_WAITS: tuple[float, ...] = ()  # with no Retry-After. Drivers have retried already

    def __init__(self, url: str) -> None:
        fsspec = import_extra("fsspec", "remote", "fsspec s3fs")
        self.url = self.address = url
        self._last_success = 0.0
        protocol = url.partition(":")[0]
        if protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
            raise UserError(f"Cannot open {url}: fsspec knows no {protocol}://.")
        self.fs, path = self._call(
            url, "read", lambda: fsspec.core.url_to_fs(url, skip_instance_cache=True)
        )
        if "s3a" in self.fs.protocol:  # some servers send a range with all the object's checksum
            lenient = {"response_checksum_validation": "when_required"}
            self.fs.config_kwargs = lenient | self.fs.config_kwargs
        shared = len(os.path.commonprefix([url[::-1], path[::-1]]))
        self._head, self._own_head = url[: len(url) - shared], path[: len(path) - shared]

    def key(self, url: str) -> str:
        """The driver's name for it."""
        return self._own_head + url[len(self._head) :]

    def find(self, url: str) -> Object | None:
        self.fs.invalidate_cache()
        with contextlib.suppress(Missing):
            return self._call(url, "read", lambda: _object(self.fs.info(self.key(url))))
        return None

    def children(self, url: str, seconds: float | None = None) -> dict[str, Object]:
        """What lies directly in a folder, by name. Raises `Slow` after `seconds`."""
        key = self.key(url)
        limit = {"timeout": seconds} if seconds and self.fs.async_impl else {}

        def list_objects() -> dict[str, Object]:
            listing = self.fs.ls(key, detail=True, **limit)
            below = (info for info in listing if info["name"].strip("/") != key.strip("/"))
            return {info["name"].rstrip("/").rpartition("/")[2]: _object(info) for info in below}

        self.fs.invalidate_cache()
        with contextlib.suppress(Missing):
            objects = self._call(url, "read", list_objects)
            return {name: objects[name] for name in sorted(objects) if is_safe_name(name)}
        return {}

    def read(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._call(
            url, "read", lambda: self.fs.cat_file(self.key(url), start=start, end=end)
        )

    def has_ranges(self, url: str) -> bool:
        """Whether a part of the object can be read without transferring the rest."""
        return True

    def stream(self, url: str) -> Generator[bytes, None, None]:
        """The whole object in one transfer, a little at a time."""
        with self._call(url, "read", lambda: self.fs.open(self.key(url), "rb")) as file:
            while chunk := self._call(url, "read", lambda: file.read(1 << 20)):
                yield chunk

    def close(self) -> None:
        """Ends any transfer that was begun and is not needed. The store can still be used."""

    def upload(self, file: Path, url: str) -> None:
        key = self.key(url)
        if not self.fs.async_impl:  # it has real folders. The others would create a bucket
            folder = key.rpartition("/")[0]
            self._call(url, "write", lambda: self.fs.makedirs(folder, exist_ok=True))
        self._call(url, "write", lambda: self.fs.put_file(str(file), key))

    def move(self, source: str, url: str) -> None:
        self._call(url, "write", lambda: self.fs.cp_file(self.key(source), self.key(url)))
        self.remove(source)

    def remove(self, url: str) -> None:
        with contextlib.suppress(Missing):
            self._call(url, "delete", lambda: self.fs.rm_file(self.key(url)))

    def remove_folder(self, url: str) -> None:
        """With the objects directly in it. `fs.rm` would take a name for a pattern."""
        for name in self.children(url):
            self.remove(f"{url}/{name}")
        if not self.fs.async_impl:
            with contextlib.suppress(Missing):
                self._call(url, "delete", lambda: self.fs.rmdir(self.key(url)))

    def _call(self, url: str, verb: str, request: Callable[[], T]) -> T:
        """Makes a request, waits for a busy store, and turns a driver's error into one of ours."""
        waits, waited = 0, 0.0
        while True:
            try:
                result = request()
            except ImportError as error:
                is_s3 = url.startswith("s3")
                hint = install_hint("remote", "s3fs") if is_s3 else str(error).rstrip(".")
                raise UserError(f"The driver for {url} is not installed: {hint}.") from None
            except Exception as error:
                answer, failure = answer_in(error), explain(error, f"Cannot {verb} {url}")
            else:
                self._last_success = time.monotonic()
                return result
            if not answer or answer.status not in BUSY_STATUSES or waits >= MAX_WAITS:
                raise failure
            if (seconds := answer.retry_after) is None:
                if waits >= len(self.DEFAULT_WAITS):
                    raise failure
                seconds = self.DEFAULT_WAITS[waits]
            if (waited := waited + (seconds := max(seconds, 1))) > MAX_WAIT_SECONDS:
                raise Busy(
                    f"{failure} It asks for a wait of {seconds:,.0f} s, and a request waits at "
                    f"most {MAX_WAIT_SECONDS} s in all."
                )
            logger.info(f"The store is busy (HTTP {answer.status}). Waiting {seconds:.0f} s.")
            success_before = self._last_success
            time.sleep(seconds)
            waits = waits + 1 if self._last_success == success_before else 0


def _object(info: dict[str, Any]) -> Object:
    mark = next((str(info[key]) for key in _MARKS if info.get(key)), "")
    size = -1 if info.get("size") is None else max(-1, int(info["size"]))
    return Object(size, mark, info["type"] == "directory")
