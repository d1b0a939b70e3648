import contextlib
import io
import json
import pickle
import subprocess
import tarfile
import zlib

import numpy as np
import pytest
import webdataset
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from classifiers.data import ImageDataset
from classifiers.data.packing import write as pack
from classifiers.data.storage.pack import INDEX_NAME
from classifiers.utils.errors import UnreadableImage, UserError
from tests.data.layouts import spreadsheet
from tests.data.test_formats import PHOTO, oriented
from tests.data.test_layouts import content, names
from tests.helpers import command, encode, error_between, refused, succeeds, write


@pytest.fixture
def packed(digits, tmp_path):
    pack.pack_dataset(digits, tmp_path / "pack", shard_bytes=200_000, workers=2)
    return tmp_path / "pack"


@pytest.mark.parametrize("source", ["split", "unsplit", "table", "pack"])
def test_a_pack_keeps_bytes_paths_classes_and_splits(source, digits, packed, tmp_path):
    root = {"split": digits, "unsplit": digits / "train", "pack": packed}.get(source)
    root = root or spreadsheet(digits, tmp_path / "table")
    succeeds("pack", root, tmp_path / "again")
    moved = (tmp_path / "again").rename(tmp_path / "moved")
    for split in ("train", "val"):
        assert content(moved, split) == content(root, split)
        assert names(moved, split) == names(root, split)


def test_training_on_a_pack_is_training_on_the_folder(run, packed):
    expected = run.sibling("folder").train()
    run.train(f"dataloader.train.dataset.root={packed}").assert_equals(expected)
    assert run.predictions == expected.predictions
    assert pickle.loads(pickle.dumps(ImageDataset(packed, cache_mb=1))).read(3) == ImageDataset(
        packed
    ).read(3)


@pytest.mark.parametrize("raw", [[], ["--raw"]])
def test_downsizing(raw, tmp_path):
    write(tmp_path / "data/a/turned.jpg", oriented(6))
    write(tmp_path / "data/a/zbad.jpg", b"")
    small = write(tmp_path / "data/b/small.png", encode(PHOTO.resize((20, 30)), "PNG"))
    assert "zbad.jpg: the file is empty" in succeeds(
        "pack", tmp_path / "data", tmp_path / "pack", "--short-side", 90, *raw
    )
    dataset = ImageDataset(tmp_path / "pack", "all")
    error = error_between(dataset.open(0).upright(), PHOTO.resize((120, 90), Image.BICUBIC))
    assert error.mean() < (1.5 if raw else 5)
    assert np.array_equal(dataset.open(2).upright(), Image.open(small))  # never enlarged
    with pytest.raises(UnreadableImage):
        dataset.open(1)


@pytest.mark.parametrize("quality, luma_samples", [(90, 2), (95, 1)])
def test_a_high_quality_keeps_the_colour_whole(quality, luma_samples, digits, tmp_path):
    pack.pack_dataset(digits, tmp_path / "pack", short_side=16, quality=quality)
    image = Image.open(io.BytesIO(ImageDataset(tmp_path / "pack", "all").read(0)))
    assert image.size == (16, 16) and image.layer[0][1:3] == (luma_samples, luma_samples)


@pytest.mark.parametrize("raw", [False, True])
def test_webdataset_reads_our_shards(raw, digits, tmp_path):
    pack.pack_dataset(digits, tmp_path / "pack", raw=raw, shard_bytes=200_000)
    shards = sorted(map(str, (tmp_path / "pack").glob("train-*.tar")))
    samples = list(
        webdataset.WebDataset(shards, shardshuffle=False)
        .decode("rgb8")
        .to_tuple("jpg;ppm", "cls", "json")
    )
    assert len(shards) > 1 and len(samples) == 160
    assert len({label for _, label, _ in samples[:30]}) > 5  # shuffled
    for pixels, label, facts in samples:
        assert np.array_equal(pixels, Image.open(digits / facts["path"]).convert("RGB"))
        assert str(label) == facts["class"] == facts["path"].split("/")[1]
    assert subprocess.run(["tar", "tf", shards[0]], capture_output=True).returncode == 0


def foreign_shards(digits, root, pattern="{split}-%03d.tar", label=lambda name: {"cls": int(name)}):
    for split in ("train", "val"):
        (root / pattern.format(split=split)).parent.mkdir(parents=True, exist_ok=True)
        with webdataset.ShardWriter(
            str(root / pattern.format(split=split)), 70, verbose=0
        ) as writer:
            for file in sorted(digits.glob(f"{split}/*/*")):
                writer.write(
                    {
                        "__key__": f"a/{file.stem}",
                        "jpg": file.read_bytes(),
                        **label(file.parent.name),
                    }
                )
    return root


