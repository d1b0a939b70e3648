"""What is unambiguous needs no key, and what is ambiguous names the one that settles it."""

import csv
import re
import shlex

import pytest

from classifiers.data import ImageDataset
from classifiers.data.packing.write import pack_dataset
from classifiers.utils.errors import UserError
from tests.data.layouts import LAYOUTS
from tests.data.reading import contents, labels, make, notices, offers, open_with, read, refusal
from tests.helpers import succeeds, write, write_photos

ABC = "im/a.jpg im/b.jpg im/c.jpg"


def rows(*cells, header="", between=","):
    lines = (f"im/{name}.jpg{between}{cell}\n" for name, cell in zip("abc", cells))
    return (header and f"{header}\n") + "".join(lines)


def listing(*cells, header=""):
    return rows(*cells, header=header, between=" ")


def named_key(message, key):
    """As it would be pasted from the message."""
    return re.search(rf"\b{key}=('[^']*'|[\w/-]+)", message)[0]


def test_scenes_in_both_forms(real_data):
    root = real_data / "scenes"
    with open(root / "miml_labels_2.csv") as file:
        table = list(csv.reader(file))[1:]
    expected = sorted((f"images/{name}", "train", sorted(own.split(","))) for name, own in table)
    for name in ["", "miml_labels_1.csv", "miml_labels_2.csv"]:
        assert contents(read(root / name)) == expected


def test_grocery_by_folders_and_by_lists(real_data):
    root = real_data / "grocery"
    assert read(root, "layout=class_folders").classes == ["Fruit", "Packages", "Vegetables"]
    leaves = contents(read(root, "layout=leaf_folders"))
    assert all(own == [name.split("/")[-2]] for name, _, own in leaves)
    listed = contents(read(root, "label_column=1"))
    assert [row[:2] for row in listed] == [row[:2] for row in leaves] and len(leaves) == 648
    assert len({(one[2][0], other[2][0]) for one, other in zip(leaves, listed)}) == 81
    with pytest.raises(UserError, match="label_column=1"):
        read(root / "train.txt")


def test_a_roboflow_export(real_data):
    expected = []
    for folder, split in [("train", "train"), ("valid", "val"), ("test", "test")]:
        with open(real_data / "eggs" / folder / "_classes.csv") as file:
            for row in csv.DictReader(file, skipinitialspace=True):
                own = [name for name, cell in row.items() if cell == "1"]
                expected.append((f"{folder}/{row['filename']}", split, own))
    catalog = read(real_data / "eggs")
    assert contents(catalog) == sorted(expected)
    assert catalog.label_sets is None and not catalog.warnings


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_chosen_keys_give_the_same_catalog(layout, digits, tmp_path):
    assert len(read(layout(digits, tmp_path / "data"))) == 200


