"""A row of a table gets the image that it means, and never a namesake such as its mask."""

import pytest

from classifiers.utils.errors import UserError
from tests.data.reading import contents, make, open_with, read

IDS = "id,label\na,x\nb,y\n"


def found(root, keys=""):
    rows = contents(read(root, keys))
    return " ".join(f"{split}:{'+'.join(labels)}:{name}" for name, split, labels in rows)


def refusal(root, keys=""):
    with pytest.raises(UserError) as error:
        open_with(root, keys)
    return str(error.value)


def pets(root):
    kinds = {"Abyssinian": "1 1 1", "basset_hound": "2 2 1", "Bengal": "3 1 2"}
    rows = [f"{kind}_{n} {numbers}\n" for n in range(4) for kind, numbers in kinds.items()]
    ids = [row.split()[0] for row in rows]
    return make(
        root,
        [f"images/{id}.jpg" for id in ids] + [f"annotations/trimaps/{id}.png" for id in ids],
        annotations__list_txt="#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n"
        + "".join(rows),
        annotations__trainval_txt="".join(rows[:9]),
        annotations__test_txt="".join(rows[9:]),
    )


def test_oxford_pets_gives_the_photos(tmp_path):
    root = pets(tmp_path)
    message = refusal(root, "label_column=1")
    assert "annotations/trimaps/Abyssinian_0.png, images/Abyssinian_0.jpg" in message
    assert "image_folder=images" in message and "image_folder=annotations" not in message
    assert "image_folder=images" in refusal(root)
    rows = contents(read(root, "label_column=1 image_folder=images"))
    assert len(rows) == 12 and rows[0] == ("images/Abyssinian_0.jpg", "train", ["1"])
    assert [name for name, split, _ in rows if split == "test"] == [
        f"images/{kind}_3.jpg" for kind in ("Abyssinian", "Bengal", "basset_hound")
    ]


@pytest.mark.parametrize("path", ["annotations", "annotations/list.txt"])
def test_a_root_among_the_masks_does_not_take_them(tmp_path, path):
    root = pets(tmp_path) / path
    assert "image_folder=../images" in refusal(root, "label_column=1")
    rows = contents(read(root, "label_column=1 image_folder=../images"))
    assert len(rows) == 12 and all(name.endswith(".jpg") for name, _, _ in rows)


@pytest.mark.parametrize(
    "files, tables, key, expected",
    [
        ("a.jpg b.jpg a.png b.png", {}, "image_suffix=.jpg", "train:x:a.jpg train:y:b.jpg"),
        (
            "a.png b.png images/a.jpg images/b.jpg",
            {},
            "image_folder=images",
            "train:x:images/a.jpg train:y:images/b.jpg",
        ),
        (
            "a.jpg b.jpg masks/a.png masks/b.png",
            {},
            """image_folder='"."'""",
            "train:x:a.jpg train:y:b.jpg",
        ),
        (  # the photo of `c` is missing, and its mask must not stand in
            "im/a.jpg im/b.jpg im/masks/a.png im/masks/b.png im/masks/c.png",
            {"labels_csv": IDS + "c,y\n"},
            "image_folder=im",
            "train:y:c.jpg train:x:im/a.jpg train:y:im/b.jpg",
        ),
        (
            "images/a.png images/b.png labels/a.png labels/b.png",
            {"labels__all_csv": "file,label\na.png,x\nb.png,y\n"},
            "image_folder=images",
            "train:x:images/a.png train:y:images/b.png",
        ),
        (
            "part_1/a.jpg part_2/b.jpg copy_part_1/a.jpg",
            {},
            "image_folder='[part_1,part_2]'",
            "train:x:part_1/a.jpg train:y:part_2/b.jpg",
        ),
        (
            "train/im/a.jpg train/im/b.jpg train/masks/a.png train/masks/b.png "
            "val/im/a.jpg val/masks/a.png",
            {"train__labels_csv": IDS, "val__labels_csv": "id,label\na,y\n"},
            """image_folder='["train/im","val/im"]'""",
            "train:x:train/im/a.jpg train:y:train/im/b.jpg val:y:val/im/a.jpg",
        ),
    ],
)
def test_namesakes_need_a_key(tmp_path, files, tables, key, expected):
    root = make(tmp_path, files, **(tables or {"labels_csv": IDS}))
    assert key in refusal(root)
    assert found(root, key) == expected


def test_a_namesake_outside_the_sample_stops_too(tmp_path):
    text = "id,label\n" + "".join(f"n{n},{'xy'[n % 2]}\n" for n in range(200))
    root = make(tmp_path, [f"im/n{n}.jpg" for n in range(200)] + ["old/n100.jpg"], labels_csv=text)
    assert "'n100' could be im/n100.jpg, old/n100.jpg" in refusal(root)
    assert len(read(root, "image_folder=im")) == 200


@pytest.mark.parametrize(
    "cell, file",
    [
        ("/data/upload/3/8d2f0a1c-my_cat.jpg", "images/my_cat.jpg"),
        ("/data/upload/3/8d2f0a1c-my_cat_1.jpg", "images/my cat (1).jpg"),
        ("/data/upload/3/8d2f0a1c-my%20cat.jpg", "images/my cat.jpg"),
        ("/data/upload/8d2f0a1c-my_cat.jpg", "images/my_cat.jpg"),
        ("/data/upload/3/8d2f0a1c-my_cat.jpg", "images/8d2f0a1c-my_cat.jpg"),
        ("/data/local-files/?d=photos/my%20cat.jpg", "images/my cat.jpg"),
        ("https://example.com/photos/caf%C3%A9.jpg?expires=1", "images/café.jpg"),
        ("images/my%20cat.jpg", "images/my cat.jpg"),
        ("images/my%20cat.jpg", "images/my%20cat.jpg"),
    ],
)
def test_paths_as_a_web_tool_writes_them(tmp_path, cell, file):
    other = file.replace(".jpg", "2.jpg").replace(")2", "2)")
    text = f"image,label\n{cell},x\n{cell.replace('.jpg', '2.jpg')},y\n"
    rows = contents(read(make(tmp_path, [file, other], export_csv=text)))
    assert rows == [(file, "train", ["x"]), (other, "train", ["y"])]


def test_uploads_of_the_same_name_are_not_guessed(tmp_path):
    text = "image,label\n/data/upload/3/8d2f0a1c-a.jpg,x\n/data/upload/3/11aa22bb-a.jpg,y\n"
    assert "could be may/a.jpg, spring/a.jpg" in refusal(
        make(tmp_path, "may/a.jpg spring/a.jpg", labels_csv=text)
    )


def test_files_that_are_not_images_are_not_called_missing(tmp_path):
    root = make(tmp_path, "scans/a.npy scans/b.npy", labels_csv=IDS)
    assert "a.npy exists, but is not an image" in refusal(root)


def test_keys_that_name_nothing(tmp_path):
    root = make(tmp_path, "im/a.jpg im/b.jpg", labels_csv=IDS)
    assert "image_folder names img, which is no folder" in refusal(root, "image_folder=img")
    assert "Did you mean" in refusal(root, "label_file=label.csv")
