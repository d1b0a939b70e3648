"""Datasets with the further files that people leave in them: metadata, lists, results, copies."""

import zipfile

import pytest

from classifiers.data.index.catalog import SPLITS
from classifiers.data.index.label_map import LabelMap
from tests.data.reading import contents, make, notices, offers, read, refusal
from tests.helpers import write

NUMBERS = range(12)
PETS = ["cat", "dog"]
FLAT = [f"images/{n}.jpg" for n in range(12)]
IN_FOLDERS = [f"{PETS[n % 2]}/{n}.jpg" for n in range(12)]


def table(header, row, numbers=NUMBERS):
    return "\n".join([*filter(None, [header]), *map(row, numbers)]) + "\n"


def names(*bounds):
    return table("", "{}.jpg".format, range(*bounds))


LABELS = table("path,label", lambda n: f"{n}.jpg,{PETS[n % 2]}")


def groups(catalog):
    members = {}
    for row, group in enumerate(catalog.groups.tolist()):
        members.setdefault(group, []).append(int(catalog.name(row).split(b"/")[-1][:-4]))
    return sorted(map(sorted, members.values()))


def splits(catalog):
    return {int(path.split("/")[-1][:-4]): split for path, split, _ in contents(catalog)}


def test_a_second_table_gives_the_groups(tmp_path):
    flags = table("image,MEL,NV", lambda n: f"{n},{n % 2}.0,{1 - n % 2}.0")
    facts = table("image,age,lesion_id,herd", lambda n: f"{n},{40 + n % 3},L{n // 2},h{n // 6}")
    make(tmp_path, FLAT, Training_GroundTruth_csv=flags, Training_Metadata_csv=facts)
    catalog = read(tmp_path)
    assert catalog.classes == ["MEL", "NV"]
    assert groups(catalog) == [[n, n + 1] for n in range(0, 12, 2)]
    assert groups(read(tmp_path, "group_column=herd")) == [[*range(6)], [*range(6, 12)]]
    assert not groups(read(tmp_path, "group_column=false"))
    assert "group_column=flock is no column" in refusal(tmp_path, "group_column=flock")


def test_patients_in_a_second_table_join_the_lesions_of_the_first(tmp_path):
    labels = table("path,label,lesion_id", lambda n: f"{n}.jpg,{PETS[n % 2]},L{n // 2}")
    facts = table("path,patient_id", lambda n: f"{n}.jpg,P{n // 4}")
    catalog = read(make(tmp_path, FLAT, labels_csv=labels, patients_csv=facts))
    assert groups(catalog) == [[*range(n, n + 4)] for n in (0, 4, 8)]


@pytest.mark.parametrize("files, tables", [(FLAT, {"labels_csv": LABELS}), (IN_FOLDERS, {})])
def test_a_column_that_repeats_the_classes_is_no_group(tmp_path, files, tables):
    facts = table("path,person_id,width", lambda n: f"{n}.jpg,P{n % 2},8")
    assert not groups(read(make(tmp_path, files, facts_csv=facts, **tables)))


@pytest.mark.parametrize(
    "lists, cause",
    [
        ({"train_txt": names(9), "test_txt": names(8, 12)}, "8.jpg is in two splits"),
        ({"train_txt": names(3), "test_txt": names(3, 5)}, "Only 5 of the 12 rows"),
    ],
)
def test_lists_that_do_not_divide_the_rows_are_refused(tmp_path, lists, cause):
    assert cause in refusal(make(tmp_path, FLAT, labels_csv=LABELS, **lists))
    assert set(splits(offers(tmp_path)["split_column=false"]).values()) == {"train"}


@pytest.mark.parametrize(
    "lists, held_out",
    [
        ({"test_txt": names(8, 12)}, "test"),
        ({"trainval_txt": names(12), "val_txt": names(8, 12)}, "val"),
        ({"splits_csv": table("path,split", lambda n: f"{n}.jpg,{SPLITS[n // 8]}")}, "val"),
    ],
)
def test_listed_images_are_not_trained_on(tmp_path, lists, held_out):
    catalog = read(make(tmp_path, FLAT, labels_csv=LABELS, **lists))
    assert splits(catalog) == {n: "train" if n < 8 else held_out for n in range(12)}
    assert splits(read(tmp_path, "label_file=labels.csv")) == splits(catalog)


def test_celebas_partition_is_not_a_table_of_validation_labels(tmp_path):
    flags = table("12\nBald Young", lambda n: f"{n}.jpg {n % 2 or -1} {n // 6 or -1}")
    parts = table("", lambda n: f"{n}.jpg {n // 4}")
    catalog = read(make(tmp_path, FLAT, list_attr_txt=flags, list_eval_partition_txt=parts))
    assert (catalog.classes, len(catalog)) == (["Bald", "Young"], 12)
    assert "list_eval_partition.txt" in notices(tmp_path)
    assert len(read(tmp_path, "label_column=Bald")) == 12


