"""Which of a dataset's files give the labels, and when its folders do."""

import json
import sys

import pytest

from classifiers.data.layouts import table_candidate
from tests.data.reading import contents, labels, make, notices, read
from tests.data.test_locating_images import found, refusal
from tests.helpers import write

CLASSES = "cat/a.jpg cat/b.jpg dog/c.jpg dog/d.jpg"


def table(header, *rows):
    return "".join(f"{row}\n" for row in (header, *rows))


def records(**label_of):
    rows = ({"file_name": f"{n.replace('_', '/')}.jpg", "label": y} for n, y in label_of.items())
    return table(*map(json.dumps, rows))


@pytest.mark.parametrize("with_others", [False, True])
def test_cub_has_the_classes_of_its_folders(tmp_path, with_others):
    names = [f"{kind}/{kind[4:]}_{n}.jpg" for kind in ("001.gull", "002.tern") for n in range(6)]
    lists = {"images_txt": table(*(f"{n} {name}" for n, name in enumerate(names, 1)))}
    if with_others:
        lists |= {
            "classes_txt": "1 001.gull\n2 002.tern\n",
            "image_class_labels_txt": table(*(f"{n + 1} {n // 6 + 1}" for n in range(12))),
            "train_test_split_txt": table(*(f"{n + 1} {n % 2}" for n in range(12))),
            "bounding_boxes_txt": table(*(f"{n + 1} 6.0 2.0 32.0 30.0" for n in range(12))),
        }
    root = make(tmp_path, [f"images/{name}" for name in names], **lists)
    assert labels(root) == ["001.gull"] * 6 + ["002.tern"] * 6


def test_batches_have_the_labels_of_their_metadata(tmp_path):
    root = make(
        tmp_path,
        "train/batch0/a.jpg train/batch0/b.jpg train/batch1/c.jpg test/batch0/a.jpg",
        train__metadata_jsonl=records(batch0_a="x", batch0_b="y", batch1_c="x"),
        test__metadata_jsonl=records(batch0_a="y"),
    )
    assert found(root) == (
        "test:y:test/batch0/a.jpg train:x:train/batch0/a.jpg train:y:train/batch0/b.jpg "
        "train:x:train/batch1/c.jpg"
    )


def test_ham10000(tmp_path, monkeypatch):
    rows = [
        f"HAM_{n // 2},ISIC_{n},{['nv', 'mel'][n % 4 // 2]},histo,{n}5.0,male" for n in range(8)
    ]
    root = make(
        tmp_path,
        [f"HAM10000_images_part_{n // 4 + 1}/ISIC_{n}.jpg" for n in range(8)],
        HAM10000_metadata_csv=table("lesion_id,image_id,dx,dx_type,age,sex", *rows),
        hmnist_8_8_L_csv=table("pixel0,pixel1,label", *["17,201,2"] * 600),
    )
    assert labels(root) == ["nv", "nv", "mel", "mel"] * 2
    assert len(set(read(root).groups)) == 4

    read_sheet, parse = table_candidate.read_sheet, table_candidate.parse_decoded

    def unless_pixels(function):
        return lambda text, *args: pytest.fail() if "hmnist" in text.file else function(text, *args)

    monkeypatch.setattr(table_candidate, "_MANY_CELLS", 1000)
    monkeypatch.setattr(table_candidate, "read_sheet", unless_pixels(read_sheet))
    monkeypatch.setattr(table_candidate, "parse_decoded", unless_pixels(parse))
    assert len(read(root, "multi_label=false")) == 8


def test_nih_with_its_boxes_and_split_lists(tmp_path):
    findings = ["No Finding", "Mass|Edema", "Mass", "Edema"] * 2
    names = [f"{n // 2:08}_00{n % 2}.png" for n in range(8)]
    rows = (f"{names[n]},{findings[n]},{n % 2},{n // 2},5{n},M,PA" for n in range(8))
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View"
    root = make(
        tmp_path,
        [f"images_00{n // 4 + 1}/images/{names[n]}" for n in range(8)],
        Data_Entry_2017_csv=table(header, *rows),
        BBox_List_2017_csv=table(
            "Image Index,Finding Label,Bbox [x,y,w,h],,,", f"{names[1]},Mass,2.5,5.1,8.6,7.9,,,"
        ),
        train_val_list_txt=table(*names[:6]),
        test_list_txt=table(*names[6:]),
    )
    catalog = read(root)
    assert [(split, own) for _, split, own in contents(catalog)] == [
        ("train" if n < 6 else "test", sorted(findings[n].split("|"))) for n in range(8)
    ]
    assert len(set(catalog.groups)) == 4


