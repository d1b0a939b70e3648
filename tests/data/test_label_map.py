"""`label_map`, blank labels, and images that a table lists twice."""

import io
import tarfile
import zipfile

import pytest
from detectron2.config import LazyCall

from classifiers.checkpoint import DatasetRecord
from classifiers.data import ImageDataset
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.inherit_options import inherit_read_options, whole
from classifiers.data.packing.write import pack_dataset
from classifiers.utils.errors import UserError
from tests.data.reading import contents, labels, make, notices, open_with, read
from tests.helpers import encode, photo, read_rows, refused, succeeds, write, write_photos

ANIMALS = ["bird", "cat", "dog", "kitten"]
MAP = {"kitten": "cat", "bird": None}
KEY = "label_map='{kitten: cat, bird: null}'"


def table(root, cells, header="label"):
    """A table with one image for each cell."""
    rows = [f"{n:02d}.jpg,{cell}" for n, cell in enumerate(cells)]
    files = [f"{n:02d}.jpg" for n in range(len(cells))]
    return make(root, files, labels_csv="\n".join([f"path,{header}", *rows]) + "\n")


def images():
    """The class, a file name and the content of two images of each animal."""
    pairs = [(name, f"{name}_{n}.jpg") for name in ANIMALS for n in range(2)]
    return [(*pair, encode(photo(16, 16, seed))) for seed, pair in enumerate(pairs)]


def as_folders(root):
    for label, name, data in images():
        write(root / label / name, data)
    return root, {}


def as_names(root):
    for _, name, data in images():
        write(root / name, data)
    return root, {"label_pattern": "([a-z]+)_"}


def as_table(root):
    rows = "".join(f"{name},{label}\n" for label, name, _ in images())
    write(as_names(root)[0] / "labels.csv", f"path,label\n{rows}")
    return root, {}


def as_columns(root):
    rows = [[name, *(str(int(a == label)) for a in ANIMALS)] for label, name, _ in images()]
    write(as_names(root)[0] / "labels.csv", "\n".join(map(",".join, [["path", *ANIMALS], *rows])))
    return root, {}


def as_zip(root):
    with zipfile.ZipFile(file := root.with_suffix(".zip"), "w") as archive:
        for label, name, data in images():
            archive.writestr(f"{label}/{name}", data)
    return file, {}


def as_shards(root):
    with tarfile.open(write(root / "0.tar", b""), "w") as archive:
        for label, name, data in images():
            for part, content in ((name, data), (name[:-3] + "json", f'{{"label": "{label}"}}')):
                content = content.encode() if isinstance(content, str) else content
                (member := tarfile.TarInfo(part)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return root, {}


def as_parquet(root):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"image": {"bytes": d, "path": name}, "label": label} for label, name, d in images()]
    parquet.write_table(arrow.Table.from_pylist(rows), write(root / "data.parquet", b""))
    return root, {}


def as_pack(root):
    pack_dataset(str(as_folders(root.with_name("source"))[0]), str(root))
    return root, {}


def by_class(dataset):
    return sorted((dataset.classes[n], dataset.read(i)) for i, n in enumerate(dataset.labels))


FORMS = [as_folders, as_names, as_table, as_columns, as_zip, as_shards, as_parquet, as_pack]


@pytest.mark.parametrize("form", FORMS)
def test_every_layout_and_its_pack_give_the_mapped_labels(tmp_path, form):
    root, keys = form(tmp_path / "data")
    mapped = [(MAP.get(label, label), data) for label, _, data in images()]
    expected = sorted(pair for pair in mapped if pair[0])
    dataset = ImageDataset(root, "all", label_map=MAP, **keys)
    assert dataset.classes == ["cat", "dog"] and by_class(dataset) == expected
    assert "are left out: 2." in " ".join(dataset.catalog.warnings)
    assert ImageDataset(root, "all", **keys).classes == ANIMALS

    pack_dataset(str(root), str(tmp_path / "pack"), label_map=MAP, **keys)
    for pack_keys in ({}, {"label_map": MAP}):
        packed = ImageDataset(tmp_path / "pack", "all", **pack_keys)
        assert by_class(packed) == expected
        assert packed.catalog.fingerprint == dataset.catalog.fingerprint


def test_a_pack_is_not_mapped_twice(tmp_path):
    root, swap = as_folders(tmp_path / "data")[0], {"cat": "dog", "dog": "cat"}
    pack_dataset(str(root), str(tmp_path / "pack"), label_map=swap)
    swapped = by_class(ImageDataset(root, "all", label_map=swap))
    assert swapped != by_class(ImageDataset(root, "all"))
    assert by_class(ImageDataset(tmp_path / "pack", "all", label_map=swap)) == swapped


