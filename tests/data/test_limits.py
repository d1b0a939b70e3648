"""Each limit of docs/limits.md, lowered so that a small input passes it; and the full sizes."""

import io
import os
import re
import tarfile
import zipfile

import pytest

from classifiers.data import ImageDataset, limits
from classifiers.data.index.patterns import PathPattern
from classifiers.data.layouts import table_candidate
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.tables import table, table_text
from classifiers.data.tables.cells import as_list
from classifiers.runtime.images import memory
from classifiers.utils.errors import UnreadableImage, UserError
from tests.data import oversized
from tests.data.reading import contents, make
from tests.helpers import encode, photo, refused, succeeds, write

TABLE = "path,label,note\na.jpg,cat,x\nb.jpg,dog,y\nc.jpg,dog,z\n"


@pytest.fixture(autouse=True)
def _outputs_in_tmp_path(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("outputs"))


def zipped(file, members):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def shard(file, members, **options):
    with tarfile.open(file, "w", **options) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


@pytest.fixture
def write_parquet(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write_file(columns, name="train.parquet", **options):
        pq.write_table(pa.table(columns), tmp_path / name, compression="zstd", **options)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("in_zip", [False, True])
@pytest.mark.parametrize(
    ("limit", "needed", "unit"),
    [
        ("MAX_TABLE_BYTES", len(TABLE), "bytes"),
        ("MAX_ROWS", 4, "lines"),
        ("MAX_COLUMNS", 3, "columns"),
        ("MAX_CELLS", 12, "cells"),
        ("MAX_LINE_LENGTH", 15, "characters"),
        ("MAX_CELL_LENGTH", 5, "characters"),
        ("MAX_CLASSES", 2, "classes"),
    ],
)
def test_a_table_opens_at_a_limit_and_not_past_it(
    tmp_path, monkeypatch, in_zip, limit, needed, unit
):
    root = make(tmp_path / "data", "a.jpg b.jpg c.jpg", labels_csv=TABLE)
    if in_zip:
        root = zipped(tmp_path / "data.zip", {f.name: f.read_bytes() for f in root.iterdir()})
    monkeypatch.setattr(limits, limit, needed)
    assert len(ImageDataset(root, "all")) == 3
    monkeypatch.setattr(limits, limit, needed - 1)
    with pytest.raises(limits.OverLimit, match=f"more than {needed - 1} {unit}"):
        ImageDataset(root, "all")


def test_short_rows_count_as_wide_as_the_header(tmp_path, monkeypatch):
    header = ",".join(f"class{n}" for n in range(100))
    make(tmp_path, "a.jpg", labels_csv=f"path,{header}\n" + "a.jpg,1\n" * 100)
    monkeypatch.setattr(limits, "MAX_CELLS", 1000)
    with pytest.raises(limits.OverLimit, match="cells"):
        ImageDataset(tmp_path, "all")


def test_class_folders_do_not_stand_in_for_a_table_past_a_limit(tmp_path, monkeypatch):
    make(tmp_path, "cat/a.jpg dog/b.jpg", notes_txt="x" * 100)
    monkeypatch.setattr(limits, "MAX_LINE_LENGTH", 10)
    assert ImageDataset(tmp_path, "all").classes == ["cat", "dog"]
    write(tmp_path / "labels.csv", TABLE)
    with pytest.raises(UserError, match=r"(?s)the limit.*layout=class_folders"):
        ImageDataset(tmp_path, "all")
    assert ImageDataset(tmp_path, "all", layout="class_folders").classes == ["cat", "dog"]


def test_repeated_lines_are_dropped_while_reading(tmp_path, monkeypatch):
    rows = 'a.jpg,cat,"x\ny"\n' + "b.jpg,dog,z\n" * 50 + 'c.jpg,dog,"x\ny"\n'
    make(tmp_path, "a.jpg b.jpg c.jpg", labels_csv=f"path,label,note\n{rows}")
    expected = contents(ImageDataset(tmp_path, "all").catalog)
    monkeypatch.setattr(table_text, "_MANY_REPEATS", 10)
    catalog = ImageDataset(tmp_path, "all").catalog
    assert contents(catalog) == expected and len(expected) == 3
    assert "49 lines that repeat earlier ones" in catalog.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_encoding_is_judged_on_the_whole_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(table_text, "_BLOCK", 40)
    make(tmp_path, "a.jpg b.jpg c.jpg d.jpg", labels_csv=f"{TABLE}d.jpg,café,w\n".encode(encoding))
    if stated := encoding if encoding == "cp1252" else None:
        with pytest.raises(UserError, match="is not UTF-8"):
            ImageDataset(tmp_path, "all")
    assert ImageDataset(tmp_path, "all", encoding=stated).classes == ["café", "cat", "dog"]


def test_a_table_in_a_zip_is_checked_as_it_streams(tmp_path):
    rows = "".join(f"a.jpg,cat,{n}{' ' * 3000}\n" for n in range(1000))
    members = {"a.jpg": b"", "b.jpg": b"", "labels.csv": f"path,label,note\n{rows}b.jpg,dog,\n"}
    data = bytearray(zipped(tmp_path / "a.zip", members).read_bytes())
    assert ImageDataset(tmp_path / "a.zip", "all").classes == ["cat", "dog"]
    size_field = data.rindex(b"PK\1\2") + 24
    data[size_field : size_field + 4] = (1000).to_bytes(4, "little")
    with pytest.raises(UserError, match="larger than its header says"):
        ImageDataset(write(tmp_path / "b.zip", bytes(data)), "all")


def test_a_long_table_is_tried_on_a_sample(tmp_path, monkeypatch):
    names = [f"{n}.jpg" for n in range(600)]
    make(tmp_path, names, labels_csv="path,label\n" + "".join(f"{n},c{n}\n" for n in names))
    monkeypatch.setattr(table_candidate, "_LONG_TABLE", 100)
    monkeypatch.setattr(table, "_SAMPLE_ROWS", 50)
    monkeypatch.setattr(limits, "MAX_CLASSES", 600)
    assert len(ImageDataset(tmp_path, "all")) == 600
    monkeypatch.setattr(
        table_candidate, "parse_decoded", lambda *_: pytest.fail("it was read whole")
    )
    monkeypatch.setattr(limits, "MAX_CLASSES", 599)
    with pytest.raises(limits.OverLimit, match="more than 599 classes"):
        ImageDataset(tmp_path, "all")
    write(tmp_path / "labels.csv", "path,label\n" + "".join(f"lost{n},cat\n" for n in names))
    with pytest.raises(UserError, match="there is no image"):
        ImageDataset(tmp_path, "all")


def test_odd_cells_are_read_in_one_pass():
    assert as_list("['" + "\\'" * 60_000 + "]") is None
    assert len(as_list("[" * 60_000 + "]" * 60_000)) == 1


def test_images_times_labels(tmp_path, monkeypatch):
    make(tmp_path, "a.jpg b.jpg", labels_csv="path,label\na.jpg,p;q\nb.jpg,r\n")
    monkeypatch.setattr(limits, "MAX_LABEL_FLAGS", 5)
    with pytest.raises(limits.OverLimit, match="images times classes"):
        ImageDataset(tmp_path, "all", label_separator=";")


def test_corrections_and_food101_lists(tmp_path, monkeypatch):
    root = make(tmp_path / "food", "images/a/1.jpg images/b/1.jpg", meta__train_txt="a/1\nb/1\n")
    corrections = write(tmp_path / "fix.csv", "images/a/1.jpg,b\nimages/b/1.jpg,a\n")
    monkeypatch.setattr(limits, "MAX_CORRECTIONS", 1)
    with pytest.raises(limits.OverLimit, match="more than 1 corrections"):
        ImageDataset(root, "all", corrections=corrections)
    monkeypatch.setattr(limits, "MAX_ROWS", 1)
    with pytest.raises(limits.OverLimit, match=r"train\.txt has more than 1 lines"):
        ImageDataset(root, "all")


@pytest.mark.parametrize("name", ["labels.csv", "train.tar", "train.parquet"])
def test_a_pipe_is_refused_without_waiting(tmp_path, name):
    os.mkfifo(make(tmp_path, "a.jpg") / name)
    with pytest.raises(UserError, match=r"not an ordinary file|not installed"):
        ImageDataset(tmp_path, "all")
    with pytest.raises(UserError, match="not an ordinary file"):
        ImageDataset(tmp_path, "all", corrections=tmp_path / name)


def test_nesting(tmp_path):
    for depth in (100, 110):
        name = "d/" * depth + "a"
        roots = [
            make(tmp_path / str(depth), [f"{name}.jpg"]),
            zipped(tmp_path / f"{depth}.zip", {f"{name}.jpg": b""}),
            shard(tmp_path / f"{depth}.tar", {f"{name}.jpg": b"", f"{name}.cls": b"0"}),
        ]
        for root in roots:
            if depth == 100:
                assert len(ImageDataset(root, "all")) == 1
            else:
                assert "nested more than 100 deep" in refused("check", root)
    assert "4,096 characters" in refused("check", zipped(tmp_path / "a.zip", {"a" * 5000: b""}))


def test_links_in_circles_are_followed_once(tmp_path, monkeypatch):
    make(tmp_path, "train/cat/a.jpg train/dog/b.jpg docs/readme.md")
    for number in range(8):
        (tmp_path / f"docs/{number}").symlink_to(".")
        (tmp_path / f"train/cat/{number}").symlink_to(".")
    listed, children = [], FolderStorage.children
    monkeypatch.setattr(
        FolderStorage, "children", lambda *given: listed.append(given) or children(*given)
    )
    assert len(ImageDataset(tmp_path, "all")) == 2 and len(listed) < 100


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"0.json": b"[" * 100_000}, "nested too deeply"),
        ({"0.cls": b"1" * 200_000}, "more than 131,072 characters"),
        ({"0.json": b" " * 300_001}, "more than 300,000 bytes"),
        ({"x" * 300_001: b""}, "more than 300,000 bytes"),
    ],
)
def test_members_of_a_shard(tmp_path, monkeypatch, members, message):
    monkeypatch.setattr(limits, "MAX_LABEL_FILE_BYTES", 300_000)
    assert message in refused("check", shard(tmp_path / "a.tar", {"0.jpg": b"", **members}))