def test_tiny_imagenet(tmp_path):
    root = make(
        tmp_path,
        [f"train/{n}/images/{n}_{i}.JPEG" for n in ("n01", "n02") for i in range(2)]
        + [f"{split}/images/{split}_{n}.JPEG" for split in ("val", "test") for n in range(3)],
        val__val_annotations_txt=table(
            *(f"val_{n}.JPEG\tn0{2 - n % 2}\t{n}\t3{n}\t44\t62" for n in range(3))
        ),
        wnids_txt="n01\nn02\n",
        words_txt="n01\tgoldfish, Carassius auratus\nn02\tbullfrog\n",
    )
    write(root / "train/n01/n01_boxes.txt", "n01_0.JPEG\t0\t10\t63\t58\nn01_1.JPEG\t0\t1\t6\t5\n")
    assert [row[1:] for row in contents(read(root))] == [
        *[("train", ["n01"])] * 2,
        *[("train", ["n02"])] * 2,
        *[("val", ["n02"]), ("val", ["n01"]), ("val", ["n02"])],
    ]


@pytest.mark.parametrize(
    "tables",
    [
        {"credits_txt": "cat/a.jpg Ann\ncat/b.jpg Bob\ndog/c.jpg Ann\ndog/d.jpg Bob\n"},
        {"sizes_csv": table("file,width,height", *(f"{n},640,480" for n in CLASSES.split()))},
        {"files_csv": table("file", *CLASSES.split())},
        {"metadata_csv": table("file,caption", *(f"{n},A pet in {n} at home" for n in "abcd"))},
        {"labels_csv": table("file,label", "a.jpg,0", "b.jpg,0", "c.jpg,1", "d.jpg,1")},
        {
            "cat__GT_csv": table("Filename;ClassId", "a.jpg;0", "b.jpg;0"),
            "dog__GT_csv": table("Filename;ClassId", "c.jpg;1", "d.jpg;1"),
        },
    ],
)
def test_tables_that_do_not_change_what_the_folders_say(tmp_path, tables):
    own = labels(make(tmp_path, CLASSES, **tables))
    assert own == (["0", "0", "1", "1"] if "labels_csv" in tables else ["cat", "cat", "dog", "dog"])


@pytest.mark.parametrize(
    "tables, expected",
    [
        ({"fixes_csv": table("file,label", "a.jpg,dog", "c.jpg,cat")}, "dog cat"),
        ({"meta_csv": table("file,coat", "a,red", "b,grey", "c,red", "d,red")}, "red grey red red"),
        (
            {
                "cat__labels_csv": table("file,label", "a.jpg,red", "b.jpg,grey"),
                "dog__labels_csv": table("file,label", "c.jpg,red", "d.jpg,grey"),
            },
            "red grey red grey",
        ),
    ],
)
def test_a_table_that_contradicts_the_folders_needs_a_key(tmp_path, tables, expected):
    message = refusal(root := make(tmp_path, CLASSES, **tables))
    assert "layout=class_folders" in message and "layout=table" in message
    assert labels(root, "layout=table") == expected.split()
    assert labels(root, "layout=class_folders") == ["cat", "cat", "dog", "dog"]


def test_folders_that_repeat_a_column_of_sites_are_not_the_classes(tmp_path):
    rows = ["a.jpg,cat,x,p", "b.jpg,cat,y,p", "c.jpg,dog,x,q", "d.jpg,dog,y,p"]
    root = make(tmp_path, CLASSES, meta_csv=table("file,site,finding,side", *rows))
    assert "layout=table label_column=finding" in refusal(root)


