"""A Hugging Face hub on loopback, which serves folders and records what it is asked for."""

import hashlib
import json
import re
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.refusal:
            return self.reply(*hub.refusal)
        repository, route, rest = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path
        ).groups()
        if repository not in hub.repositories:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        files = {file.name: file.read_bytes() for file in hub.repositories[repository].iterdir()}
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if route == "tree":
            answer = [
                {"type": "file", "path": name, "size": len(data), "oid": digests[name]}
                for name, data in files.items()
            ]
        elif route != "resolve":
            answer = {"id": repository, "sha": COMMIT}
        elif rest in files:
            return self.reply(200, {"ETag": f'"{digests[rest]}"'}, files[rest])
        else:
            return self.reply(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound"})
        self.reply(200, {}, json.dumps(answer).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    """The hub's client talks to this server, and its cache is empty.

    Put folders in `repositories` by name. `refusal` is a status and headers for every request.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.repositories, server.refusal = [], {}, None
    server.is_mirror = False  # which does not say why a file was not found
    server.url = f"http://127.0.0.1:{server.server_port}"
    for key, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": tempfile.mkdtemp(dir=tmp_path),  # the client remembers a path's content
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, key, value)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()