def test_a_shard_of_endless_headers(tmp_path):
    header = tarfile.TarInfo.create_pax_global_header({"a": "b"})
    assert "nested too deeply" in refused("check", write(tmp_path / "a.tar", header * 2000))


def test_large_files_that_pose_as_images(tmp_path, monkeypatch):
    real = encode(photo(), "BMP")
    files = {"a/0.bmp": real, "a/1.png": os.urandom(10).hex().encode() + os.urandom(5000)}
    for name, content in files.items():
        write(tmp_path / "folder" / name, content)
    roots = [
        tmp_path / "folder",
        zipped(tmp_path / "a.zip", files | {"a/2.png": encode(photo(), "PNG")[:16] + bytes(10**6)}),
        shard(tmp_path / "a.tar", files | {"a/0.cls": b"0", "a/1.cls": b"0"}),
    ]
    datasets = [ImageDataset(root, "all") for root in roots]
    monkeypatch.setattr(memory, "ALLOWANCE", 1000)
    for dataset in datasets:
        assert dataset.read(0) == real
        with pytest.raises(UnreadableImage, match="not an image"):
            dataset.read(1)
    with pytest.raises(UnreadableImage, match="would inflate"):
        datasets[1].read(2)
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 2000)
    monkeypatch.setattr(limits, "MAX_MEMBER_BYTES", 2000)
    for dataset in datasets:
        with pytest.raises(UnreadableImage, match="over the limit"):
            dataset.read(0)