@pytest.mark.parametrize("names", ["0 1", "Cat Dog", "tabby beagle"])
def test_a_list_beside_the_class_folders_of_a_split(tmp_path, names):
    rows = (f"{file}.jpg,{names.split()[n // 2]}" for n, file in enumerate("abcd"))
    make(tmp_path / "train", CLASSES, metadata_csv=table("file_name,label", *rows))
    if names == "tabby beagle":
        assert "layout=table" in refusal(tmp_path)
    else:
        assert labels(tmp_path) == ["cat", "cat", "dog", "dog"]


def test_a_list_that_has_each_class_once_is_used(tmp_path):
    rows = [f"im/{n}.jpg class{n % 12}" for n in range(36)]
    files = [row.split()[0] for row in rows]
    root = make(tmp_path, files, train_txt=table(*rows[:24]), val_txt=table(*rows[24:]))
    assert [split for _, split, _ in contents(read(root))].count("val") == 12


def test_a_header_shows_a_table_by_any_name(tmp_path):
    text = table("path label", "a.jpg x", "b.jpg y", "c.jpg x", "d.jpg y")
    assert labels(make(tmp_path, CLASSES, export_txt=text)) == ["x", "y", "x", "y"]


@pytest.mark.parametrize("top", ["", "train/"])
def test_each_part_may_have_a_table(tmp_path, top):
    for part, text in [("part_1", "1,x\n2,y\n"), ("part_2", "1,y\n2,z\n")]:
        make(tmp_path / top / part, "1.jpg 2.jpg", labels_csv=f"id,label\n{text}")
    assert labels(tmp_path) == ["x", "y", "y", "z"]


def test_a_folder_of_ground_truth(tmp_path):
    root = make(
        tmp_path,
        "Task3_Training_Input/a.jpg Task3_Training_Input/b.jpg",
        Task3_Training_GroundTruth__Task3_Training_GroundTruth_csv="image,MEL,NV\na,1,0\nb,0,1\n",
    )
    assert labels(root) == ["MEL", "NV"]


def test_tables_that_disagree_need_a_key(tmp_path):
    root = make(
        tmp_path,
        "im/a.jpg im/b.jpg",
        labels_csv=table("id,label", "a,x", "b,y"),
        labels_v2_csv=table("id,label", "a,y", "b,x"),
    )
    assert "label_file=labels_v2.csv" in refusal(root)
    assert labels(root, "label_file=labels_v2.csv") == ["y", "x"]
    make(root, "", labels_v2_csv=table("id,label", "b,y", "a,x"))
    assert labels(root) == ["x", "y"]


def test_tables_of_different_images_can_be_read_together(tmp_path):
    root = make(
        tmp_path,
        "im/a.jpg im/b.jpg im/c.jpg",
        may_csv=table("id,label", "a,x", "b,y"),
        june_csv=table("id,label", "c,z"),
    )
    key = """label_file='["may.csv","june.csv"]'"""
    assert key in refusal(root) and labels(root, key) == ["x", "y", "z"]


def test_the_tables_of_two_folds_are_never_mixed(tmp_path):
    rows = ["a,x", "b,y", "c,x", "d,y"]
    folds = {
        f"{split}_{fold}_csv": table("id,label", *(rows[:2] if first else rows[2:]))
        for fold in (0, 1)
        for split, first in (("train", fold), ("val", not fold))
    }
    root = make(tmp_path, [f"im/{name}.jpg" for name in "abcd"], **folds)
    keys = [line.strip() for line in refusal(root).splitlines() if "label_file" in line]
    assert keys == [f"""label_file='["train_{n}.csv","val_{n}.csv"]'""" for n in (0, 1)]
    assert [split for _, split, _ in contents(read(root, keys[0]))] == ["val"] * 2 + ["train"] * 2


def test_trainval_gives_way_to_train_and_val(tmp_path):
    lists = {"train_txt": "a x\nb y", "val_txt": "c x", "trainval_txt": "a x\nb y\nc x"}
    root = make(tmp_path, "im/a.jpg im/b.jpg im/c.jpg", **lists)
    assert found(root) == "train:x:im/a.jpg train:y:im/b.jpg val:x:im/c.jpg"


