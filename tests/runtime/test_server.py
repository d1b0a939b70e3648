"""`classifiers-serve`, as a process on loopback."""

import contextlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL import Image

from classifiers_runtime.server.command import main
from tests.helpers import encode, photo, succeeds, wait_for
from tests.runtime.agreement import flat
from tests.runtime.serving import serving

LIMITS = "--max-bytes 200000 --max-pixels 10000 --max-images 8 --max-queue 16 --threads 1"
SMALL, LARGE = encode(photo(32, 32)), encode(Image.new("L", (101, 100)), "PNG")
FORM = {"content-type": "multipart/form-data; boundary=b"}
BODY = (
    b'--b\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n%b\r\n--b--\r\n'
    % SMALL
)


@pytest.fixture(scope="module")
def client(onnx_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(onnx_file, folder, *LIMITS.split()) as (process, url), connected(url) as client:
        yield client
        assert "Traceback" not in process.output


def connected(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=60)


def post(client, *contents, **options):
    files = [("images", (f"<b>é{n}.jpg", content)) for n, content in enumerate(contents)]
    return client.post("predict", files=files, **options)


def metric(client, name):
    lines = client.get("metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"{name} ")).split()[1])


def begin_request(client):
    """Sends all of a request but its last byte."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 60)
    head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(BODY)}\r\n"
    connection.sendall(f"{head}Content-Type: {FORM['content-type']}\r\n\r\n".encode() + BODY[:-1])
    return connection


def test_the_results_are_those_of_predict(client, trained, digits, tmp_path):
    files, out = sorted(digits.glob("val/3/*")), tmp_path / "a.json"
    weights = trained.folder / "model_final.pth"
    succeeds("predict", weights, *files, "--reject-unknown", "-k", 2, "--output", out)
    expected = json.loads(out.read_text())
    for n, row in enumerate(expected):
        row["path"] = f"<b>é{n}.jpg"
        del row["weights"]
    results = post(client, *(file.read_bytes() for file in files), params={"top_k": 2}).json()
    assert flat(results) == pytest.approx(flat(expected), abs=1e-4)
    described = client.get("openapi.json").json()["paths"]["/predict"]["post"]["responses"]["200"]
    fields = described["content"]["application/json"]["schema"]["items"]["properties"]
    assert set(results[0]) <= set(fields)


def test_one_bad_image_does_not_fail_the_others(client):
    in_doubt = encode(Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32)), "PNG")
    response = post(client, b"text", LARGE, SMALL[:300], in_doubt, SMALL)
    *bad, good = response.json()
    assert response.status_code == 200 and good["prediction"] and not good["error"]
    for row, words in zip(bad, ["not an image", "10,000 pixels", "truncated", "8 bits"]):
        assert words in row["error"] and row["prediction"] is None


def test_the_status_of_each_refusal(client, digits):
    path = str(next(digits.glob("val/3/*")))
    refusals = [
        (413, post(client, SMALL + bytes(200_000))),
        (413, client.post("predict", content=iter([BODY[:-9], bytes(200_000)]), headers=FORM)),
        (413, post(client, *[SMALL] * 9)),
        (413, post(client, LARGE)),
        (415, client.post("predict", json={"images": [path]})),
        (422, client.post("predict", files={"images": (None, path)})),
        (422, client.post("predict", files={"images": (path, b"")})),
        (422, client.post("predict", files={"other": SMALL})),
        (422, post(client, SMALL, params={"top_k": 0})),
        (400, client.post("predict", content=b"nonsense", headers=FORM)),
        (403, post(client, SMALL, headers={"host": "shop.example"})),
    ]
    assert [response.status_code for _, response in refusals] == [n for n, _ in refusals]
    assert metric(client, 'classifiers_requests_total{status="415"}') == 1


def test_concurrent_requests_share_batches_and_keep_their_own_results(client, digits):
    images = [file.read_bytes() for file in sorted(digits.glob("val/*/*"))]
    alone = [post(client, image).json() for image in images]
    before = metric(client, "classifiers_batch_size_count")
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda image: post(client, image).json(), images * 3))
    assert flat(together) == pytest.approx(flat(alone * 3), abs=1e-4)
    assert metric(client, "classifiers_batch_size_count") - before < len(together)


def test_a_full_queue_answers_503_and_recovers(client):
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(begin_request(client))
        wait_for(lambda: metric(client, "classifiers_queue") == 16)
        response = post(client, SMALL)
        assert response.status_code == 503 and response.headers["retry-after"]
        assert client.get("health").json() == {"status": "ok"}
    wait_for(lambda: metric(client, "classifiers_queue") == 0)
    assert post(client, SMALL).status_code == 200


def test_sigterm_finishes_a_request_and_a_stalled_one_times_out(onnx_file, tmp_path):
    options = "--max-upload-seconds", 3
    with serving(onnx_file, tmp_path, *options) as (process, url), connected(url) as client:
        with begin_request(client) as finishing, begin_request(client) as stalled:
            wait_for(lambda: metric(client, "classifiers_queue") == 2)
            process.popen.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                wait_for(lambda: not client.get("health"))
            finishing.sendall(BODY[-1:])
            assert finishing.recv(12) == b"HTTP/1.1 200" and stalled.recv(12) == b"HTTP/1.1 408"
        assert process.wait().code == -signal.SIGTERM


def test_a_token(onnx_file, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CLASSIFIERS_SERVE_TOKEN", raising=False)
    assert main([str(onnx_file), "--host", "0.0.0.0"]) == 1
    assert "CLASSIFIERS_SERVE_TOKEN" in capsys.readouterr().err
    monkeypatch.setenv("CLASSIFIERS_SERVE_TOKEN", "secret")
    with serving(onnx_file, tmp_path) as (_, url), connected(url) as client:
        statuses = [client.get(path).status_code for path in ("", "health", "model", "metrics")]
        assert statuses == [200, 200, 401, 401]
        for token, status in (("secret", 200), ("secre", 401)):
            headers = {"authorization": f"Bearer {token}", "host": "shop.example"}
            assert post(client, SMALL, headers=headers).status_code == status
