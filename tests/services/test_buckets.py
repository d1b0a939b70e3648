"""Datasets in a real S3 server. tests/data/test_stores.py has the finer cases."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from classifiers.data import ImageDataset
from classifiers.data.packing.write import pack_dataset
from classifiers.data.storage.remote import copies, download
from classifiers.data.storage.remote.store import Store
from classifiers.utils.errors import UserError
from classifiers.utils.files import locked
from tests.data.test_stores import content
from tests.helpers import Process, free_port, refused, succeeds, wait_for, write, write_photos
from tests.services.s3 import KEY, SECRET, Server

pytestmark = pytest.mark.services
PACK = "s3://bucket/pack"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    import fsspec
    import s3fs

    server = Server(tmp_path / "server")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", count=12)


def test_two_processes_train_to_the_scores_of_the_folder(run, digits, tmp_path):
    data = os.environ.get("CLASSIFIERS_TEST_DATA")
    run.runs.data = folder = os.path.abspath(f"{data}/flowers") if data else digits
    succeeds("pack", folder, PACK, "--shard-mb", 1)
    options = ("--num-gpus", "2", "train.max_iter=8")
    local = run.sibling("local").spawn(*options)
    run.runs.data = PACK
    run.spawn(*options).assert_equals(local)
    assert run.predictions == local.predictions and run.output.count("Fetching") == 1
    written = [*run.folder.rglob("*"), *tmp_path.glob("cache/**/*"), *tmp_path.glob("*.log")]
    for file in [*filter(os.path.isfile, written), *tmp_path.glob("server/buckets/*/*/*.index")]:
        text = os.fsencode(file) + file.read_bytes()
        assert KEY.encode() not in text and SECRET.encode() not in text
    assert str(tmp_path / "cache") not in json.dumps([run.scores, run.checkpoint()["dataset"]])


# `classifiers`, where an exchange between ranks gives up after two seconds from the fetch on.
_IMPATIENT = """
import datetime, sys, torch.distributed as dist
from classifiers.cli import main
from classifiers.data.datasets import opening

def fetch_together(roots, fetched, real=opening.fetch_together):
    dist.barrier()
    dist.distributed_c10d.default_pg_timeout = timeout = datetime.timedelta(seconds=2)
    dist.distributed_c10d._set_pg_timeout(timeout)
    real(roots, fetched)

opening.fetch_together = fetch_together
sys.exit(main(sys.argv[1:]))
"""


def test_a_machine_outwaits_the_timeout_and_a_signal_stops_it(run, digits, tmp_path, monkeypatch):
    succeeds("pack", digits, PACK)
    run.runs.data = PACK
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for name, value in (job | {"WORLD_SIZE": "2", "LOCAL_RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / f"machine{rank}"))
        words = ["-c", _IMPATIENT, "train", *run.arguments()]
        run.runs.processes.append(Process(words, tmp_path / f"{rank}.log"))
    fast, slow = run.runs.processes
    with locked(copies.home_of(PACK) / "lock"):  # as if it were still fetching
        wait_for(lambda: list(tmp_path.glob("machine0/stores/*/*/whole.json")) or fast.popen.poll())
        with pytest.raises(subprocess.TimeoutExpired):
            fast.wait(4)
        fast.popen.send_signal(signal.SIGTERM)
        assert fast.wait(20).code == 128 + signal.SIGTERM, fast.output
    assert "lost its connection" in slow.wait(60).output


def test_the_server_stops_in_the_middle_of_a_fetch(server, photos, tmp_path, monkeypatch):
    packed, served, real = pack_dataset(str(photos), PACK, shard_bytes=40_000), [], Store.read

    def read(store, url, start, end):
        data = real(store, url, start, end)
        served.extend([(url, start)] * url.endswith(".tar"))
        if len(served) == 12:
            server.stop()
        return data

    monkeypatch.setattr(download, "PIECE_BYTES", 4096)
    monkeypatch.setattr(Store, "read", read)
    with pytest.raises(UserError, match=r"out of reach.*is kept"):
        ImageDataset(PACK)
    monkeypatch.setattr(Store, "read", lambda *given: served.append(given[1:3]) or real(*given))
    assert "out of reach" in refused("check", PACK)  # half a copy does not serve
    served.clear()
    kept = sum(next(tmp_path.glob("cache/stores/*/*/shard-journal")).read_bytes())
    server.start()
    assert content(PACK) == content(photos)
    pieces = sum(-(-size // 4096) for size in packed.shards.values())
    assert kept > 4 and 0 < sum(url.endswith(".tar") for url, _ in served) <= pieces - kept + 1
    server.stop()
    assert "warning: The store is out of reach" in succeeds("pack", PACK, tmp_path / "again")


def test_a_damaged_shard_is_refused_and_packing_again_mends_it(server, photos):
    packed = pack_dataset(str(photos), PACK, shard_bytes=40_000)
    with open(server.bucket / "pack/all-000001.tar", "r+b") as file:
        file.seek(next(at for shard, at, _ in packed.places.tolist() if shard == 1))
        file.write(b"damage")
    assert f"{PACK}/all-000001.tar is damaged" in refused("check", PACK)
    assert "--overwrite" in refused("pack", photos, PACK)
    succeeds("pack", photos, PACK, "--overwrite")
    assert content(PACK) == content(server.bucket / "pack") == content(photos)
    assert sorted(os.listdir(server.bucket / "pack")) == ["all-000000.tar", "classifiers.index"]


def test_a_zip_and_loose_images(server, photos, tmp_path):
    for _ in range(2):
        shutil.make_archive(server.bucket / "a b#é", "zip", photos)
        assert content("s3://bucket/a b#é.zip") == content(photos)
        (photos / "cat/0.jpg").write_bytes((photos / "dog/0.jpg").read_bytes())
    shutil.copytree(photos, server.bucket / "photos")
    assert "classifiers pack s3://bucket/photos s3://bucket/photos-pack" in refused(
        "check", "s3://bucket/photos"
    )
    assert "inside the dataset" in refused("pack", "s3://bucket/photos", "s3a://bucket/photos/p")
    succeeds("pack", "s3://bucket/photos", PACK)
    assert content(PACK) == content(photos)
    assert "no dataset at" in refused("check", "s3://none/pack")


def test_credentials_come_from_the_usual_places_and_are_never_shown(photos, tmp_path, monkeypatch):
    import fsspec

    succeeds("pack", photos, PACK)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong4711")
    messages = [refused("check", PACK), refused("pack", photos, "s3://bucket/other")]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for message in [*messages, refused("check", PACK)]:
        assert "credentials are missing or give no access" in message and "4711" not in message
    with monkeypatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", {"key": KEY, "secret": SECRET})
        assert content(PACK) == content(photos)
    text = f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(write(tmp_path / "credentials", text)))
    assert content(PACK) == content(photos)
