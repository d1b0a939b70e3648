"""A reading needs no key only if it accounts for the dataset. Any key that is suggested works."""

import json

import pytest

from classifiers.data.index.ambiguity import Ambiguous, UnlabelledImages
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts import trials
from classifiers.data.layouts.scan import scan
from tests.data.reading import contents, make, notices, offers, open_with, read, refusal
from tests.helpers import write

PETS = ["cat", "dog", "owl"]
CLASS_FOLDERS = "{c}/{n}.jpg"


def each(template):
    """Fills in twelve numbers `n`, each with a class `c`, its number `k`, and a side `s`."""
    return [template.format(n=n, c=PETS[n % 3], k=n % 3, s="AB"[n % 2]) for n in range(12)]


def table(header, row):
    return "".join(f"{line}\n" for line in [header, *each(row)] if line)


def dataset(root, images, files=None):
    for name in (name for template in images.split() for name in each(template)):
        write(root / name, name)
    for name, content in (files or {}).items():
        write(root / name, content)
    return root


def summary(catalog):
    return f"{len(catalog)}: {' '.join(catalog.classes)}"


@pytest.mark.parametrize(
    "images, files",
    [
        ("{c}/{n}.jpg preview.png logo.png", {"README.txt": "Pets\n", "model.pkl": ""}),
        ("{c}/{c}/{n}.jpg", {}),
        ("train/{c}/images/{n}.jpg", {"train/cat/cat_boxes.txt": "0.jpg\t0\t1\t2\t3\n"}),
        ("train/{c}/{n}.jpg single_prediction/{n}.jpg", {}),
        (CLASS_FOLDERS, {"labels.txt": "cat\ndog\nowl\n", "label_encoder.pkl": ""}),
        (CLASS_FOLDERS, {"classes.csv": "name,category\ncat,a\ndog,a\nowl,b\nemu,b\n"}),
        (CLASS_FOLDERS, {"cat/notes.csv": "file,label\n0.jpg,cat\n3.jpg,cat\n"}),
        ("{c}/train_{n}.jpg", dict.fromkeys(each("{c}/train_{n}.xml"), "<annotation/>")),
        (CLASS_FOLDERS, {name: json.dumps({"label": name[:3]}) for name in each("{c}/{n}.json")}),
        ("images/{c}/{n}.jpg", {"Annotations/cat/annotation_0001.mat": ""}),
    ],
)
def test_what_the_folders_account_for_needs_no_key(tmp_path, images, files):
    assert summary(read(dataset(tmp_path, images, files))) == "12: cat dog owl"


@pytest.mark.parametrize(
    "images, files, cause, expected",
    [
        (
            "photo/{c}/{n}.jpg sketch/{c}/{n}.jpg",
            {},
            "hold only further folders",
            {"layout=class_folders": "24: photo sketch", "layout=leaf_folders": "24: cat dog owl"},
        ),
        (
            "data/{c}/{n}.jpg examples/{n}.jpg",
            {},
            "hold only further folders",
            {"root=": "12: cat dog owl"},
        ),
        ("train/{c}.{n}.jpg test1/{n}.jpg", {}, "not look like", {"label_p": "12: cat dog owl"}),
        ("pets/{c}_{n}.jpg", {}, "not look like classes", {"label_p": "12: cat dog owl"}),
        ("a/{c}_{n}.jpg b/{c}_{n}.png", {}, "not look like", {"label_p": "24: cat dog owl"}),
        (
            "images/{c}_{n}.jpg annotations/trimaps/{c}_{n}.png",
            {},
            "not look like classes",
            {"label_p": "12: cat dog owl"},
        ),
        ("x_train/{n}.jpg x_test/{n}.jpg query/{n}.jpg", {}, "not look like classes", {}),
        ("part_{k}/{n}.jpg", {}, "not look like", {"layout=class": "12: part_0 part_1 part_2"}),
        ("{c}/{n}.png {c}/{n}_mask.png", {}, "like masks", {"label_p": "12: cat dog owl"}),
        (
            "all/train/{c}/images/{n}.png all/train/{c}/masks/{n}.png",
            {},
            "like masks",
            {"label_p": "12: cat dog owl"},
        ),
        ("{c}/{n}.jpg unlabeled/{n}.jpg", {}, "to no class", {"label_map": "12: cat dog owl"}),
        ("train/{c}/{n}.jpg test/x/{n}.jpg", {}, "to no class", {"label_map": "12: cat dog owl"}),
        ("{c}/{n}.jpg {n}.jpg", {}, "no class (12)", {"layout=class": "12: cat dog owl"}),
        ("train/{c}/{n}.jpg more/{c}/{n}.jpg", {}, "splits' folders (12)", {}),
        (CLASS_FOLDERS, {"annotations.xml": ""}, "annotations.xml is XML", {}),
        ("images/{c}/{n}.jpg", {"lists/train_list.mat": ""}, "train_list.mat is a MATLAB", {}),
        (
            "data/{s}/x{n}.jpg",
            {"docs/gt.csv": table("file,label", "x{n}.jpg,{c}")},
            "other labels than their folders",
            {"label_file=docs/gt.csv": "12: cat dog owl", "layout=class_folders": "12: A B"},
        ),
        (
            "{s}/x{n}.jpg",
            {"labels.csv": table("file,label", "y{n}.jpg,{c}")},
            "there is no image 'y0.jpg'",
            {"layout=class_folders": "12: A B"},
        ),
        (
            "train/p{n}/scan.jpg",
            {"train_labels.csv": table("patient_id,label", "p{n},{c}")},
            "none of its columns names the images",
            {},
        ),
        (
            "{s}/{n}.jpg",
            {f: json.dumps({"label": c}) for f, c in zip(each("{s}/{n}.json"), each("{c}"))},
            "'label' that differs within a folder",
            {},
        ),
        (
            "data/train/{c}/{n}.jpg data/test/t{n}.jpg",
            {"results/test.csv": table("file,label", "t{n}.jpg,{c}")},
            "labels the images of a split",
            {"layout=class_folders": "12: cat dog owl"},
        ),
        (
            "images/{s}/{n}.jpg",
            {"meta/train.txt": table("", "{s}/{n}.jpg {k}")},
            "do not follow the folders",
            {"layout=table": "12: 0 1 2", "layout=food101": "12: A B"},
        ),
    ],
)
def test_what_is_unexplained_stops_the_reading(tmp_path, images, files, cause, expected):
    root = dataset(tmp_path, images, files)
    assert cause in refusal(root)
    offered = offers(root)
    assert offered
    for start, result in expected.items():
        assert [summary(c) for keys, c in offered.items() if keys.startswith(start)] == [result]
    assert len(open_with(root, "layout=class_folders"))  # a stated layout always wins


