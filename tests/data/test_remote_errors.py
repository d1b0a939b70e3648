"""Only a store that cannot be reached leads to the cached copy, which is not trusted blindly."""

import errno
import json
import os
import socket
import ssl

import pytest

from classifiers.data import ImageDataset
from classifiers.data.storage.remote.copies import home_of
from classifiers.data.storage.remote.fetching import local_copy
from classifiers.data.storage.remote.refusals import Refused, Unreachable, explain
from classifiers.data.storage.remote.store import Store
from classifiers.utils.errors import UserError
from tests.data.test_remote_links import photos, server, waits  # noqa: F401
from tests.data.test_stores import content, release
from tests.helpers import refused, write

# ruff: noqa: F811
fsspec = pytest.importorskip("fsspec")


@pytest.fixture
def s3(server, photos, monkeypatch):
    """The URL of a zip that the real s3fs reads from the server."""
    s3fs = pytest.importorskip("s3fs")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    environment = dict(
        AWS_ENDPOINT_URL=server.url,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_MAX_ATTEMPTS="1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    server.files["/bucket/a.zip"] = server.files["/a.zip"]
    return "s3://bucket/a.zip"


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_every_refusal_stops_and_only_silence_leads_to_the_copy(
    protocol, server, photos, waits, request
):
    url = request.getfixturevalue("s3") if protocol == "s3" else f"{server.url}/a.zip"
    assert content(url) == content(photos)
    body = b"<Error><Code>ExpiredToken</Code><Message>hunter2</Message></Error>"
    rare = (401, 402, 405, 408, 409, 429, 451, 502, 503) if protocol == "http" else ()
    for status in (400, 403, 500, *rare):
        server.intercept = lambda request, status=status: (status, {}, body)
        message = refused("check", url)
        assert f"HTTP {status}" in message and "hunter2" not in message
        assert "credentials" in message or status >= 429
    server.intercept = lambda request: (404, {}, b"")
    assert "no dataset" in refused("check", url)
    server.stop()
    assert content(url) == content(photos)


def test_a_busy_bucket_is_waited_for(s3, server, photos, waits):
    answers = iter([(503, {"Retry-After": "5"}, b"")])
    server.intercept = lambda request: next(answers, None)
    assert content(s3) == content(photos) and waits == [5]


def test_missing_credentials_do_not_lead_to_the_copy(s3, monkeypatch):
    ImageDataset(s3)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "credentials are missing" in refused("check", s3)


class HttpError(Exception):
    """As gcsfs raises for a 401. For a 403 it raises a plain OSError, and for a 400 a ValueError."""

    code = 401


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (HttpError("hunter2"), Refused),
        (OSError("Forbidden: hunter2"), Refused),
        (ValueError("Bad Request: hunter2"), Refused),
        (RuntimeError("Connection refused: hunter2 timed out"), Refused),
        (ssl.SSLCertVerificationError(1, "hunter2"), Refused),
        (ConnectionRefusedError("403 Forbidden: hunter2"), Unreachable),
        (socket.gaierror(-2, "hunter2"), Unreachable),
        (OSError(errno.ENETUNREACH, "hunter2"), Unreachable),
        (RuntimeError(TimeoutError("hunter2")), Unreachable),
    ],
)
def test_the_type_of_an_error_decides_and_its_text_is_not_shown(error, kind):
    explained = explain(error, "Cannot read")
    assert type(explained) is kind and "hunter2" not in str(explained)


def test_a_note_that_is_not_sound_counts_as_none(server, photos, tmp_path, monkeypatch):
    ImageDataset(url := f"{server.url}/a.zip")
    release()
    (file,) = home_of(url).glob("*/whole.json")
    note, outside = json.loads(file.read_text()), str(write(tmp_path / "outside", "12345"))
    changes = [{"url": value} for value in (5, None, "", "http://", "http://other")]
    changes += [{"file": value} for value in (5, outside, "../../../../../outside")]
    changes += [
        {"sizes": value}
        for value in (5, [], {}, {"a.zip": "5"}, {outside: 5}, {"../../../../../outside": 5})
    ]
    texts = ["", "[]", "{}", "[" * 10**5, *(json.dumps(note | change) for change in changes)]
    for text in texts:
        file.write_text(text)
        assert content(url) == content(photos) and json.loads(file.read_text()) == note
    server.stop()
    for text in texts:
        file.write_text(text)
        assert "out of reach" in refused("check", url)


def test_a_link_in_the_cache_is_not_written_through(server, photos, tmp_path):
    file = local_copy(url := f"{server.url}/a.zip")
    os.remove(file)
    os.symlink(outside := write(tmp_path / "outside", "mine"), file)
    assert "outside its copy" in refused("check", url) and outside.read_text() == "mine"


def test_listed_names_and_sizes_are_not_trusted(server, tmp_path, monkeypatch):
    names = ["..", "b/..", "b/.", "b/x\0.tar", "b/../../../../x.tar", "/y.tar"]
    listing = [{"name": name, "size": 10**18, "type": "file"} for name in names]
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "ls", lambda *_, **__: listing)
    assert list(Store("memory://b").children("memory://b")) == ["x.tar", "y.tar"]
    with pytest.raises(UserError, match="MB free"):
        local_copy("memory://b")
