"""An object store, or whatever else fsspec reaches, with errors that are fit to print."""

import contextlib
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from classifiers.errors import UserError, import_extra, install_hint

T = TypeVar("T")
_URL = re.compile(r"(?:[A-Za-z][\w+.-]*:{1,2})+//")
# What the drivers call a mark that changes with an object's content, the best first.
_MARKS = ["ETag", "etag", "generation", "blob_id", "sha", "LastModified", "Last-Modified"]
_MARKS += ["last_modified", "mtime", "modify", "created"]


class Missing(UserError):
    pass


class Unreachable(UserError):
    pass


class Slow(Unreachable):
    pass


class Object(NamedTuple):
    size: int
    mark: str = ""
    is_folder: bool = False


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(_URL.match(place))


def normalised(place: str) -> str:
    """`os.path.normpath`, which alone would take a slash from a URL."""
    scheme = found[0] if (found := _URL.match(place)) else ""
    return scheme + os.path.normpath(place[len(scheme) :])


def is_within(place: str, folder: str) -> bool:
    return f"{place}/".startswith(f"{folder.rstrip('/')}/")


def in_parallel(
    function: Callable[[Any], T], items: Iterable[Any], threads: int
) -> Generator[T, None, None]:
    """In any order. Unlike an executor's, these threads cannot keep a stopped process alive."""
    with ThreadPool(threads) as pool:
        yield from pool.imap_unordered(function, items)


class Store:
    """The store that `url` is in. Its methods take whole URLs, and may be called from threads."""

    def __init__(self, url: str) -> None:
        fsspec = import_extra("fsspec", "remote", "fsspec s3fs")
        self.url, protocol = url, url.partition(":")[0]
        if protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
            raise UserError(f"Cannot open {url}: fsspec knows no {protocol}://.")
        with self._explained(url):
            self.fs, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        if "s3a" in self.fs.protocol:  # some servers send a range with all the object's checksum
            lenient = {"response_checksum_validation": "when_required"}
            self.fs.config_kwargs = lenient | self.fs.config_kwargs
        shared = len(os.path.commonprefix([url[::-1], path[::-1]]))
        self._head, self._own_head = url[: len(url) - shared], path[: len(path) - shared]

    def key(self, url: str) -> str:
        """The driver's name for it."""
        return self._own_head + url[len(self._head) :]

    def find(self, url: str) -> Object | None:
        with contextlib.suppress(Missing), self._explained(url):
            self.fs.invalidate_cache()
            return _object(self.fs.info(self.key(url)))
        return None

    def children(self, url: str, seconds: float | None = None) -> dict[str, Object]:
        """What lies directly in a folder, by name. Raises `Slow` after `seconds`."""
        key, listing = self.key(url), []
        limit = {"timeout": seconds} if seconds and self.fs.async_impl else {}
        with contextlib.suppress(Missing), self._explained(url):
            self.fs.invalidate_cache()
            listing = self.fs.ls(key, detail=True, **limit)
        below = (info for info in listing if info["name"].strip("/") != key.strip("/"))
        found = {info["name"].rstrip("/").rpartition("/")[2]: _object(info) for info in below}
        return {name: found[name] for name in sorted(found) if name not in ("", ".", "..")}

    def read(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._explained(url):
            return self.fs.cat_file(self.key(url), start=start, end=end)

    def upload(self, file: Path, url: str) -> None:
        with self._explained(url, "write"):
            if not self.fs.async_impl:  # it has real folders. The others would create a bucket
                self.fs.makedirs(self.key(url).rpartition("/")[0], exist_ok=True)
            self.fs.put_file(str(file), self.key(url))

    def move(self, source: str, url: str) -> None:
        with self._explained(url, "write"):
            self.fs.cp_file(self.key(source), self.key(url))
        self.remove(source)

    def remove(self, url: str) -> None:
        with contextlib.suppress(Missing), self._explained(url, "delete"):
            self.fs.rm_file(self.key(url))

    def remove_folder(self, url: str) -> None:
        """With the objects directly in it. `fs.rm` would take a name for a pattern."""
        for name in self.children(url):
            self.remove(f"{url}/{name}")
        if not self.fs.async_impl:
            with contextlib.suppress(Missing), self._explained(url, "delete"):
                self.fs.rmdir(self.key(url))

    @contextlib.contextmanager
    def _explained(self, url: str, verb: str = "read") -> Iterator[None]:
        """Gives only the kind of a driver's error, since its words may quote a key or a token."""
        try:
            yield
        except ImportError as error:
            is_s3 = url.startswith("s3")
            hint = install_hint("remote", "s3fs") if is_s3 else str(error).rstrip(".")
            raise UserError(f"The driver for {url} is not installed: {hint}.") from None
        except Exception as error:
            raise _explanation(error, f"Cannot {verb} {url}") from None


def _object(info: dict[str, Any]) -> Object:
    mark = next((str(info[key]) for key in _MARKS if info.get(key)), "")
    size = -1 if info.get("size") is None else int(info["size"])
    return Object(size, mark, info["type"] == "directory")


def _explanation(error: BaseException, failure: str) -> UserError:
    cause = error.__cause__ or error
    answer = getattr(cause, "response", None)
    code = answer.get("Error", {}).get("Code") if isinstance(answer, dict) else None
    status = getattr(cause, "status", None)
    kind = f"{code or status or type(cause).__name__}"[:40]
    if isinstance(error, PermissionError) or status in (401, 403) or re.search("Cred|Prof", kind):
        return UserError(
            f"{failure}: the credentials are missing or give no access ({kind}). They come from "
            "the environment, ~/.aws or fsspec's configuration; see docs/buckets.md."
        )
    # fsspec's HTTP driver calls every failure a missing file.
    is_cut_off = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    if isinstance(error, FileNotFoundError) and not is_cut_off and status in (None, 404, 410):
        return Missing(f"{failure}: there is no such object or bucket.")
    return (Slow if type(error).__name__ == "FSTimeoutError" else Unreachable)(
        f"{failure}: the store is out of reach, or failed ({kind}). Check the network and the "
        "endpoint, such as AWS_ENDPOINT_URL, and run the same command again."
    )
