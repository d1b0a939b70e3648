"""Forms of public datasets in which a part of the folder invites a wrong reading."""

import csv
import io
import json
import zipfile

import pytest

from tests.data.reading import contents, offers, read, refusal
from tests.data.test_evidence import PETS, dataset, each, table
from tests.helpers import write


def labelled(catalog):
    return {name: "+".join(labels) for name, _, labels in contents(catalog)}


def truth(names, labels="{c}"):
    return dict(zip(each(names), each(labels)))


def test_oxford_pets(tmp_path):
    files = {
        "annotations/list.txt": table("#Image CLASS-ID SPECIES BREED ID", "{c}_{n} {k} 1{k} 2{k}")
    }
    root = dataset(tmp_path, "images/{c}_{n}.jpg annotations/trimaps/{c}_{n}.png", files)
    expected = truth("images/{c}_{n}.jpg", "{k}")
    for keys in ("", "label_column=1"):
        readings = list(map(labelled, offers(root, keys).values()))
        assert readings[0] == expected
        assert all(reading.keys() == expected.keys() for reading in readings)


def test_cub(tmp_path):
    files = {
        "images.txt": table("", "1{n} 00{k}.{c}/{c}_{n}.jpg"),
        "image_class_labels.txt": table("", "1{n} {k}"),
        "train_test_split.txt": table("", "1{n} 1"),
        "classes.txt": "0 000.cat\n1 001.dog\n2 002.owl\n",
    }
    root = dataset(tmp_path, "images/00{k}.{c}/{c}_{n}.jpg", files)
    assert labelled(read(root)) == truth("00{k}.{c}/{c}_{n}.jpg", "00{k}.{c}")


def test_batches_with_json_lines(tmp_path):
    names = [f"batch{n % 2}/{n}.jpg" for n in range(12)]
    lines = [json.dumps({"file_name": name, "label": c}) for name, c in zip(names, each("{c}"))]
    files = {f"train/{name}": name for name in names} | {"train/metadata.jsonl": "\n".join(lines)}
    found = labelled(read(dataset(tmp_path, "", files)))
    assert found == {f"train/{name}": c for name, c in zip(names, each("{c}"))}


@pytest.mark.parametrize(
    "images, header, row",
    [
        (
            "HAM10000_images_part_{s}/ISIC_{n}.jpg",
            "lesion_id,image_id,dx,age",
            "H{n},ISIC_{n},{c},5{n}",
        ),
        ("images_00{s}/images/{n}.png", "Image Index,Finding Labels,View", "{n}.png,{c},A{s}"),
    ],
)
def test_parts_with_a_table(tmp_path, images, header, row):
    expected = {
        name.replace("A/", "1/").replace("B/", "2/"): c for name, c in truth(images).items()
    }
    root = dataset(tmp_path, "", expected | {"metadata.csv": table(header, row)})
    assert labelled(read(root)) == expected


def test_label_studio(tmp_path):
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["annotation_id", "annotator", "choice", "id", "image"])
    for n, label in enumerate([json.dumps({"choices": ["cat", "dog"]}), *each("{c}")[1:]]):
        name = f"my%20{n}.jpg" if n % 2 else f"my_{n}.jpg"
        writer.writerow([n, 1, label, 100 + n, f"/data/upload/1/0a1b2c3d-{name}"])
    expected = {f"images/my {n}.jpg": c for n, c in enumerate(["cat+dog", *each("{c}")[1:]])}
    root = dataset(tmp_path, "", expected | {"project-1.csv": text.getvalue()})
    assert labelled(read(root)) == expected


def test_celeba(tmp_path):
    rows = "".join(f"{n}.jpg {n % 2 * 2 - 1:2} {n // 6 * 2 - 1:2}\n" for n in range(12))
    root = dataset(tmp_path, "img/{n}.jpg", {"list_attr_celeba.txt": f"12\nBald Young \n{rows}"})
    found = labelled(read(root))
    assert [found[f"img/{n}.jpg"] for n in (0, 1, 6, 7)] == ["", "Bald", "Young", "Bald+Young"]