def test_a_mapped_table_equals_an_edited_one(tmp_path):
    edited = table(tmp_path / "edited", ["", "cat", "dog", "cat"] * 2)
    mapped = table(tmp_path / "mapped", ANIMALS * 2)
    assert read(mapped, KEY).fingerprint == read(edited).fingerprint


@pytest.mark.parametrize(
    ("cells", "key", "expected"),
    [
        (
            ["0.0", "0.33", "0.670", "-1.0"],
            '{"0": fine, "0.33": defect, "0.67": defect, "-1": null}',
            ["fine", "defect", "defect"],
        ),
        (["007", "7", "x"], '{"7": y}', ["007", "y", "x"]),
        (["a", "b", "c"], "{a: b, b: c}", ["b", "c", "c"]),
        (["1", "0"], "{1: yes, 0: no}", ["yes", "no"]),
        (["a", "b"], '{a: "${x}", b: "???"}', ["${x}", "???"]),
        (["a;b", "c", "a", "b"], "{b: a}", ["a", "c", "a", "a"]),
        (["a", "", "b"], '{"": other}', ["a", "other", "b"]),
        (["A|B", "No Finding", "B", "A"], '{"No Finding": null}', ["A+B", "", "B", "A"]),
    ],
)
def test_what_a_key_matches(tmp_path, cells, key, expected):
    assert labels(table(tmp_path, cells * 2), f"label_map='{key}'") == expected * 2


def test_merging_columns_can_leave_one_label_for_each_image(tmp_path):
    root = table(tmp_path, ["1,1,0", "0,0,1", "1,0,0", "0,1,0"], "cat,kitten,dog")
    assert read(root).label_sets is not None
    assert read(root, "label_map={kitten:cat}").label_sets is None
    assert labels(root, "label_map={kitten:cat}") == ["cat", "dog", "cat", "cat"]


def test_uncertain_cells_among_columns(tmp_path):
    root = table(tmp_path, ["1.0,-1.0", "0.0,1.0", "-1.0,0.0", "1.0,1.0"], "Edema,Fracture")
    both = "Edema+Fracture"
    assert labels(root, "label_map={-1:1}") == [both, "Fracture", "Edema", both]
    assert labels(root, "label_map={-1:0}") == ["Edema", "Fracture", "", both]


def test_a_class_is_dropped_from_a_pack_with_several_labels(tmp_path):
    root = table(tmp_path / "data", ["['a']", "\"['a', 'b']\"", "\"['b', 'c']\"", "[]"])
    pack_dataset(str(root), str(tmp_path / "pack"))
    for each in (root, tmp_path / "pack"):
        assert labels(each, "label_map='{a: null, c: b}'") == ["", "b", "b", ""]
        assert "negative examples: 1." in notices(each, "label_map='{a: null, c: b}'")


def test_splits_and_groups_stay_with_their_images(tmp_path):
    cells = [f"{ANIMALS[n % 4]},{'val' if n > 7 else 'train'},p{n // 2}" for n in range(12)]
    root = table(tmp_path / "data", cells, "label,split,patient_id")
    pack_dataset(str(root), str(tmp_path / "pack"))
    direct, packed = read(root, KEY), read(tmp_path / "pack", KEY)
    assert contents(packed) == contents(direct) and len(direct) == 9
    assert packed.groups.tolist() == direct.groups.tolist() and len(set(direct.groups)) == 6


@pytest.mark.parametrize("form", [as_folders, as_table])
@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("{Kitten: cat}", "names 'Kitten', but .* has no such label.*Did you mean"),
        ("{bird: null, cat: null, dog: null, kitten: null}", "label_map drops every label"),
        ("{cat: a, cat: b}", "twice"),
        ("{bird: None}", "Write null"),
        ('{bird: ""}', "empty name"),
        ("[cat, dog]", "is written as in"),
    ],
)
def test_a_wrong_map_is_refused(tmp_path, form, key, message):
    with pytest.raises(UserError, match=message):
        open_with(form(tmp_path)[0], f"label_map='{key}'")


def test_corrections_use_the_new_names(tmp_path):
    root = as_folders(tmp_path / "data")[0]
    file = write(tmp_path / "corrections.csv", "path,label\ndog/dog_0.jpg,feline\n")
    dataset = ImageDataset(root, "all", label_map={"cat": "feline"}, corrections=file)
    assert [label for label, _ in by_class(dataset)].count("feline") == 3


def inherited_classes(root, label_map, /, **keys):
    train = LazyCall(ImageDataset)(root=str(root.parent / "elsewhere"), label_map=label_map)
    inherit_read_options(
        test := LazyCall(ImageDataset)(root=str(root), **keys), train, DatasetRecord()
    )
    return whole(test).classes