@pytest.mark.parametrize("label", ["", " {}"])
def test_lists_that_divide_class_folders_are_not_ignored(tmp_path, label):
    def listed(number):
        return table(*(f"{name}/{number}.jpg{label.format(name)}" for name in ("cat", "dog")))

    files = [f"Images/{name}/{n}.jpg" for name in ("cat", "dog") for n in range(5)]
    root = make(tmp_path, files, TrainImages_txt=listed(0), TestImages_txt=listed(1))
    assert "put 4 of the images into splits" in refusal(root)
    assert len(read(root, "layout=class_folders")) == 10
    for key in ("layout=table", """label_file='["TrainImages.txt","TestImages.txt"]'"""):
        assert found(root, key) == (
            "train:cat:Images/cat/0.jpg test:cat:Images/cat/1.jpg "
            "train:dog:Images/dog/0.jpg test:dog:Images/dog/1.jpg"
        )


def test_the_boxes_of_one_image_are_no_table(tmp_path):
    root = make(tmp_path, "images/0.jpg images/1.jpg", labels__0_txt="0 .5\n1 .25\n")
    assert "label_column" not in refusal(root)


def test_a_part_that_no_row_names_stops(tmp_path):
    files = [f"part_{part}/{part}{n}.jpg" for part in (1, 2) for n in range(20)]
    text = table("id,label", *(f"1{n},{'xy'[n % 2]}" for n in range(20)))
    assert "part_2" in refusal(root := make(tmp_path, files, labels_csv=text))
    assert len(read(root, "image_folder=part_1")) == 20


def test_images_among_the_labelled_ones_are_counted(tmp_path):
    root = make(tmp_path, "a.jpg b.jpg c.jpg", labels_csv=table("id,label", "a,x", "b,y"))
    assert "no row names (1) are left out: c.jpg" in notices(root)


def test_the_list_of_a_flat_split(tmp_path):
    files = "train/x/a.jpg train/y/b.jpg val/c.jpg val/d.jpg val/e.jpg"
    root = make(tmp_path, files, val_csv=table("file,label", "c.jpg,x", "d.jpg,", "e.jpg,y"))
    assert labels(root) == ["x", "y", "x", "y"] and "no label (1)" in notices(root)

    make(root, "", val_csv=table("file,p,q", "c.jpg,x,y", "d.jpg,x,x", "e.jpg,y,x"))
    assert "label_column=q" in refusal(root)
    assert labels(root, "label_column=q") == ["x", "y", "y", "x", "x"]

    make(root, "", val_csv="c.jpg,x\nd.jpg,x\ne.jpg,y", val_txt="c.jpg x\nd.jpg y\ne.jpg y")
    assert "different labels" in refusal(root)
    (root / "val.txt").unlink()
    assert "one row for 2 images named c" in refusal(make(root, "val/c.png"))


@pytest.mark.parametrize("file", ["train/meta.csv", "metadata/all.csv", "meta.csv"])
def test_groups_come_from_a_table_anywhere_near_class_folders(tmp_path, file):
    make(tmp_path / "train", "x/1.jpg x/2.jpg y/1.jpg y/2.jpg")
    rows = ["1.jpg,x,p1", "2.jpg,x,p2", "1.jpg,y,p2", "2.jpg,y,p3"]
    write(tmp_path / file, table("file,label,patient_id", *rows))
    a, b, c, d = read(tmp_path).groups
    assert b == c and len({a, b, d}) == 3


def test_groups_are_not_lost_to_an_encoding_or_a_missing_library(tmp_path, monkeypatch):
    root = make(tmp_path, "x/кот.jpg x/b.jpg y/c.jpg")
    text = table("file,patient_id", "кот.jpg,p1", "b.jpg,p2", "c.jpg,p1")
    write(root / "meta.csv", text.encode("cp1251"))
    assert "is not UTF-8" in refusal(root)
    assert len(set(read(root, "encoding=cp1251").groups)) == 2

    (root / "meta.csv").rename(root / "meta.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl.reader.excel", None)
    assert "is not installed" in refusal(root, "layout=class_folders")
