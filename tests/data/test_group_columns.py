"""A column of patients, slides or the like is the group without being asked for."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from classifiers.api.tables import as_root
from classifiers.data import ImageDataset
from classifiers.data.tables.group_titles import group_title
from classifiers.utils.errors import UserError
from tests.data.reading import make, read
from tests.helpers import write

NUMBERS = range(120)


def table(root, numbers=NUMBERS, name="labels.csv", **columns):
    """Each column is a function of the image's number."""
    make(root, [f"im/{n}.jpg" for n in numbers])
    lines = [["path", *columns]]
    lines += [[f"im/{n}.jpg", *(str(cell(n)) for cell in columns.values())] for n in numbers]
    write(root / name, "".join(",".join(line) + "\n" for line in lines))
    return root


def label(n):
    return "ab"[n % 2]


def num_groups(root, **keys):
    return len(set(ImageDataset(root, "all", **keys).catalog.groups.tolist()))


def test_titles():
    groups = (
        "mrn MRN donor_id patient_barcode PatientID case_no study_uid StudyInstanceUID subject "
        "bcr_patient_barcode lesion_id slide video_name source_video id_patient patientid pid "
        "participant_code medical_record_number AccessionNumber tcga_case_id USUBJID patient#"
    )
    others = (
        "patient_age patient_sex lesion_type body_part use_case age_group_id showcase_id width "
        "image_id class_id cat_id num_lesions has_lesion study_date anatom_site id diagnosis"
    )
    assert [title for title in groups.split() if not group_title(title)] == []
    assert [title for title in others.split() if group_title(title)] == []


@pytest.mark.parametrize("keys", [{}, {"folds": 4}])
def test_no_patient_is_divided(tmp_path, keys):
    root = table(tmp_path, lesion_id=lambda n: n // 2, grade=label, mrn=lambda n: n // 4)
    val = ImageDataset(root, "val", **keys)
    numbers = [int(val.path(n).rpartition("/")[2][:-4]) for n in range(len(val))]
    assert val.classes == ["a", "b"] and len(numbers) == 4 * len({n // 4 for n in numbers})
    assert (val.rows == ImageDataset(root, "val", group_column="mrn", **keys).rows).all()
    ungrouped = ImageDataset(root, "val", group_column=False, **keys).rows
    assert (ungrouped == ImageDataset(table(root, grade=label), "val", **keys).rows).all()


@pytest.mark.parametrize(
    "expected, columns",
    [
        (30, dict(patient=lambda n: n // 4, slide_no=lambda n: n % 4, study=lambda n: n // 60)),
        (4, dict(clip_id=lambda n: n // 3, video_id=lambda n: n // 30)),
        (15, dict(patient_id=lambda n: n // 4, donor_id=lambda n: n // 8)),
        (45, dict(patient_id=lambda n: n // 4 if n < 60 else "", lesion_id=lambda n: n // 2)),
        (75, dict(patient_id=lambda n: n // 4 if n < 60 else ["NA", ""][n % 2])),
        (60, dict(patient_id=lambda n: n, study_id=lambda n: "S1", case_id=lambda n: n // 2)),
        (0, dict(patient_id=lambda n: n)),
        (0, dict(animal=lambda n: ["cat", "dog", "cow"][n % 3], site=lambda n: n % 3)),
        (0, dict(person=lambda n: n % 2)),
    ],
)
def test_which_columns_make_the_groups(tmp_path, expected, columns):
    assert num_groups(table(tmp_path, label=label, **columns)) == expected


def test_an_identifier_is_not_the_label_unless_stated(tmp_path):
    root = table(tmp_path, donor_id=lambda n: n // 4)
    with pytest.raises(UserError, match="label_column=donor_id"):
        ImageDataset(root)
    assert len(ImageDataset(root, label_column="donor_id").classes) == 30
    assert ImageDataset(table(root, animal=label)).classes == ["a", "b"]
    with pytest.raises(UserError, match="several columns that could be the label"):
        ImageDataset(table(root, fruit=label, colour=lambda n: "xyz"[n % 3]))


@pytest.mark.parametrize("keys", [{}, {"folds": 3}])
@pytest.mark.parametrize("patient", [lambda n: "p1", lambda n: f"p{n % 2}"])
def test_too_few_groups(tmp_path, patient, keys):
    root = table(tmp_path, label=label, patient_id=patient)
    with pytest.raises(UserError, match=r"by the column 'patient_id'.*group_column=false"):
        ImageDataset(root, "val", **keys)
    assert len(ImageDataset(root, "val", group_column=False, **keys))


def test_a_datasets_own_split_is_kept_and_its_divided_groups_counted(tmp_path):
    table(tmp_path, range(20), "train.csv", label=label, patient_id=lambda n: n)
    root = table(tmp_path, range(20, 30), "val.csv", PatientID=lambda n: n - 3, label=label)
    val = ImageDataset(root, "val")
    assert (len(val), val.num_divided_groups) == (10, 3)
    assert ImageDataset(root, "val", folds=2).num_divided_groups == 0
    table(root, range(20), "train.csv", label=label, patient_id=lambda n: n // 2)
    assert num_groups(table(root, range(20, 30), "val.csv", label=label)) == 20


def test_parquet(tmp_path):
    rows = [
        {"image": {"bytes": b"%d" % n, "path": None}, "kind": label(n), "subject_id": n // 4}
        for n in range(40)
    ]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "data.parquet")
    assert (num_groups(file), num_groups(file, group_column=False)) == (10, 0)


@pytest.mark.parametrize("top", ["", "train/"])
@pytest.mark.parametrize("name", ["{n}", "elsewhere/{label}/{half}.jpg"])
def test_a_table_of_facts_beside_class_folders(tmp_path, top, name):
    cells = [name.format(n=n, label=label(n), half=n // 2) for n in range(40)]
    stems = [cell.rpartition("/")[2].removesuffix(".jpg") for cell in cells]
    lines = "".join(f"L{n // 4},{cell},{n % 7},{n % 3}\n" for n, cell in enumerate(cells[:36]))
    files = [f"{top}{label(n)}/{stem}.jpg" for n, stem in enumerate(stems)]
    root = make(tmp_path, files, metadata_csv="lesion_id,image_id,age,camera\n" + lines)
    assert read(root).classes == ["a", "b"] and read(root).chosen["group_column"] == "lesion_id"
    assert num_groups(root) == num_groups(root, layout="class_folders", group_column=0) == 13
    assert num_groups(root, group_column=False) == 0


def test_a_table_in_memory(tmp_path):
    pandas = pytest.importorskip("pandas")
    paths = [str(make(tmp_path, [f"{n}.jpg"]) / f"{n}.jpg") for n in range(40)]
    cells = [None if n < 4 else n // 4 for n in range(40)]
    frame = pandas.DataFrame({"path": paths, "grade": list(map(label, range(40))), "mrn": cells})
    assert num_groups(as_root(frame)) == 13