def test_a_devkit_that_expands(tmp_path, monkeypatch):
    make(tmp_path, "train/a/1.jpg train/b/1.jpg val/v_1.jpg")
    with tarfile.open(tmp_path / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("kit/data/meta.mat"))
    monkeypatch.setattr(limits, "MAX_DEVKIT_BYTES", 5000)
    assert "more than 5,000 bytes" in refused("check", tmp_path)


DELTA = dict(use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"image": [bytes(100_000)] * 32, "label": ["a"] * 32}, {}),
        ({"image": [{"bytes": bytes(100_000), "path": "a.png"}] * 32, "label": ["a"] * 32}, {}),
        ({"image": [bytes(100_000)] * 32, "label": ["a"] * 32}, DELTA),
        ({"path": ["a.jpg"] * 32, "label": ["a" * 100_000] * 32}, {}),
        ({"path": ["a.jpg"] * 32, "label": ["a" * 100_000] * 32}, DELTA),
        ({"path": ["a.jpg"], "label": [["a" * 100_000] * 32]}, {}),
        ({"path": ["a.jpg"], "label": [[0] * 300_000]}, {}),
        ({"path": ["a.jpg"] * 10_000, "label": [0] * 10_000}, {}),
    ],
)
def test_parquet_that_expands(tmp_path, monkeypatch, write_parquet, columns, options):
    file = write_parquet(columns, **options)
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(limits, "PARQUET_ALLOWANCE_BYTES", 1_000_000)
    assert "expands too far" in refused("check", file)
    assert not list(tmp_path.glob("cache/**/*.tar"))