@pytest.mark.parametrize(
    "text, expected",
    [
        (rows("1,0", "0,1", "1,0", header="file,x,y"), "x y x"),
        (rows("1,1", "0,0", "1,0", header="file,x,y") + "Total,2,1\n", "x+y  x"),
        (rows("1,0,p,1", "0,1,p,1", "1,1,q,0", header="file,x,y,patient,is_train"), "x y x+y"),
        (rows("1,0,0", "0,1,1", "0,0,0", header="file,null,a: b,007"), "null 007+a:_b "),
        (rows("[1 2]", "[2]", "[]", header="file,ids"), "1+2 2 "),
        (rows('"[0, 1, 1]"', '"[1, 0, 0]"', '"[0, 1, 0]"'), "1+2 0 1"),
        (rows("[0. 1. 1.]", "[1. 0. 0.]", "[0. 0. 0.]"), "1+2 0 "),
        (rows("[False  True]", '"[True, True]"', '"[np.True_, np.False_]"'), "1 0+1 0"),
        (rows("\"[np.str_('x'), np.str_('y')]\"", "[np.str_('x')]", "None"), "x+y x"),
        (rows("\"{'x', 'y'}\"", "{'x'}", "set()"), "x+y x "),
        (listing("0 1 1", "1 0 0", "0 0 1", header="3\nx y z"), "y+z x z"),
        pytest.param(
            listing(
                *(" ".join(str(float(n in (at, 1099))) for n in range(1100)) for at in range(3)),
                header=" ".join(["path", *(f"c{n}" for n in range(1100))]),
            ),
            "c0+c1099 c1+c1099 c1099+c2",
            id="long lines",
        ),
        (rows("['x' 'y']", "['x']", '"[x, z]"'), "x+y x x+z"),
        (rows("[0-9]", "[10-19]", "[0-9]"), "[0-9] [10-19] [0-9]"),
        (
            "Id,Genre,Comedy,Drama\na,\"['Comedy', 'Drama']\",1,1\nb,['Drama'],0,1\nc,[],0,0\n",
            "Comedy+Drama Drama ",
        ),
        (rows("1.000", "2.000", "0.000"), "1 2 0"),
        (rows('"1,000"', '"5,000"', '"1,000"'), "1,000 5,000 1,000"),
        ("path label\n1 im/a.jpg x\n2 im/b.jpg y\n3 im/c.jpg x\n", "x y x"),
        ("id path label\n7 im/a.jpg x\n8 im/b.jpg y\n9 im/c.jpg x\n", "x y x"),
        (listing("x web", "y scan", "x web", header="path label source"), "x y x"),
        (listing("big dog", "cat", "cat", header="path class name"), "big_dog cat cat"),
        (
            listing("big dog", "big cat", "big cat", header="Image label list"),
            "big_dog big_cat big_cat",
        ),
        (listing("1 0", "0 1", "1 1", header="picture x y"), "x y x+y"),
        ("a,unsure\nb,0\nc,1\n", "unsure 0 1"),
        (rows("1,1", "0,1", "1,0", header="file,x,y\n-,-,-"), "x+y y x"),
        ("a big dog\nb cat\nc big dog\n", "big_dog cat big_dog"),
        (rows("x,dev", "y,dev", "x,prod", header="path,label,host"), "x y x"),
    ],
)
def test_what_needs_no_key(tmp_path, text, expected):
    found = labels(make(tmp_path, ABC, labels_csv=text))
    assert " ".join(label.replace(" ", "_") for label in found) == expected


@pytest.mark.parametrize(
    "text, key, expected",
    [
        (rows('"(1, 2)"', "(1)", "()"), "label_separator", ["1+2", "1", ""]),
        (rows("x y", "x", "y"), "label_separator", ["x+y", "x", "y"]),
        (rows(*"xyx") + "im/a.jpg,y\n", "multi_label", ["x+y", "y", "x"]),
        (listing("1 a b", "2 c", "1 c"), "label_column", list("121")),
        (rows("x,1,0", "y,0,0", "x,1,1", header="path,a,b,c"), "label_column", ["b", "", "b+c"]),
    ],
)
def test_the_key_that_is_named_settles_it(tmp_path, text, key, expected):
    root = make(tmp_path, ABC, labels_csv=text)
    message = str(pytest.raises(UserError, read, root).value)
    assert message.count("dataloader.train.dataset.") == 1
    assert labels(root, named_key(message, key)) == expected
    assert not notices(root, named_key(message, key))


