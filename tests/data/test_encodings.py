"""Tables and the names in zip archives that are not Unicode. No encoding is ever guessed."""

import json
import zipfile

import pytest

from classifiers.data import ImageDataset
from classifiers.utils.errors import UserError
from tests.data.reading import contents, labels, make, notices, read
from tests.helpers import write


def table(*rows):
    return "".join(f"{row}\r\n" for row in ("path,label", *rows))


def raw_zip(file, encoding, members):
    """As Windows writes one, without saying which encoding the names have."""
    names = {f"{n}".ljust(len(name.encode(encoding)), "@"): name for n, name in enumerate(members)}
    with zipfile.ZipFile(file, "w") as archive:
        for stand_in, name in names.items():
            archive.writestr(stand_in, members[name])
    content = file.read_bytes()
    for stand_in, name in names.items():
        content = content.replace(stand_in.encode(), name.encode(encoding))
    return write(file, content)


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize(
    "encoding, label", [("cp1252", "café"), ("cp1251", "кот"), ("gbk", "玫瑰"), ("cp932", "表")]
)
def test_the_refusal_shows_the_classes_in_each_encoding(tmp_path, suffix, encoding, label):
    text = table(f"a.jpg,{label}", "b.jpg,tea")
    if suffix == "json":
        text = json.dumps({"a.jpg": label, "b.jpg": "tea"}, ensure_ascii=False)
    root = make(tmp_path, "a.jpg b.jpg", **{f"labels_{suffix}": text.encode(encoding)})
    with pytest.raises(UserError, match=f"(?s)is not UTF-8.*encoding={encoding}") as error:
        read(root)
    assert label.encode() in str(error.value).encode()
    assert labels(root, f"encoding={encoding}") == [label, "tea"]


@pytest.mark.parametrize(
    "text, keys",
    [
        (table("a.jpg,cat", "b.jpg,dog", "é.jpg,dog"), ""),
        (table("a,cat", "b,dog", "é,dog"), ""),
        ("path,Größe,Art\na.jpg,cat,x\nb.jpg,dog,y\né.jpg,dog,x\n", "label_column=Größe"),
    ],
)
def test_paths_and_titles_need_the_encoding_too(tmp_path, text, keys):
    root = make(tmp_path, "a.jpg b.jpg é.jpg", labels_csv=text.encode("cp1252"))
    with pytest.raises(UserError, match="encoding=cp1252"):
        read(root, keys)
    assert labels(root, f"{keys} encoding=cp1252") == ["cat", "dog", "dog"]


def test_cells_and_files_that_are_not_used_need_no_key(tmp_path):
    text = "Für Zoë\npath,label,note\na.jpg,cat,très bien\nb.jpg,dog,été\n".encode("cp1252")
    root = make(tmp_path / "table", "a.jpg b.jpg", labels_csv=text)
    assert labels(root) == ["cat", "dog"] and not notices(root)
    readme = "Café photos, © 2024\nTrès bien, merci\n".encode("cp1252")
    assert labels(make(tmp_path / "folders", "x/a.jpg y/b.jpg", README_txt=readme)) == ["x", "y"]


def test_groups_beside_class_folders_are_not_lost(tmp_path):
    text = "image,patient_id\né1.jpg,p\né2.jpg,p\né3.jpg,q\né4.jpg,q\n".encode("cp1252")
    root = make(tmp_path, "x/é1.jpg y/é2.jpg x/é3.jpg y/é4.jpg", metadata_csv=text)
    with pytest.raises(UserError, match="encoding=cp1252"):
        read(root)
    assert len(set(ImageDataset(root, "all", encoding="cp1252").catalog.groups)) == 2


@pytest.mark.parametrize("key", ["encoding", "zip_encoding"])
def test_class_folders_in_a_zip(tmp_path, key):
    file = raw_zip(tmp_path / "a.zip", "gbk", {"狗/1.jpg": b"1", "猫/2.jpg": b"2"})
    with pytest.raises(UserError, match=r"zip_encoding=gbk[^=]*狗"):
        read(file)
    assert labels(file, f"{key}=gbk") == ["狗", "猫"]
    assert ImageDataset(file, "all", **{key: "gbk"}).read(1) == b"2"


def test_a_stated_encoding_wins_over_names_that_pass_for_utf8(tmp_path):
    file = raw_zip(tmp_path / "a.zip", "gbk", {"猫/1.jpg": b"", "dog/2.jpg": b""})
    assert labels(file, "encoding=gbk") == ["dog", "猫"]


def test_a_zip_whose_classes_do_not_depend_on_its_encoding_needs_no_key(tmp_path):
    file = raw_zip(tmp_path / "a.zip", "gbk", {"cat/图一.jpg": b"", "dog/图二.jpg": b""})
    assert labels(file) == ["cat", "dog"]


@pytest.mark.parametrize(
    "encoding, keys",
    [
        ("utf-8", "encoding=gbk"),
        ("utf-8-sig", "encoding=gbk"),
        ("utf-16", "encoding=gbk"),
        ("gbk", "encoding=gbk"),
        ("utf-8", "zip_encoding=gbk"),
    ],
)
def test_a_zip_and_its_table_may_differ(tmp_path, encoding, keys):
    text = table("花一.jpg,狗", "花二.jpg,猫").encode(encoding)
    members = {"花一.jpg": b"", "花二.jpg": b"", "labels.csv": text}
    file = raw_zip(tmp_path / "a.zip", "gbk", members)
    assert contents(read(file, keys)) == [
        ("花一.jpg", "train", ["狗"]),
        ("花二.jpg", "train", ["猫"]),
    ]
    with pytest.raises(UserError, match="encoding=gbk"):
        read(file)


def test_the_refusal_offers_both_encodings_of_a_russian_windows(tmp_path):
    text = table("фото1.jpg,кот", "фото2.jpg,пёс").encode("cp1251")
    members = {"фото1.jpg": b"", "фото2.jpg": b"", "labels.csv": text}
    file, keys = raw_zip(tmp_path / "a.zip", "cp866", members), "zip_encoding=cp866 encoding=cp1251"
    with pytest.raises(UserError, match=keys):
        read(file)
    assert labels(file, keys) == ["кот", "пёс"]


def test_a_wrong_encoding_is_named(tmp_path):
    file = raw_zip(tmp_path / "a.zip", "gbk", {"狗/1.jpg": b"", "猫/2.jpg": b""})
    with pytest.raises(UserError, match="are not in ascii"):
        read(file, "zip_encoding=ascii")
