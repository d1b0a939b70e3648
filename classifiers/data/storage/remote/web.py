"""Reads from an HTTP server, even one that refuses HEAD, ignores `Range` or sends no length.

Requests go through the session of fsspec's driver, so that fsspec's configuration applies. The
driver's own read methods are not used. They hold a whole response in memory whatever range was
requested, re-encode a signed query, and give up after five minutes of a healthy transfer.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from classifiers.data.storage.remote.refusals import Busy, Missing, Refused, Slow, Unreachable
from classifiers.data.storage.remote.store import Object, Store, is_safe_name
from classifiers.utils.errors import import_extra
from classifiers.utils.links import is_link, split_query, whole_link

CONNECT_SECONDS, SILENT_SECONDS = 30, 120
_CHUNK_BYTES, _START_BYTES = 1 << 20, 512
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d{1,20}|\*)")


def open_store(url: str) -> Store:
    """Returns a `WebStore` for an HTTP link, and a `Store` for any other URL."""
    return WebStore(url) if is_link(url) else Store(url)


@dataclass(frozen=True)
class Preview:
    """What a request for the first bytes of a file reveals.

    Attributes:
        names: the server's names for the file, from its header and from the final redirect.
        has_ranges: whether the server can send a part of the file.
    """

    file: Object
    start: bytes
    names: list[str]
    has_ranges: bool

    @property
    def is_page(self) -> bool:
        return self.start.lstrip().lower().startswith((b"<!doctype html", b"<html"))


class WebStore(Store):
    """An HTTP server. Its methods take URLs without a query, and add the root's query to each."""

    DEFAULT_WAITS = (1, 2, 4)

    def __init__(self, url: str) -> None:
        aiohttp = import_extra("aiohttp", "remote", "aiohttp")
        self._query = split_query(whole_link(url))[1]
        super().__init__(split_query(url)[0].rstrip("/"))
        self.url = url
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS)
        defaults = {"timeout": timeout, "requote_redirect_url": False}
        self.fs.client_kwargs = defaults | self.fs.client_kwargs
        self._previews: dict[str, Preview] = {}
        # If a server sends the whole file for a preview, `stream` continues that same response.
        self._open_responses: dict[str, tuple[bytes, Any]] = {}

    def find(self, url: str) -> Object | None:
        if url in self._open_responses:
            return self._previews[url].file
        try:
            with self._closing(self._request("HEAD", url)) as response:
                if (
                    file := _object_from_headers(response)
                ).size > 0 and response.content_type != "text/html":
                    return file
        except (Busy, Slow):
            raise
        except (Refused, Missing, Unreachable):
            pass  # a signed link is valid only for GET, and some servers hang up on a HEAD
        try:
            preview = self.preview(url, again=True)
        except Missing:
            return None
        if url.lower().endswith((".zip", ".tar", ".parquet")):
            self.refuse_page(url)
        return None if preview.is_page else preview.file

    def children(self, url: str, seconds: float | None = None) -> dict[str, Object]:
        """Returns the links in a folder's index page.

        The first bytes are checked beforehand, because the driver would download any file in full
        to search it for links.
        """
        with contextlib.suppress(Missing):
            if self.preview(url).start.lstrip().startswith(b"<"):
                return super().children(url, seconds)
        return {}

    def refuse_page(self, url: str) -> None:
        """Raises `Refused` if `url` gives an HTML page instead of a file."""
        if self.preview(url).is_page:
            raise Refused(
                f"{url} gives a web page instead of a dataset, perhaps one to log in or to confirm "
                "the download. Give a direct link, or download the file and give its path."
            )

    def preview(self, url: str, again: bool = False) -> Preview:
        """Requests the first bytes of a file. The result is cached, unless `again` is set."""
        if url in self._previews and not again:
            return self._previews[url]
        response = self._request("GET", url, f"bytes=0-{_START_BYTES - 1}")
        start = b""
        while len(start) < _START_BYTES and (chunk := self._next(url, response, _START_BYTES)):
            start += chunk
        file, disposition = _object_from_headers(response), response.content_disposition
        names = [(disposition and disposition.filename) or "", response.url.name]
        names = [name.replace("\\", "/").rpartition("/")[2] for name in names]
        has_ranges = response.status == 206 and file.size >= 0
        preview = Preview(file, start, list(filter(is_safe_name, names)), has_ranges)
        self._previews[url] = preview
        self.close()
        self._open_responses[url] = start, response
        if response.status == 206 or preview.is_page:
            self.close()
        return preview

    def has_ranges(self, url: str) -> bool:
        return self.preview(url).has_ranges

    def stream(self, url: str) -> Generator[bytes, None, None]:
        begun = self._open_responses.pop(url, None)
        start, response = begun or (b"", self._request("GET", url))
        with self._closing(response):
            yield start
            while chunk := self._next(url, response):
                yield chunk

    def read(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        """Returns a range of bytes, even if the server sends more than was requested."""
        start, data = start or 0, bytearray()
        wanted = f"bytes={start}-{'' if end is None else end - 1}" if start or end else None
        with self._closing(self._request("GET", url, wanted)) as response:
            sent = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            position = int(sent[1]) if sent and response.status == 206 else 0
            if position > start or (response.status == 206 and not sent):
                raise Refused(f"{url} gave another part than was asked for. Download it instead.")
            while (end is None or position < end) and (chunk := self._next(url, response)):
                data += chunk[max(0, start - position) : None if end is None else end - position]
                position += len(chunk)
        return bytes(data)

    def close(self) -> None:
        for url in list(self._open_responses):
            if begun := self._open_responses.pop(url, None):
                self._release(begun[1])

    def _request(self, method: str, url: str, byte_range: str | None = None) -> Any:
        """Sends a request, and returns the aiohttp response without reading its body."""
        from yarl import URL

        async def send() -> Any:
            # Escapes stay as they were typed, since a signature covers them.
            path = quote(f"/{''.join(url.split('/', 3)[3:])}{self._query}", "%/?&=:@!$'()*+,;[]")
            address = URL(f"{URL(url).origin()}{path}", encoded=True)
            options = self.fs.kwargs | {"allow_redirects": True}
            headers = options.pop("headers", {}) | {"Accept-Encoding": "identity"}
            session = await self.fs.set_session()
            ranged = headers | {"Range": byte_range} if byte_range else headers
            response = await session.request(method, address, headers=ranged, **options)
            is_coded = response.status == 206 and _is_compressed(response)
            if byte_range and (response.status in (416, 501) or is_coded):
                response.release()
                response = await session.request(method, address, headers=headers, **options)
            response.raise_for_status()
            return response

        return self._call(url, "read", lambda: self._wait(send))

    def _next(self, url: str, response: Any, limit: int = _CHUNK_BYTES) -> bytes:
        return self._call(url, "read", lambda: self._wait(lambda: response.content.read(limit)))

    def _wait(self, function: Callable[[], Awaitable[Any]]) -> Any:
        from fsspec.asyn import sync

        return sync(self.fs.loop, function)

    def _release(self, response: Any) -> None:
        async def release() -> None:  # in the thread of the driver's event loop
            response.release()

        self._wait(release)

    @contextlib.contextmanager
    def _closing(self, response: Any) -> Generator[Any, None, None]:
        try:
            yield response
        finally:
            self._release(response)


def _is_compressed(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "") not in ("", "identity")


def _object_from_headers(response: Any) -> Object:
    """Returns the size and version of a file, from the headers of a response."""
    headers, size = response.headers, response.content_length
    mark = headers.get("ETag") or headers.get("Last-Modified", "")
    if response.status == 206:
        sent = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        return Object(int(sent[2]) if sent and sent[2] != "*" else -1, mark)
    if size is None and "chunked" not in headers.get("Transfer-Encoding", "").lower():
        return Object(-1)  # a transfer that broke off would look whole, so no copy is relied on
    return Object(-1 if size is None or _is_compressed(response) else size, mark)