@pytest.mark.parametrize(
    "text, message",
    [
        ("Id,Genre,is_train\na,['x'],?\nb,['y'],1\nc,[],0\nd,[],1", "line 2: the split is '?'"),
        ("Id,x,y\na,#REF!,1\nb,1,1\nc,0,1\nd,0,0", "line 2: the column 'x' holds '#REF!'"),
        ("Id,Genre\na,['x'\nb,['y']\nc,[]", "line 2: \"['x'\" is not a whole list"),
    ],
)
def test_a_faulty_first_row_is_named_and_is_no_header(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(make(tmp_path, f"{ABC} im/d.jpg", labels_csv=text))


@pytest.mark.parametrize(
    "titles, cells, expected",
    [
        ("is_train,is_val,is_test", "1,0,0 0,1,0 0,0,1", "train val test"),
        ("is_test,is_valid", "0,0 0,1 1,0", "train val test"),
        ("is_valid,is_train", "0,1 1,0 0,0", "train val val"),
        ("is_train", "Y Y N", "train train val"),
        ("is_test", "F T F", "train test train"),
    ],
)
def test_every_column_that_marks_a_split_counts(tmp_path, titles, cells, expected):
    text = rows(*(f"x,{cell}" for cell in cells.split()), header=f"path,label,{titles}")
    found = contents(read(make(tmp_path, ABC, labels_csv=text)))
    assert [split for _, split, _ in found] == expected.split()


def test_training_names_the_labels_that_it_never_sees(tmp_path, caplog):
    root = make(tmp_path, ABC, train_csv="im/a.jpg,cat\nim/b.jpg,dog", val_csv="im/c.jpg,Cat")
    ImageDataset(root, "train", multi_label=True)
    assert "has the labels Cat." in caplog.text


def test_groups(tmp_path):
    text = rows("x,7", "y,7.0", "x,8", header="path,label,Patient ID")
    root = make(tmp_path, ABC, labels_csv=text.replace("7.0", "7"))
    assert read(root).chosen["group_column"] == "Patient ID" and not notices(root)
    assert not len(read(root, "group_column=false").groups)
    key = "group_column='Patient ID'"
    a, c, b = read(make(root, "", labels_csv=text), key).groups
    assert a == b != c
    make(root, "", labels_csv=re.sub(r"7\.0|7", "", text))
    assert len(set(read(root, key).groups)) == 3 and "lines 2, 3" in notices(root, key)


def test_labels_in_names(tmp_path):
    root = make(tmp_path / "flat", "scratch_12.jpg rolled-in_scale_1.jpg scratch_3.jpg")
    key = named_key(str(pytest.raises(UserError, read, root).value), "label_pattern")
    assert labels(root, key) == ["rolled-in_scale", "scratch", "scratch"]
    assert named_key(refusal(tmp_path), "label_pattern") == key  # where `flat` is the one class

    root = make(tmp_path / "pets", "zip/train/cat.1.jpg zip/train/7.jpg zip/dev/a+b.1.jpg")
    keys = r"label_pattern='^zip/\w+/(\D+)\.' label_separator=+"
    assert contents(read(root, keys)) == [
        ("dev/a+b.1.jpg", "val", ["a", "b"]),
        ("train/cat.1.jpg", "train", ["cat"]),
    ]
    assert "left out: zip/train/7.jpg" in notices(root, keys)


def test_a_root_one_level_too_high(tmp_path):
    root = make(tmp_path, "Dataset/0/a.jpg Dataset/1/a.jpg Examples/0.jpg")
    offered = offers(root)
    assert offered["layout=class_folders"].classes == ["Dataset", "Examples"]
    assert offered[f"root={root}/Dataset"].classes == ["0", "1"]
    assert not notices(root, "layout=class_folders")


def test_leaves_of_the_same_name(tmp_path):
    root = make(tmp_path, "fruit/other/a.jpg fruit/b.jpg nuts/other/a.jpg")
    assert labels(root, "layout=leaf_folders") == ["fruit", "other", "other"]
    assert "are one class: other" in notices(root, "layout=leaf_folders")
    root = make(tmp_path / "more", "fruit/other/a.jpg fruit/fig/a.jpg nuts/other/a.jpg")
    key = named_key(refusal(root), "label_pattern")
    assert labels(root, key) == ["fruit/fig", "fruit/other", "nuts/other"]


@pytest.mark.parametrize(
    "files, tables, expected",
    [
        ("train/x/a.jpg dev/x/a.jpg test/x/a.jpg", {}, "val:x test:x train:x"),
        ("train/x/a.jpg dev/x/a.jpg val/x/a.jpg", {}, "train:x val:x"),
        ("train/a.jpg dev/a.jpg", {}, "train:dev train:train"),
        ("train/a.jpg dev/a.jpg dev/notes.txt", {}, "train:dev train:train"),
        ("train_set/x/a.jpg dev_set/x/a.jpg dev_notes/x/a.jpg", {}, "val:x train:x"),
        (
            "train/a.jpg train/b.jpg val/a.jpg",
            {"train__m_csv": "a.jpg,x\nb.jpg,y", "val__m_csv": "a.jpg,0"},
            "train:x train:y val:x",
        ),
        ("dev/x/a.jpg ops/x/a.jpg", {}, "train:dev train:ops"),
        ("train/x/a.jpg dev/b.jpg", {"dev_txt": "b.jpg x"}, "val:x train:x"),
        (ABC, {"train_csv": "im/a.jpg,x", "dev_csv": "im/b.jpg,x"}, "train:x val:x"),
        ("train/a.jpg dev/a.jpg", {"list_csv": "train/a.jpg,x\ndev/a.jpg,y"}, "val:y train:x"),
        ("ops/a.jpg dev/a.jpg", {"list_csv": "ops/a.jpg,x\ndev/a.jpg,y"}, "train:y train:x"),
        (
            "train/a.jpg dev/a.jpg",
            {"train__m_csv": "a.jpg,x", "dev__m_csv": "a.jpg,y"},
            "val:y train:x",
        ),
        (
            "train/im/a.jpg val/im/a.jpg test/a.jpg",
            {"train__m_csv": "id,x,y\na,1,1", "val__m_csv": "id,x,y\na,0,1"},
            "train:x+y val:y",
        ),
        (ABC, {"train_csv": 'im/a.jpg,"[1, 2]"', "val_csv": "im/b.jpg,[2]"}, "train:1+2 val:2"),
        (ABC, {"train_txt": "im/a.jpg x train", "val_txt": "im/b.jpg x val"}, "train:x val:x"),
        (
            ABC,
            {"train_txt": "im/a.jpg toy train", "val_txt": "im/b.jpg toy train"},
            "train:toy train val:toy train",
        ),
        (
            ABC,
            {"train_csv": "id,x,y\na,1,0\nb,0,1", "test_csv": "id,age\nc,31"},
            "train:x train:y",
        ),
        (
            ABC,
            {"labels_csv": rows(*"xyx"), "facts_csv": rows("1,1", "0,0", "1,0", header="f,p,q")},
            "train:x train:y train:x",
        ),
        (
            "x/a.jpg y/b.jpg",
            {"data_csv": "file,dark,old\nx/a.jpg,1,1\ny/b.jpg,0,1"},
            "train:x train:y",
        ),
    ],
)
def test_splits_and_which_table_counts(tmp_path, files, tables, expected):
    found = contents(read(make(tmp_path, files, **tables)))
    assert " ".join(f"{split}:{'+'.join(own)}" for _, split, own in found) == expected


@pytest.mark.parametrize("folder", ["", "im/"])
def test_a_table_can_take_the_place_of_class_folders(tmp_path, folder):
    text = f"file,dark,old\n{folder}x/a.jpg,1,1\n{folder}y/b.jpg,0,1"
    root = make(tmp_path, f"{folder}x/a.jpg {folder}y/b.jpg", data_csv=text)
    assert labels(root, "layout=table") == ["dark+old", "old"]


def test_a_folder_named_dev_with_no_labels_leaves_the_holdout(tmp_path):
    make(write_photos(tmp_path / "train").parent, "dev/notes.txt")
    assert ImageDataset(tmp_path, "val").catalog.is_unsplit


def test_single_labels_can_be_taken_as_sets(tmp_path):
    root = write_photos(tmp_path / "data")
    pack_dataset(str(root), str(tmp_path / "pack"))
    for place in (root, tmp_path / "pack"):
        dataset = ImageDataset(place, "all", multi_label=True)
        assert dataset.labels.tolist() == [[1, 0]] * 4 + [[0, 1]] * 4


def test_a_label_that_no_image_has_is_a_class_still(tmp_path):
    root = make(tmp_path, ABC, labels_csv=rows("1,1,0", "0,1,0", "1,0,0", header="file,x,y,z"))
    assert read(root).classes == ["x", "y", "z"]


@pytest.mark.parametrize("encoding, label", [("cp1251", "кот"), ("shift_jis", "猫")])
def test_a_stated_encoding(tmp_path, encoding, label):
    root = make(tmp_path, ABC, labels_csv=rows(label, "x", "x").encode(encoding))
    assert labels(root, f"encoding={encoding}") == [label, "x", "x"]


@pytest.mark.parametrize("title", ["1", "007", "1.5", "none", "true", "[x]", "(x)", "a: b", "it's"])
def test_any_title_can_be_pasted(tmp_path, title):
    root = make(tmp_path, ABC, labels_csv=rows("p,x", "p,y", "q,x", header=f"path,kind,{title}"))
    message = str(pytest.raises(UserError, read, root).value)
    assert labels(root, re.findall(r"label_column=.*", message)[1]) == list("xyx")
    make(root, "", labels_csv=rows("1,1", "0,1", "1,0", header=f"path,{title},~"))
    assert labels(root) == [f"{title}+~", "~", title]


@pytest.mark.parametrize(
    "keys, message",
    [
        ("layout=leaf_folder", "Did you mean leaf_folders?"),
        ("layout=pattern", "needs label_pattern"),
        ("layout=shards", "no .tar files"),
        ("layout=pack", "no classifiers.index"),
        ("layout=food101", "meta/train.txt"),
        ("layout=class_folders group_column=mrn", "no use for group_column"),
        ("layout=class_folders path_column=0", "no use for path_column"),
        ("layout=table label_pattern='(a)'", "no use for label_pattern"),
        ("label_pattern='(a'", "not a regular expression"),
        ("label_pattern=a", "has no group"),
        ("label_pattern='(z)'", "finds no label in any path"),
        ("label_column=sae", "Did you mean sea?"),
        ("group_column=9", "from 0 to 3"),
        ("label_column=-1", "position from 0"),
        ("label_column=[]", "empty list"),
        ("label_column=0 path_column=0", "names the paths"),
        ("number_column=note", "line 2: 'ä' in the column 'note' is not a finite number"),
        ("number_column=[]", "empty list"),
        ("number_column=0 path_column=0", "names the paths"),
        ("number_column=sea decimal_mark=x", "decimal_mark must be"),
        ("split_column=note", "line 2: the split is 'ä'"),
        ("multi_label=false", "line 2: im/a.jpg has the labels sea, sun"),
        ("multi_label=false label_separator=,", "multi_label is false"),
        ("label_separator=,", "no use for label_separator"),
        ("encoding=klingon", "is unknown"),
        ("encoding=hex", "is unknown"),
        ("encoding=ascii", "does not have encoding=ascii"),
    ],
)
def test_a_wrong_key_is_explained(tmp_path, keys, message):
    text = rows("1,1,ä", "0,1,b", "1,0,c", header="path,sea,sun,note")
    with pytest.raises(UserError, match=re.escape(message)):
        open_with(make(tmp_path, ABC, labels_csv=text), keys)


def test_the_log_and_the_check_give_keys_to_paste(run, tmp_path):
    run.runs.data = root = write_photos(tmp_path / "data", ["im"], count=12)
    cells = "".join(f"im/{n}.jpg,{n % 2},{1 - n % 2}\n" for n in range(12))
    write(root / "labels.csv", f"File,big dog,cat\n{cells}")
    keys = ["layout=table", "path_column=File", "label_column=[big dog,cat]"]
    checked = succeeds("check", root, "--html", tmp_path / "check.html")
    assert shlex.split(re.search(r"layout=.*", checked)[0]) == keys
    logged = re.search(r"dataloader\.train\.dataset\.layout=.*", run.train().output)[0]
    assert shlex.split(logged) == [f"dataloader.train.dataset.{key}" for key in keys]
    assert run.checkpoint()["class_names"] == ["big dog", "cat"]