def test_parquet_files_share_their_limits(tmp_path, monkeypatch, write_parquet):
    for name in ("train.parquet", "val.parquet"):
        write_parquet({"image": [bytes(100_000)] * 8, "label": ["a"] * 8}, name)
    monkeypatch.setattr(limits, "MAX_PARQUET_EXPANSION", 1)
    monkeypatch.setattr(limits, "PARQUET_ALLOWANCE_BYTES", 1_000_000)
    assert "expands too far" in refused("check", tmp_path)
    monkeypatch.setattr(limits, "MAX_ROWS", 15)
    assert "more than 15 rows" in refused("check", tmp_path)


def test_the_announced_size_of_parquet_images_is_true(tmp_path, monkeypatch, write_parquet):
    file = write_parquet({"image": [encode(photo(400, 300), "BMP")] * 32, "label": ["a"] * 32})
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    announced = re.search(r"\(([\d.]+) MB\)", succeeds("pack", file, tmp_path / "pack"))[1]
    written = sum(tar.stat().st_size for tar in tmp_path.glob("cache/**/*.tar"))
    assert written > 11e6 and written / 1e6 == pytest.approx(float(announced), abs=0.1)


def test_long_text_in_parquet_is_refused_only_as_a_label(tmp_path, write_parquet):
    make(tmp_path, "a.jpg b.jpg")
    columns = {"path": ["a.jpg", "b.jpg"], "label": ["a", "b"], "page": ["x" * 200_000, "y"]}
    file = write_parquet(columns)
    assert ImageDataset(file, "all").classes == ["a", "b"]
    assert "more than 131,072 characters" in refused("check", file, "label_column=page")


@pytest.mark.parametrize("key", ["label_pattern", "group_pattern"])
def test_an_endless_pattern_is_stopped(tmp_path, monkeypatch, write_parquet, key):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    name = f"{'a' * 60}.jpg"
    folder = make(tmp_path / "folder", [f"cat/{name}"])
    for root in (folder, write_parquet({"path": [f"folder/cat/{name}"], "label": ["cat"]})):
        with pytest.raises(limits.OverLimit, match=f"{key} .* takes too long"):
            ImageDataset(root, "all", **{key: r"((a|aa)+)\d"})


@pytest.mark.parametrize("pattern", ["((a{1000}){1000}){1000}", "(" * 40 + "a" + ")+" * 40])
def test_a_pattern_that_is_huge_once_compiled(pattern):
    with pytest.raises(limits.OverLimit, match="repeats are written out"):
        PathPattern("label_pattern", pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        r"([^/]+?)[-_. ]*\d+\.\w+$",
        r"(?i)(?<=/)(CAT|größe)(?=_)",
        r"(?P<name>\w+)/(?P=name)",
        r"(\d{8}-\w{4}-\w{4}-\w{12})?_",
        oversized.SLOW_PATTERN,
    ],
)
def test_patterns_mean_what_they_mean_to_python(pattern):
    for path in ["train/cat_12.jpg", "val/Größe_3.png", "cat/cat.jpg", "a_b-1.jpg", "猫 1.jpg"]:
        match = re.search(pattern, path)
        assert PathPattern("key", pattern).find(path) == (match and (match[1] or ""))


@pytest.mark.slow
@pytest.mark.parametrize("make_input", oversized.INPUTS)
def test_full_size_inputs_stay_within_the_cap(tmp_path, make_input):
    try:
        result = oversized.run_capped("check", *make_input(tmp_path))
    finally:
        oversized.remove_nested_folders(tmp_path)
    assert result.returncode in (0, 1) and "Traceback" not in result.stdout, result.stdout
    assert oversized.INPUTS[make_input] in result.stdout


@pytest.mark.slow
def test_a_table_of_imagenets_size_opens(tmp_path):
    names = [f"train/n{n % 1000:08d}/{n}.JPEG" for n in range(1_281_167)]
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in names:
            archive.writestr(name, b"")
        archive.writestr("labels.csv", "".join(f"{name},{name[6:15]}\n" for name in names))
    dataset = ImageDataset(tmp_path / "data.zip/labels.csv", "all")
    assert (len(dataset), len(dataset.classes)) == (len(names), 1000)