@pytest.mark.parametrize(
    "files",
    [
        {"results_csv": table("image,prediction", lambda n: f"{IN_FOLDERS[n]},{PETS[n // 6]}")},
        {"credits_csv": table("file,author", lambda n: f"{IN_FOLDERS[n]},name{n % 3}")},
        {"meta_csv": table("file,source,width", lambda n: f"{IN_FOLDERS[n]},web{n % 3},8")},
        {"X_train_npy": "", "y_train_npy": ""},
    ],
)
def test_results_and_credits_do_not_rival_class_folders(tmp_path, files):
    expected = [(path, "train", [path[:3]]) for path in sorted(IN_FOLDERS)]
    assert contents(read(make(tmp_path, IN_FOLDERS, **files))) == expected


def test_an_inner_copy_of_the_dataset_is_left_out(tmp_path):
    files = [f"{split}/{path}" for split in ("train", "test") for path in IN_FOLDERS]
    make(tmp_path, files + [f"xray/{path}" for path in files])
    assert [path for path, _, _ in contents(read(tmp_path))] == sorted(files)


@pytest.mark.parametrize("folder", ["DCIM/10{}APPLE", "2023-05-1{}", "patient_0{}", "Station{}"])
def test_folders_of_a_camera_a_day_or_a_patient_are_not_classes(tmp_path, folder):
    make(tmp_path, [f"{folder.format(n // 4)}/{n}.jpg" for n in range(12)])
    assert "do not look like classes" in refusal(tmp_path)
    assert len(offers(tmp_path)["layout=class_folders"].classes) == 3
    assert read(make(tmp_path, [], labels_csv=LABELS)).classes == PETS


def test_folders_that_a_table_calls_patients_are_not_classes(tmp_path):
    facts = table("patient,outcome", lambda n: f"P{n},{('ill', 'well')[n % 2]}", range(4))
    make(tmp_path, [f"P{n // 3}/{n}.png" for n in range(12)], clinical_csv=facts)
    assert "named after the column 'patient'" in refusal(tmp_path)


@pytest.mark.parametrize("folder, target", [("assets", "null"), ("ｃａｔ", '"cat"')])
def test_a_folder_that_may_be_no_class_of_its_own(tmp_path, folder, target):
    make(tmp_path, [*IN_FOLDERS, f"{folder}/a.png"])
    assert offers(tmp_path)[f"label_map='{{\"{folder}\": {target}}}'"].classes == PETS


def test_a_sample_submission_by_another_name_does_not_label_the_test_images(tmp_path):
    files = [f"train/{path}" for path in IN_FOLDERS] + [f"test/{n}.jpg" for n in range(12)]
    make(tmp_path, files, sample_csv=table("id,label", "{},0".format))
    assert "the word `submission`" in refusal(tmp_path)
    (tmp_path / "sample.csv").rename(tmp_path / "sample_submission.csv")
    assert not read(tmp_path).splits.any()


def test_class_folders_beside_a_flat_test_folder_are_offered(tmp_path):
    make(tmp_path, [f"DATA/{path}" for path in IN_FOLDERS] + ["TEST/1.jpg"])
    assert offers(tmp_path)[f"root={tmp_path}/DATA"].classes == PETS


def test_a_wrong_encoding_of_a_zip_is_answered_with_those_that_work(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w") as archive:
        for name in ("AAAA/0.jpg", "dog/1.jpg"):
            archive.writestr(name, b"")
    file.write_bytes(file.read_bytes().replace(b"AAAA", "小猫".encode("gbk")))
    assert "zip_encoding=gbk\n      2 classes: 'dog' (1), '小猫' (1)" in refusal(
        file, "zip_encoding=ascii"
    )


def test_utf_16_is_offered_only_where_it_works(tmp_path):
    make(tmp_path, ["猫.jpg", "狗.jpg"])
    write(tmp_path / "labels.csv", "猫.jpg,cat\n狗.jpg,dog\n".encode("utf-16-le"))
    assert {k: v.classes for k, v in offers(tmp_path).items()} == {"encoding=utf-16-le": PETS}
    write(tmp_path / "labels.csv", b"path,label\0\0\0")
    assert "encoding=" not in refusal(tmp_path)


def test_a_number_padded_with_zeros_matches_only_itself():
    assert [*map(LabelMap({"1.000": "k", "1.10": "v"}).rename, ["1", "1.1", "1.000"])] == [
        *("1", "1.1", "k")
    ]
    assert LabelMap({1.1: "v"}).rename("1.10") == "v"
