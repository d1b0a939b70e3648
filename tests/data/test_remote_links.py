"""Datasets behind download links, on a web server on loopback."""

import gzip
import os
import shutil
import tarfile
import tracemalloc
import types
from pathlib import Path

import pytest

from classifiers.data import ImageDataset
from classifiers.data.packing.write import pack_dataset
from classifiers.data.storage.remote import download, store
from classifiers.data.storage.remote.fetching import local_copy
from classifiers.utils.errors import UserError
from classifiers.utils.links import public_name, whole_link
from tests.data.servers import WebServer
from tests.data.test_stores import content, release
from tests.helpers import command, refused, succeeds, write, write_photos

pytest.importorskip("aiohttp")
HABITS = [
    "",
    "no-head",
    "no-ranges",
    "no-ranges no-head",
    "no-ranges no-etag",
    "no-ranges chunked",
    "no-ranges no-head chunked no-etag",
    "no-ranges no-length",
]
SIGNED = "X-Amz-Credential=hunter2%2Fs3&X-Amz-Signature=hunter2%2B%3D%7E&auth=hunter2"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "PIECE_BYTES", 4096)
    yield (server := WebServer())
    server.stop()
    release()
    forget_links()


@pytest.fixture
def photos(server, tmp_path):
    photos = write_photos(tmp_path / "photos", count=6)
    server.files["/a.zip"] = zipped(photos, tmp_path)
    return photos


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have been slept."""
    clock = types.SimpleNamespace(sleep=(waits := []).append, monotonic=store.time.monotonic)
    monkeypatch.setattr(store, "time", clock)
    return waits


def forget_links():
    for name in [name for name in os.environ if name.startswith("CLASSIFIERS_SECRET_LINK")]:
        del os.environ[name]


def zipped(folder, tmp_path):
    return Path(shutil.make_archive(tmp_path / "archive", "zip", folder)).read_bytes()


def sent(server, path):
    """The bytes of a file that were sent, apart from a look at its start."""
    return sum(size for name, size in server.transfers if name == path and size != 512)


def require_query(server, query):
    server.intercept = lambda request: (
        None if request.path.endswith(f"?{query}") and request.command == "GET" else (403, {}, b"")
    )


@pytest.mark.parametrize("habits", HABITS)
def test_any_server_sends_a_zip_once_and_a_change_is_noticed(habits, server, photos, tmp_path):
    server.habits, url = habits.split(), f"{server.url}/a.zip?download=1"
    assert content(url) == content(photos)
    assert sent(server, "/a.zip") == len(server.files["/a.zip"])
    assert content(url) == content(photos)
    if habits in ("", "no-head", "no-ranges", "no-ranges no-etag"):
        assert sent(server, "/a.zip") == len(server.files["/a.zip"])
    (photos / "cat/0.jpg").unlink()
    server.files["/a.zip"] = zipped(photos, tmp_path)
    assert content(url) == content(photos)
    server.stop()
    assert content(url) == content(photos)


@pytest.mark.parametrize("habits", HABITS)
def test_any_server_sends_each_shard_of_a_pack_once(habits, server, photos, tmp_path):
    packed = pack_dataset(str(photos), str(tmp_path / "pack"), shard_bytes=16_000)
    server.files = {f"/p/{file.name}": file.read_bytes() for file in (tmp_path / "pack").iterdir()}
    server.habits = habits.split()
    require_query(server, "sig=hunter2")
    for _ in range(2):
        assert content(f"{server.url}/p?sig=hunter2") == content(photos)
        assert {name: sent(server, f"/p/{name}") for name in packed.shards} == packed.shards


def test_a_server_without_ranges_takes_little_memory(server, monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 4 << 20)
    server.habits, server.files["/big.zip"] = ["no-ranges"], os.urandom(1 << 20) * 48
    tracemalloc.start()
    try:
        file = local_copy(f"{server.url}/big.zip")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert Path(file).read_bytes() == server.files["/big.zip"] and peak < 16 << 20
    assert len(server.transfers) == 1


def test_a_transfer_that_broke_off_is_no_copy_and_a_compressed_one_is(server, photos):
    whole, url = server.files["/a.zip"], f"{server.url}/a.zip"
    server.intercept = lambda request: (200, {"Content-Length": len(whole)}, whole[:2000])
    assert "out of reach" in refused("check", url)
    server.intercept = lambda request: (200, {"Content-Encoding": "gzip"}, gzip.compress(whole))
    assert content(url) == content(photos)


@pytest.mark.parametrize("habits", ["", "no-ranges no-head chunked"])
@pytest.mark.parametrize("suffix", [".zip", ".tar", ".parquet"])
@pytest.mark.parametrize("link", ["/a{}?download=1", "/get?id=7", "/files/7"])
def test_a_link_may_redirect_to_a_signed_one(link, suffix, habits, server, photos, tmp_path):
    file = tmp_path / f"train{suffix}"
    if suffix == ".parquet":
        from tests.data.test_parquet import images, save

        save(file, image=images(range(4)), label=list("abab"))
    elif suffix == ".tar":
        with tarfile.open(file, "w") as shard:
            for number, image in enumerate(sorted(photos.glob("*/*"))):
                shard.add(image, f"{number}.jpg")
                shard.add(write(tmp_path / "label", str(number % 2)), f"{number}.cls")
    else:
        file.write_bytes(server.files["/a.zip"])
    link, target = link.format(suffix), f"/cdn/{file.name}"
    server.files, server.habits = {target: file.read_bytes()}, habits.split()
    answers = {link: (302, {"Location": f"{target}?{SIGNED}"}, b""), f"{target}?{SIGNED}": None}
    server.intercept = lambda request: answers.get(request.path, (403, {}, b""))
    fetched = content(server.url + link)
    assert [row[2:] for row in fetched] == [row[2:] for row in content(file)]
    assert sent(server, target) == file.stat().st_size
    server.stop()
    assert content(server.url + link) == fetched
    assert ImageDataset(server.url + link, "all").path(0).startswith(server.url)


def test_a_file_that_changes_between_its_pieces_is_fetched_again(server, photos, tmp_path):
    server.files["/get"] = server.files["/a.zip"]
    shutil.move(photos / "cat", photos / "cow")
    changed = {"/get": zipped(photos, tmp_path)}
    server.intercept = lambda _: server.files.update(changed) if server.transfers[2:] else None
    assert content(f"{server.url}/get") == content(photos)


def test_a_folder_in_a_zip_goes_before_the_query(server, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "outer/inner")
    server.files["/a b.zip"] = zipped(tmp_path / "outer", tmp_path)
    dataset = ImageDataset(f"{server.url}/a b.zip/inner?dl=1#top", "all")
    assert dataset.path(0) == f"{server.url}/a b.zip/inner/cat/0.jpg"
    assert "leads out" in refused("check", f"{server.url}/a b.zip/../../..")


@pytest.mark.parametrize("name", ["../../../../x.zip", "/x.zip", "..\\x.zip", "..", "x" * 300])
def test_the_name_that_a_server_gives_stays_in_the_copy(name, server, photos, tmp_path):
    header = {"Content-Disposition": f'attachment; filename="{name}"'}
    server.intercept = lambda request: (200, dict(header), server.files["/a.zip"])
    file = Path(local_copy(f"{server.url}/get"))
    assert file.parent.name == "files" and file.resolve().is_relative_to(tmp_path / "cache")


def test_a_login_page_is_no_dataset_and_spares_the_copy(server, photos):
    ImageDataset(url := f"{server.url}/a.zip")
    release()
    server.intercept = lambda request: (200, {"Content-Type": "text/html"}, b"<!DOCTYPE html>")
    assert "gives a web page" in refused("check", url)
    assert "gives a web page" in refused("check", f"{server.url}/get?id=7")
    server.stop()
    assert content(url) == content(photos)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("request_number", [0, 1, 3])
@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:09 GMT", "Date": "21 Oct 2015 07:28:00 GMT"}, 9),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:09 GMT"}, 1),
        ({"Retry-After": "soon"}, 1),
    ],
)
def test_a_busy_server_is_waited_for(
    status, request_number, headers, seconds, server, photos, waits
):
    answers = iter([None] * request_number + [(status, dict(headers), b"")])
    server.intercept = lambda request: next(answers, None)
    assert content(f"{server.url}/a.zip") == content(photos) and waits == [seconds]


@pytest.mark.parametrize(
    ("delay", "expected"), [("9" * 400, []), ("120", [120, 120]), ("0", [1] * 8), ("", [1, 2, 4])]
)
def test_waiting_ends_and_does_not_lead_to_the_copy(delay, expected, server, photos, waits):
    ImageDataset(url := f"{server.url}/a.zip")
    server.intercept = lambda request: (429, {"Retry-After": delay}, b"")
    assert "busy (HTTP 429)" in refused("check", url) and waits == expected


def test_a_signed_link_trains_resumes_and_is_written_nowhere(run, digits, server, tmp_path):
    server.files["/a.zip"] = zipped(digits / "train", tmp_path)
    run.config, outputs = "demo", []
    keys = ("train.max_iter=2", "model.model.options.width=8", "dataloader.image_size=16")
    for query, more in ((SIGNED, ()), (SIGNED.replace("%2B", "renewed"), ("--resume",))):
        require_query(server, query)
        run.runs.data = url = f"{server.url}/a.zip?{query}"
        outputs.append(run.train(*keys, *more).output)
    assert sent(server, "/a.zip") == len(server.files["/a.zip"])
    model = run.folder / "model_final.pth"
    commands = [
        ("check", url, "--json", tmp_path / "check.json"),
        ("pack", url, tmp_path / "pack"),
        ("predict", model, url, "--output", tmp_path / "predictions.csv"),
    ]
    outputs += [succeeds(*words) for words in commands]
    require_query(server, "another")
    outputs += [command(*words).output for words in commands]
    outputs += [run.sibling("expired").refused(*keys), refused("check", digits, url)]
    assert "may need to be renewed" in outputs[-2] and "hunter2" not in "".join(outputs)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert b"hunter2" not in os.fsencode(file) + file.read_bytes(), file
    forget_links()
    assert "whole link again" in refused("check", run.checkpoint()["dataset"]["root"])


def test_a_name_hides_all_but_harmless_parameters_and_tells_links_apart(server):
    assert public_name(plain := "https://host/a.zip?download=1&version=2") == plain
    queries = ["id=hunter2", "id=hunter3", "hunter2", "dl=1;t=hunter2", "file=a%3Ft%3Dhunter2"]
    links = [f"https://host/get?{query}" for query in queries]
    names = list(map(public_name, links))
    assert list(map(whole_link, names)) == links and list(map(public_name, names)) == names
    assert "hunter" not in "".join(names)
    with pytest.raises(UserError, match="must not hold credentials"):
        ImageDataset(server.url.replace("//", "//me:hunter2@") + "/a.zip?dl=1")
