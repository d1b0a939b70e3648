"""Which of the training dataset's options a validation root of another form inherits."""

import pytest
from detectron2.config import LazyCall

from classifiers.checkpoint import DatasetRecord
from classifiers.data import ImageDataset
from classifiers.data.inherit_options import inherit_read_options, whole
from classifiers.data.packing.write import pack_dataset
from classifiers.utils.errors import UserError
from tests.helpers import encode, photo, write

COLUMNS = {"label_column": "kind", "group_column": "patient"}
PATTERN = {"label_pattern": r"([ab])_\d"}


def write_root(root, form, header="path,label,kind,patient"):
    """Four images, whose classes are x and y by `label`, cat and dog by folder, or else a and b."""
    rows = [header]
    for n in range(4):
        folder = "images" if form == "table" else ("cat", "dog")[n // 2]
        path = f"{folder}/{'ab'[n % 2] + '_' if form == 'named' else ''}{n}.jpg"
        write(root / path, encode(photo(24, 24, n)))
        cells = [path, "xy"[n // 2], "ab"[n % 2], f"p{n}"]
        rows.append(",".join(cells[: header.count(",") + 1]))
    if form == "table":
        write(root / "labels.csv", "\n".join(rows))
    return root


def inherit(root, train_keys, **test_keys):
    """Returns the inherited options, and the classes that the root has with them."""
    train = LazyCall(ImageDataset)(root=str(root.parent / "elsewhere"), **train_keys)
    test = LazyCall(ImageDataset)(root=str(root), **test_keys)
    inherit_read_options(test, train, DatasetRecord())
    inherited = [key for key, value in train_keys.items() if test.get(key) == value]
    return inherited, whole(test).classes


@pytest.mark.parametrize(
    ("form", "keys", "inherited", "classes"),
    [
        ("table", COLUMNS, ["label_column", "group_column"], ["a", "b"]),
        ("table", COLUMNS | {"split_column": "part"}, ["label_column"], ["a", "b"]),
        ("table", PATTERN, [], ["x", "y"]),
        ("folders", COLUMNS, [], ["cat", "dog"]),
        ("folders", {"layout": "table"}, [], ["cat", "dog"]),
        ("folders", {"layout": "leaf_folders"}, ["layout"], ["cat", "dog"]),
        ("folders", PATTERN, [], ["cat", "dog"]),
        ("named", PATTERN, ["label_pattern"], ["a", "b"]),
    ],
)
def test_a_root_inherits_the_options_that_apply_to_it(tmp_path, form, keys, inherited, classes):
    assert inherit(write_root(tmp_path / "val", form), keys) == (inherited, classes)


def test_a_pack_keeps_its_labels(tmp_path):
    pack_dataset(str(write_root(tmp_path / "val", "table")), str(tmp_path / "pack"))
    assert inherit(tmp_path / "pack", COLUMNS) == ([], ["x", "y"])


def test_another_label_column_is_never_guessed(tmp_path):
    root = write_root(tmp_path / "val", "table", header="path,label")
    with pytest.raises(UserError, match=r"dataloader\.test\.dataset\.label_column"):
        inherit(root, COLUMNS)
    assert inherit(root, COLUMNS, label_column="label") == ([], ["x", "y"])
