"""A web server on loopback with the habits of real ones. It also passes for a simple S3 server."""

import contextlib
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class WebServer(ThreadingHTTPServer):
    """Serves `files`, by their paths.

    Attributes:
        habits: any of no-ranges, no-head, no-etag, and chunked or no-length.
        intercept: called with each request. It may return the status, headers and body to send.
        transfers: the path and length of each body of a file that was begun.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.habits, self.transfers = {}, [], []
        self.intercept = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        status, headers, body = self.server.intercept(self) or self._file()
        habits = self.server.habits if status == 200 else []
        if "chunked" in habits:
            headers["Transfer-Encoding"] = "chunked"
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        elif "no-length" not in habits:
            headers.setdefault("Content-Length", len(body))
        with contextlib.suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in (headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_GET

    def _file(self):
        path, habits = unquote(self.path.partition("?")[0]), self.server.habits
        if self.command == "HEAD" and "no-head" in habits:
            return 405, {}, b""
        if (body := self.server.files.get(path)) is None:
            return 404, {}, b""
        status, headers = 200, {} if "no-etag" in habits else {"ETag": f'"{zlib.crc32(body)}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and "no-ranges" not in habits:
            start, end = int(wanted[1]), min(int(wanted[2]) + 1, len(body))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(body)}"
            status, body = 206, body[start:end]
        if self.command == "GET":
            self.server.transfers.append((path, len(body)))
        return status, headers, body