def test_another_root_inherits_the_entries_that_match_its_labels(tmp_path):
    old_names = make(tmp_path / "old", "kitten/a.jpg dog/b.jpg")
    assert inherited_classes(old_names, MAP) == ["cat", "dog"]
    assert inherited_classes(old_names, MAP, label_map={}) == ["dog", "kitten"]
    assert inherited_classes(make(tmp_path / "new", "cat/a.jpg dog/b.jpg"), MAP) == ["cat", "dog"]


def test_labels_that_could_be_old_or_new_names_are_refused(tmp_path):
    root = make(tmp_path / "val", "1/a.jpg 2/b.jpg")
    with pytest.raises(UserError, match="the old names or the new ones"):
        inherited_classes(root, {"1": "0", "2": "1", "3": "2"})


def test_the_map_travels_with_a_run(run, tmp_path):
    """Its labels have dots, as the keys of a config do."""
    names = ["0.0", "0.33", "0.67", "-1"]
    run.config, run.runs.data = (
        "demo",
        write_photos(tmp_path / "data", names, 12, width=32, height=32),
    )
    key = 'dataloader.train.dataset.label_map={"0": ok, "0.33": bad, "0.67": bad, "-1": null}'
    short = ["train.max_iter=2", "dataloader.image_size=16", "dataloader.train.batch_size=8"]
    run.train(key, "dataloader.train.dataset.holdout=0.5", *short)
    assert run.checkpoint()["class_names"] == ["bad", "ok"]
    expected = {(row["path"], row["label"]) for row in read_rows(run.folder / "predictions.csv")}

    weights = run.folder / "model_final.pth"
    scored = run.sibling("scored").train("--eval-only", f"train.init_checkpoint={weights}")
    assert {(row["path"], row["label"]) for row in scored.predictions} == expected
    succeeds("calibrate", weights, run.runs.data, "--output", tmp_path / "calibrated.pth")

    saved = ["train", "--config-file", run.folder / "config.yaml", "--resume", "train.max_iter=3"]
    changed = key.replace('"0.33": bad', '"0.33": ok')
    assert "differs in dataloader.train.dataset.label_map" in refused(*saved, changed)
    assert "at iteration 2" in succeeds(*saved)


def test_rows_with_a_blank_label_are_counted_and_left_out(tmp_path):
    root = table(tmp_path, ["cat", "", "dog", " ", "cat", "dog"])
    assert [name for name, _, _ in contents(read(root))] == ["00.jpg", "02.jpg", "04.jpg", "05.jpg"]
    assert "have no label are left out: 2 (line 3, 5)" in notices(root)


def test_blank_cells_among_several_labels(tmp_path):
    separated = table(tmp_path / "separated", ["a;b", "a", "", "b"] * 2)
    assert labels(separated, "label_separator=';'") == ["a+b", "a", "", "b"] * 2
    assert (
        labels(separated, """label_separator=';' label_map='{"": null}'""") == ["a+b", "a", "b"] * 2
    )
    lists = table(tmp_path / "lists", ["['a']", "[]", "", "['b']"] * 2)
    assert labels(lists) == ["a", "", "b"] * 2
    assert labels(lists, """label_map='{"": "[]"}'""") == ["a", "", "", "b"] * 2
    assert labels(table(tmp_path / "columns", ["1,1", "0,0", ",", "0,1"], "a,b")) == [
        "a+b",
        "",
        "b",
    ]


def test_a_table_with_only_blank_labels_is_refused(tmp_path):
    with pytest.raises(UserError, match="names 3 images, but their labels are all blank"):
        read(table(tmp_path, ["", "", ""]), "label_column=label")


def test_an_image_on_two_rows(tmp_path):
    rows = "path,label\na.jpg,cat\nb.jpg,dog\na.jpg,kitten\nc.jpg,dog\n"
    root = make(tmp_path, "a.jpg b.jpg c.jpg", labels_csv=rows)
    with pytest.raises(Ambiguous, match=r"line 4: a\.jpg is labelled 'kitten'") as refusal:
        read(root)
    assert refusal.value.choices == [{"multi_label": True}, {"multi_label": False}]
    assert labels(root, "multi_label=true") == ["cat+kitten", "dog", "dog"]
    assert labels(root, "multi_label=false") == ["cat", "kitten", "dog", "dog"]
    assert labels(root, "label_map={kitten:cat}") == ["cat", "dog", "dog"]
    assert labels(root, "label_map={kitten:null}") == ["cat", "dog", "dog"]


def test_a_repeated_or_blank_second_row_changes_nothing(tmp_path):
    rows = "path,label\na.jpg,cat\nb.jpg,dog\na.jpg,cat\nb.jpg,\n"
    assert labels(make(tmp_path, "a.jpg b.jpg", labels_csv=rows)) == ["cat", "dog"]
