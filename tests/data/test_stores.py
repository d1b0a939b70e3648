"""Datasets at URLs, in fsspec's `memory://`. tests/services has a real S3 server."""

import fcntl
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from classifiers.data import ImageDataset
from classifiers.data.packing.write import pack_dataset
from classifiers.data.storage.remote import copies as cached
from classifiers.data.storage.remote import download
from classifiers.data.storage.remote.store import Store
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.errors import UserError
from tests.data import layouts
from tests.helpers import read_rows, refused, succeeds, write, write_photos

fsspec = pytest.importorskip("fsspec")
PACK, SHARD = "memory://bucket/pack", "memory://bucket/pack/all-000001.tar"


@pytest.fixture(autouse=True)
def memory(tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "PIECE_BYTES", 4096)
    yield (fs := fsspec.filesystem("memory"))
    fs.store.clear()
    fs.pseudo_dirs[:] = [""]
    release()


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", count=6)


@pytest.fixture
def packed(photos):
    return pack_dataset(str(photos), PACK, shard_bytes=16_000)


@pytest.fixture
def reads(memory, monkeypatch):
    """The pieces of shards that were served. `reads.before` is called ahead of each."""

    class Reads(list):
        before = staticmethod(lambda: None)

    def cat_file(self, path, start=None, end=None):
        if path.endswith(".tar"):
            served.before()
            served.append((path, start))
        return real(self, path, start, end)

    served, real = Reads(), type(memory).cat_file
    monkeypatch.setattr(type(memory), "cat_file", cat_file)
    return served


def release():
    """As when the process ends."""
    while cached._held:
        cached._held.popitem()[1].close()


def copies():
    return sorted(Path(os.environ["CLASSIFIERS_CACHE"]).glob("stores/*/*/files"))


def content(root, **keys):
    data = ImageDataset(root, "all", **keys)
    rows = enumerate(data.rows)
    splits, name = data.catalog.splits, data.catalog.name
    return [(name(row), splits[row], data.classes[data.labels[n]], data.read(n)) for n, row in rows]


def cut_off(*arguments, **options):
    raise ConnectionError("token=hunter2")