def test_tiny_imagenet(tmp_path):
    files = {"val/val_annotations.txt": table("", "val_{n}.JPEG\t{c}\t0\t{n}\t44\t62")}
    train, val = "train/{c}/images/{c}_{n}.JPEG", "val/images/val_{n}.JPEG"
    root = dataset(tmp_path, f"{train} {val} test/images/test_{{n}}.JPEG", files)
    assert labelled(read(root)) == truth(train) | truth(val)


def test_several_labels_in_a_cell(tmp_path):
    text = table("path,labels", "{n}.jpg,{c}").replace("\n0.jpg,cat", '\n0.jpg,"cat,dog"')
    root = dataset(tmp_path, "{n}.jpg", {"labels.csv": text})
    assert labelled(read(root)) == truth("{n}.jpg") | {"0.jpg": "cat+dog"}


def test_an_image_on_two_rows(tmp_path):
    text = table("path,label", "{n}.jpg,{c}") + "0.jpg,dog\n"
    offered = offers(dataset(tmp_path, "{n}.jpg", {"labels.csv": text}))
    assert labelled(offered["multi_label=true"]) == truth("{n}.jpg") | {"0.jpg": "cat+dog"}


def test_a_column_titled_train(tmp_path):
    text = "path,label,train\n" + "".join(
        f"{n}.jpg,{PETS[n % 3]},{int(n < 9)}\n" for n in range(12)
    )
    offered = offers(dataset(tmp_path, "{n}.jpg", {"labels.csv": text}))
    assert offered["split_column=train"].splits.tolist() == [0] * 9 + [1] * 3
    assert offered["split_column=false"].is_unsplit


def test_a_table_in_cp1251(tmp_path):
    text = table("path,label", "{n}.jpg,{c}").replace("cat", "кот")
    root = dataset(tmp_path, "{n}.jpg", {"labels.csv": text.encode("cp1251")})
    assert offers(root)["encoding=cp1251"].classes == ["dog", "owl", "кот"]


def test_a_zip_whose_names_and_table_differ_in_encoding(tmp_path):
    def archive(file, entries):
        with zipfile.ZipFile(file, "w") as packed:
            for name, content in entries.items():
                packed.writestr(name, content)
        names = file.read_bytes().replace(b"@@", "猫".encode("gbk"))
        return write(file, names.replace(b"%%", "狗".encode("gbk")))

    root = archive(tmp_path / "folders.zip", {"@@/0.jpg": "", "%%/0.jpg": ""})
    assert read(root, "encoding=gbk").classes == ["狗", "猫"]
    assert offers(root)["zip_encoding=gbk"].classes == ["狗", "猫"]
    text = "path,label\n猫.jpg,кот\n狗.jpg,пёс\n"
    root = archive(tmp_path / "table.zip", {"@@.jpg": "", "%%.jpg": "", "labels.csv": text})
    assert labelled(read(root, "encoding=gbk")) == {"猫.jpg": "кот", "狗.jpg": "пёс"}


@pytest.mark.parametrize(
    "name, keys, fingerprint",
    [
        ("eggs", "", "108bbb0ca97787e6"),
        ("scenes", "", "b333532e73b8bc5a"),
        ("scenes-split", "", "769e9acb3669bf6e"),
        ("signs", "", "463a3f2a9ff7b524"),
        ("flowers", "", "888476fe68e769d3"),
        ("food-101", "", "dfbd6edeb0040543"),
        ("grocery", "layout=class_folders", "916cd2f162f5e9bc"),
        ("grocery", "layout=leaf_folders", "5ae497978160f4d0"),
        ("grocery", "label_column=1", "4009bbf114623f2f"),
        ("leaves", "label_column=severity", "e2151f7415d53abb"),
    ],
)
def test_real_datasets_keep_their_names_labels_and_splits(real_data, name, keys, fingerprint):
    assert read(real_data / name, keys).fingerprint == fingerprint


def test_a_refusal_shows_the_classes_and_counts_of_each_reading(real_data):
    message = refusal(real_data / "grocery")
    assert "layout=class_folders\n      3 classes: 'Fruit' (224), 'Packages' (248)" in message
    assert "layout=leaf_folders\n      81 classes" in message and "(324 train, 324 test)" in message