@pytest.mark.parametrize(
    "images, files, is_unlabelled, words",
    [
        ("IMG_{n}.jpg DSC_{n}.jpg", {}, True, "flat folder"),
        ("photos/{n}.jpg", {}, True, "do not look like classes: photos"),
        ("{n}.jpg", {"annotations.xml": ""}, False, "annotations.xml is XML"),
        ("jpg/{n}.jpg", {"imagelabels.mat": ""}, False, "scipy.io.loadmat"),
        (
            "images/x{n}.jpg",
            dict.fromkeys(each("labels/x{n}.txt"), "0 .5 .5"),
            True,
            "labels/x0.txt",
        ),
    ],
)
def test_no_key_is_suggested_if_none_works(tmp_path, images, files, is_unlabelled, words):
    with pytest.raises(Ambiguous) as error:
        open_with(dataset(tmp_path, images, files))
    message = str(error.value).replace(str(tmp_path), "")
    assert words in message and "=" not in message and not error.value.choices
    assert isinstance(error.value, UnlabelledImages) == is_unlabelled


def test_arrays_are_named_with_what_to_do(tmp_path):
    write(file := tmp_path / "pathmnist.npz", b"")
    for root in (tmp_path, file):
        assert f"{file} holds NumPy arrays" in refusal(root)


def test_what_a_stated_layout_leaves_out_is_counted(tmp_path):
    root = dataset(tmp_path, "train/{c}/{n}.jpg more/{c}/{n}.jpg")
    assert "(12) are left out: more" in notices(root, "layout=class_folders")


def test_choices_are_followed_until_they_work(tmp_path):
    asked = []

    def read_with(path, options):
        asked.append(options.as_arguments())
        if options.sheet == "broken":
            raise Ambiguous("Still unclear.", [{"sheet": "broken"}])
        if options.label_column is None:
            raise Ambiguous("Which column?", [{"label_column": 1}, {"label_column": "same"}])
        return trials.Reading(scan(path, ReadOptions()), [])

    root, doubt = dataset(tmp_path, CLASS_FOLDERS), Ambiguous("Which sheet?")
    doubt.choices = [{"sheet": "broken"}, {"sheet": "good"}]
    error = trials.with_tried_choices(doubt, [], str(root), ReadOptions(), read_with)
    assert error.choices == [{"sheet": "good", "label_column": 1}] and len(asked) == 4
    assert "3 classes: 'cat' (4), 'dog' (4), 'owl' (4); 12 images" in str(error)

    doubt.choices = [{"sheet": "broken", "label_column": n} for n in range(100)]
    error = trials.with_tried_choices(doubt, [], str(root), ReadOptions(), read_with)
    assert not error.choices and "fails: Still unclear." in str(error)
    assert len(asked) == 4 + trials.MAX_TRIALS


def test_copies_in_class_folders_are_one_image_with_several_labels(tmp_path):
    files = {"cat/both.jpg": "1", "dog/renamed.jpg": "1", "cat/0.jpg": "2", "dog/0.jpg": "3"}
    for name, content in {**files, "cat/twice.jpg": "2"}.items():
        write(tmp_path / "train" / name, content)
    make(tmp_path, "train/cat/empty.jpg train/dog/empty.jpg")
    write(tmp_path / "val/dog/both.jpg", "1")
    for keys in ("", "layout=leaf_folders", "label_pattern='(cat|dog)/'"):
        found = contents(read(tmp_path, f"multi_label=true {keys}"))
        assert [row for row in found if len(row[2]) > 1] == [
            ("train/cat/both.jpg", "train", ["cat", "dog"])
        ]
        assert len(found) == 7 and found[-1] == ("val/dog/both.jpg", "val", ["dog"])
    assert len(read(tmp_path)) == len(read(tmp_path, "multi_label=true join_copies=false")) == 8
    assert "needs multi_label=true" in refusal(tmp_path, "join_copies=true")


def test_many_copies_in_class_folders_need_a_key(tmp_path):
    root = dataset(tmp_path, "cat/1{n}.jpg dog/2{n}.jpg cat/3{n}.jpg dog/3{n}.jpg")
    assert len(read(root)) == 48  # the same names, but other files
    for name in each("3{n}.jpg"):
        write(root / "dog" / name, (root / "cat" / name).read_bytes())
    sizes = {keys: len(catalog) for keys, catalog in offers(root).items()}
    assert sizes == {"multi_label=true": 36, "multi_label=false": 48}