def test_a_pack_in_a_store_is_the_local_one_and_is_fetched_once(photos, packed, memory, reads):
    pack_dataset(str(photos), str(local := photos.parent / "local"), shard_bytes=16_000)
    assert len(packed.shards) > 2
    stored = {name.rpartition("/pack/")[2]: memory.cat(name) for name in memory.find(PACK)}
    assert stored == {file.name: file.read_bytes() for file in local.iterdir()}
    reads.clear()
    assert content(PACK) == content(f"{PACK}/") == content(photos)
    assert len(reads) == len(set(reads)) == sum(-(-n // 4096) for n in packed.shards.values())
    assert content(f"file://{photos}") == content(photos)


def test_a_fetch_goes_on_where_it_stopped(photos, packed, reads, monkeypatch):
    monkeypatch.setattr(download, "THREADS", 1)
    reads.before = lambda: len(reads) == 7 and cut_off()
    with pytest.raises(UserError, match=r"out of reach.*is kept") as caught:
        ImageDataset(PACK)
    assert "hunter2" not in str(caught.value) and caught.value.__cause__ is None
    reads.before = lambda: None
    assert content(PACK) == content(photos) and len(reads) == len(set(reads))


@pytest.mark.parametrize("heals", [True, False])
def test_a_damaged_shard_is_fetched_once_more(heals, photos, packed, memory, reads, monkeypatch):
    monkeypatch.setattr(download, "THREADS", 1)
    sound = memory.cat(SHARD)
    at = next(offset for shard, offset, _ in packed.places.tolist() if shard == 1) + 99
    memory.pipe(SHARD, sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
    pieces = sum(-(-size // 4096) for size in packed.shards.values())
    reads.clear()
    if heals:
        reads.before = lambda: len(reads) == pieces and memory.pipe(SHARD, sound)
        assert content(PACK) == content(photos)
    else:
        with pytest.raises(UserError, match=f"{SHARD} is damaged"):
            ImageDataset(PACK)
    assert len(reads) == pieces + -(-len(sound) // 4096)


def test_a_cut_or_missing_shard_and_a_small_disk_are_refused_beforehand(
    packed, memory, reads, monkeypatch
):
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage("/")._replace(free=1000)
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        assert "CLASSIFIERS_CACHE" in refused("check", PACK)
    memory.pipe(SHARD, b"short")
    assert f"{SHARD} has 5 bytes" in refused("check", PACK)
    memory.rm(SHARD)
    assert f"{SHARD} is missing" in refused("check", PACK) and not reads


def test_a_changed_pack_spares_the_copy_that_is_in_use(photos, packed, tmp_path):
    old, other = ImageDataset(PACK, "all"), write_photos(tmp_path / "other", "abc")
    (first,) = copies()
    pack_dataset(str(other), PACK, overwrite=True)
    assert content(PACK) == content(other) and old.read(0) == (photos / "cat/0.jpg").read_bytes()
    release()
    with open(first.parent / "in-use") as another_run:
        fcntl.flock(another_run, fcntl.LOCK_SH)
        assert content(PACK) == content(other) and first in copies()
    assert content(PACK) == content(other) and first not in copies()


def test_a_pack_that_changes_in_the_fetch(packed, tmp_path, reads, monkeypatch):
    monkeypatch.setattr(download, "THREADS", 1)
    other = write_photos(tmp_path / "other", "abc")

    def change():
        if len(reads) == 3:
            reads.before = lambda: None
            pack_dataset(str(other), PACK, overwrite=True)

    reads.before = change
    assert content(PACK) == content(other) and len(copies()) == 1


def test_a_deleted_file_of_the_copy_is_fetched_again(photos, packed):
    ImageDataset(PACK)
    (copies()[0] / "all-000001.tar").unlink()
    assert content(PACK) == content(photos)


def test_a_whole_copy_serves_without_the_store(photos, packed, memory, tmp_path, monkeypatch):
    ImageDataset(PACK)
    monkeypatch.setattr(type(memory), "info", cut_off)
    assert "warning: The store is out of reach" in succeeds("pack", PACK, tmp_path / "again")
    assert content(tmp_path / "again") == content(photos)


def test_a_zip_goes_by_its_url_and_its_version(photos, memory, tmp_path):
    url = "memory://bucket/photos.zip"
    for count in (12, 11):
        memory.put(shutil.make_archive(tmp_path / "p", "zip", tmp_path, "photos"), url)
        assert content(url) == content(f"{url}/photos") == content(photos)
        assert len(data := ImageDataset(url, "all")) == count
        (photos / "dog/5.jpg").unlink(missing_ok=True)
    assert data.path(0) == f"{url}/photos/cat/0.jpg"
    assert "Give a zip itself" in refused("check", "memory://bucket")
    memory.pipe(url, b"PK")
    assert f"{url} is cut short" in refused("check", url)


def test_a_run_records_the_url_and_knows_it_on_another_machine(run, digits, tmp_path, monkeypatch):
    url, steps = "memory://bucket/digits", ("train.max_iter=6", "train.checkpointer.period=3")
    succeeds("pack", digits / "train", url)
    run.config, run.runs.data = "demo", digits / "train"
    steps += ("model.model.options.width=8", "dataloader.image_size=16")
    local = run.sibling("local").train(*steps)
    run.runs.data = url
    run.train(*steps)
    (run.folder / "model_final.pth").unlink()
    write(run.folder / "last_checkpoint", "model_0000002.pth")
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "elsewhere"))
    run.train(*steps, "--resume").assert_equals(local)
    assert run.checkpoint()["dataset"]["root"] == url
    moved = [row["path"].replace(f"{digits}/train", url) for row in local.predictions]
    assert run.predictions == [row | {"path": path} for row, path in zip(local.predictions, moved)]
    run.train(*steps, "--resume", "--eval-only", f"dataloader.test.dataset.root={digits}/val")
    for place in (url, digits / "train"):
        succeeds("predict", run.folder / "model_final.pth", place, "--output", tmp_path / "p.csv")
        assert len(read_rows(tmp_path / "p.csv")) == 160
    succeeds("check", url, "--json", tmp_path / "check.json")
    assert json.loads((tmp_path / "check.json").read_text())["root"] == url


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_loose_images_are_packed_in_any_layout(layout, memory, tmp_path):
    for split in ("train", "val"):
        write_photos(tmp_path / "clean" / split, count=2, width=16, height=16)
    for number, file in enumerate(sorted(tmp_path.glob("clean/*/*/*"))):
        file.rename(file.with_stem(f"{number:04d}"))
    root = layout(tmp_path / "clean", tmp_path / "data")
    files = filter(Path.is_file, (tmp_path / "data").rglob("*"))
    memory.pipe({f"/bucket/{file.relative_to(tmp_path)}": file.read_bytes() for file in files})
    pack_dataset(f"memory://bucket/{root.relative_to(tmp_path)}", PACK)
    assert content(PACK) == content(root)


def test_only_pack_takes_loose_images(run, photos, memory, tmp_path):
    write(photos / "lists/all.csv", "path,kind\ncat/0.jpg,a\ndog/1.jpg,b\n")
    memory.put(str(photos), url := "memory://bucket/photos", recursive=True)
    run.runs.data = url
    succeeds(*(advised := shlex.split(run.refused().splitlines()[-1])[1:]))
    assert content(advised[-1]) == content(photos)
    assert ImageDataset(advised[-1], "all").path(0) == f"{url}/cat/0.jpg"
    succeeds("pack", f"{url}/lists/all.csv", tmp_path / "listed", "label_column=kind")
    assert content(tmp_path / "listed") == content(photos / "lists/all.csv")
    assert "inside the dataset" in refused("pack", url, f"{url}/pack", "--overwrite")
    assert f"{url}/cat " in refused("pack", f"{url}/cat", tmp_path / "none", "layout=table")


def test_a_refusal_lists_only_a_few_folders(memory, monkeypatch):
    memory.pipe({f"/bucket/many/{n}/0.jpg": b"" for n in range(300)})
    listed, real = [], Store.children
    monkeypatch.setattr(Store, "children", lambda *given: listed.append(1) or real(*given))
    assert "classifiers pack" in refused("check", "memory://bucket/many") and len(listed) < 30


def test_a_failing_store_is_not_taken_for_unreadable_images(photos, memory, monkeypatch):
    memory.put(str(photos), "memory://bucket/photos", recursive=True)
    monkeypatch.setattr(type(memory), "cat_file", cut_off)
    assert "out of reach" in refused("pack", "memory://bucket/photos", photos.parent / "pack")


def test_the_overwrite_rule(photos, packed, memory):
    assert "--overwrite" in refused("pack", photos, PACK)
    assert "inside the dataset" in refused("pack", PACK, PACK, "--overwrite")
    assert "already exists" in refused("pack", photos, SHARD, "--overwrite")
    memory.pipe(theirs := {f"{PACK}/notes.txt": b"mine", f"{PACK}/val-000009.tar": b"mine"})
    succeeds("pack", photos, PACK, "--overwrite")
    assert len(memory.find(PACK)) == 4 and all(memory.cat(name) == b"mine" for name in theirs)


@pytest.mark.parametrize("name", ["all-000000.tar", "classifiers.index"])
def test_a_file_whose_name_a_pack_takes_is_set_aside(name, photos, memory):
    for number in (1, 2):
        memory.pipe(f"{PACK}/{name}", b"mine %d" % number)
        succeeds("pack", photos, PACK, "--overwrite")
    assert [memory.cat(f"{PACK}/earlier/{n}/{name}") for n in (1, 2)] == [b"mine 1", b"mine 2"]
    assert content(PACK) == content(photos)


@pytest.mark.parametrize("step", ["upload", "move"])
def test_a_failed_overwrite_leaves_no_wrong_index(step, photos, packed, tmp_path, monkeypatch):
    other, real, on_disk = write_photos(tmp_path / "other", "abc"), getattr(Store, step), []

    def fail(store, source, url):
        on_disk.append(len(list(tmp_path.glob("cache/stores/*/.packing/*.tar"))))
        if url.endswith("2.tar"):
            raise KeyboardInterrupt
        real(store, source, url)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, step, fail)
        pack_dataset(str(other), PACK, shard_bytes=8000, overwrite=True)
    assert max(on_disk) <= 2
    if step == "upload":
        assert content(PACK) == content(photos)
    else:
        assert "incomplete" in refused("check", PACK)
        succeeds("pack", other, PACK)
        assert content(PACK) == content(other)


@pytest.mark.parametrize(
    "url",
    [
        "memory://me:hunter2@b/p",
        "memory://me:a/hunter2@b",
        "memory://hunter2@b",
        "memory://b?sig=hunter2",
    ],
)
def test_credentials_in_a_url_are_refused_before_anything_is_written(url, run, photos, tmp_path):
    run.runs.data, before = url, set(tmp_path.rglob("*"))
    commands = [("check", url), ("pack", url, tmp_path / "p"), ("pack", photos, url)]
    for message in [run.refused(), *(refused(*words) for words in commands)]:
        assert "must not hold credentials" in message and "hunter2" not in message
    assert "hunter2" not in refused("check", photos, url) and set(tmp_path.rglob("*")) == before


def test_an_at_sign_in_a_path_is_no_credential(photos):
    succeeds("pack", photos, url := "memory://bucket/pack@2")
    assert hide_credentials(word := f"dataloader.train.dataset.root={url}") == word


def test_what_is_missing_is_named(monkeypatch):
    assert "no dataset at memory://bucket/none" in refused("check", "memory://bucket/none")
    assert "knows no s4://" in refused("check", "s4://bucket/pack")
    fsspec.register_implementation("absent", "absent.Driver", True, "Install absentfs")
    assert "Install absentfs" in refused("check", "absent://bucket/pack")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "'.[remote]'" in refused("check", PACK)


def test_parquet_files_are_fetched_without_their_pictures(memory, tmp_path):
    from tests.data.test_parquet import images, save

    root, url = tmp_path / "hub", "memory://bucket/hub"
    save(root / "data/train-0.parquet", image=images(range(4)), label=list("abab"))
    save(root / "data/test-0.parquet", image=images([4, 5]), label=list("ab"))
    write(root / "banner.png", "for the README")
    memory.put(str(root), url, recursive=True)
    assert content(url) == content(root) and ImageDataset(url).path(0).startswith(url)
    assert {file.suffix for file in copies()[0].rglob("*.*")} == {".parquet"}


def test_results_and_corrections_name_images_by_url(trained, photos, memory, tmp_path):
    url = "memory://bucket/photos.zip"
    memory.put(shutil.make_archive(tmp_path / "p", "zip", photos), url)
    outputs = "--output", tmp_path / "a.csv", "--explain", tmp_path / "maps"
    succeeds("predict", trained.folder / "model_final.pth", url, photos / "dog/0.jpg", *outputs)
    assert read_rows(tmp_path / "a.csv")[0]["path"] == f"{url}/cat/0.jpg"
    assert len(list((tmp_path / "maps").rglob("*.jpg"))) == 13
    corrections = write(tmp_path / "fix.csv", f"path,label\n{url}/cat/0.jpg,\n")
    assert ImageDataset(url, "all", corrections=corrections).path(0) == f"{url}/cat/1.jpg"