@pytest.mark.parametrize(
    "options", [{}, {"pattern": "{split}/%d.tar", "label": lambda name: {"json": {"label": name}}}]
)
def test_we_read_others_shards(options, digits, tmp_path):
    root = foreign_shards(digits, tmp_path, **options)
    for split in ("train", "val"):
        assert content(root, split) == content(digits, split)


def test_others_shards_that_we_cannot_use_are_explained(digits, tmp_path):
    with pytest.raises(UserError, match="needs an image and a label"):
        ImageDataset(
            foreign_shards(digits, tmp_path / "captions", label=lambda name: {"txt": "a digit"})
        )
    with pytest.raises(UserError, match="gunzip"):
        ImageDataset(foreign_shards(digits, tmp_path / "compressed", "{split}-%d.tar.gz"))
    shard = foreign_shards(digits, tmp_path / "cut") / "val-000.tar"
    with tarfile.open(shard) as archive:
        between_samples = archive.getmembers()[10].offset
    shard.write_bytes(shard.read_bytes()[:between_samples])
    with pytest.raises(UserError, match="damaged"):
        ImageDataset(shard.parent)


@pytest.mark.parametrize("victim", [INDEX_NAME, "val-000000.tar"])
@pytest.mark.parametrize("damage", ["gone", "cut"])
def test_a_damaged_pack_is_refused(packed, victim, damage):
    file = packed / victim
    file.unlink() if damage == "gone" else file.write_bytes(file.read_bytes()[:-700])
    with pytest.raises(UserError, match=r"(?i)pack or copy it again"):
        ImageDataset(packed)


def test_a_flipped_bit_makes_its_image_unreadable(packed):
    dataset = ImageDataset(packed)
    shard, offset, size = dataset.catalog.places[0]
    data = bytearray((file := packed / list(dataset.catalog.shards)[shard]).read_bytes())
    data[offset + size - 20] ^= 1
    file.write_bytes(data)
    with pytest.raises(UnreadableImage, match="checksum"):
        dataset.read(0)


@pytest.mark.parametrize("moment", ["_encode", "write_index"])
def test_an_interrupted_pack_is_refused_and_can_be_redone(moment, digits, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pack, moment, interrupt)
        assert command("pack", digits, tmp_path / "pack").code == 130
    with pytest.raises(UserError, match="incomplete"):
        ImageDataset(tmp_path / "pack")
    succeeds("pack", digits, tmp_path / "pack")
    assert content(tmp_path / "pack", "all") == content(digits, "all")


def test_nothing_is_overwritten(digits, packed):
    assert "already exists" in refused("pack", digits, packed)
    assert "inside the dataset" in refused("pack", digits, digits / "pack")


@pytest.fixture(scope="module")
def victim(digits, tmp_path_factory):
    pack.pack_dataset(digits / "val", root := tmp_path_factory.mktemp("fuzz"))
    return root, (root / INDEX_NAME).read_bytes()


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2)
    | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 255)), max_size=3),
    st.lists(st.tuples(st.integers(0, 15), JSON), max_size=2),
)
@example(flips=[], values=[(9, [[]])])  # a warning that is not text
def test_a_fuzzed_index_with_a_valid_checksum_is_read_or_refused(victim, caplog, flips, values):
    caplog.set_level("ERROR", "classifiers")  # xdist cannot carry a warning with a lone surrogate
    root, original = victim
    magic, text, arrays = original[:-4].split(b"\n", 2)
    header, arrays = json.loads(text), arrays[-(len(magic) + len(text) + 2) % 8 :]
    for position, value in values:
        header[list(header)[position % len(header)]] = value
    start = b"%s\n%s\n" % (magic, json.dumps(header).encode())
    data = bytearray(start + bytes(-len(start) % 8) + arrays)
    for position, byte in flips:
        data[position % len(data)] = byte
    (root / INDEX_NAME).unlink()  # the last example may still have it mapped
    write(root / INDEX_NAME, bytes(data) + zlib.crc32(data).to_bytes(4, "little"))
    try:
        dataset = ImageDataset(root, "all")
        for index in range(len(dataset)):
            with contextlib.suppress(UnreadableImage):
                assert dataset.path(index) and dataset.open(index).size == (32, 32)
    except UserError:
        assert flips or values
