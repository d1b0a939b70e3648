"""COCO-style files and Label Studio's JSON exports."""

import json

import pytest

from classifiers.utils.errors import UserError
from tests.data.reading import contents, labels, make, notices, read

FILES = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
CATEGORIES = [
    {"id": 7, "name": "Felis catus", "family": "Felidae"},
    {"id": 0, "name": "Canis lupus", "family": "Canidae"},
    {"id": 3, "name": "Lynx lynx", "family": "Felidae"},
]
CAT, WOLF, LYNX = (category["name"] for category in CATEGORIES)


def coco(category_ids, files=FILES, categories=CATEGORIES, **fields):
    """The annotations are in reverse order, and no id is a position."""
    images = [{"id": 90 - n, "file_name": f, "latitude": float("nan")} for n, f in enumerate(files)]
    annotations = [
        {"id": n, "image_id": image["id"], "category_id": category, **fields}
        for n, (image, own) in enumerate(zip(images, category_ids))
        for category in own
    ]
    document = {"images": images, "annotations": annotations[::-1], "categories": categories}
    return json.dumps(document)


def test_coco_gives_the_names_of_categories_or_another_field(tmp_path):
    root = make(tmp_path, FILES, annotations_json=coco([[7], [0], [3], [0]]))
    assert labels(root) == labels(root, "label_column=name") == [CAT, WOLF, LYNX, WOLF]
    assert labels(root, "label_column=family") == ["Felidae", "Canidae", "Felidae", "Canidae"]


def test_inaturalist_has_a_file_for_each_split_and_no_test_labels(tmp_path):
    train = [f"train_val2019/{path}.jpg" for path in ("Cats/7/a", "Dogs/0/b", "Cats/3/c")]
    val, test = ["train_val2019/Cats/7/d.jpg"], ["test2019/e.jpg"]
    tables = {
        "train2019_json": coco([[7], [0], [3]], train),
        "val2019_json": coco([[7]], val),
        "test2019_json": coco([], test),
    }
    assert contents(read(make(tmp_path, train + val + test, **tables))) == sorted(
        [(path, "train", [name]) for path, name in zip(train, [CAT, WOLF, LYNX])]
        + [(val[0], "val", [CAT])]
    )


def test_coco_with_several_annotations_or_none(tmp_path):
    root = make(tmp_path, FILES, annotations_json=coco([[7, 0], [0, 0], [], [3]]))
    assert labels(root) == [f"{WOLF}+{CAT}", WOLF, LYNX]


def test_categories_with_one_name_stay_apart(tmp_path):
    categories = [{"id": 1, "name": "Morus"}, {"id": 2, "name": "Morus"}]
    root = make(tmp_path, FILES, annotations_json=coco([[1], [2], [1], [2]], FILES, categories))
    assert labels(root) == ["Morus (1)", "Morus (2)"] * 2


def test_boxes_label_whole_images_only_by_a_key(tmp_path):
    root = make(tmp_path, FILES, labels_json=coco([[7, 0], [0], [], [3]], bbox=[0, 0, 1, 1]))
    with pytest.raises(UserError, match=r"(?s)labels boxes.*multi_label=true") as error:
        read(root)
    assert "multi_label=false" not in str(error.value)
    assert labels(root, "multi_label=true") == [f"{WOLF}+{CAT}", WOLF, "", LYNX]
    with pytest.raises(UserError, match="several labels"):
        read(root, "multi_label=false")
    make(tmp_path, [], labels_json=coco([[7, 7], [0], [], [3]], bbox=[0, 0, 1, 1]))
    assert labels(root, "multi_label=false") == [CAT, WOLF, LYNX]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"category_id": 3', '"category_id": 4', "no category has that id"),
        ('"image_id": 90', '"image_id": 1', "no image has that id"),
        ('"id": 89', '"id": 90', "several images the same id"),
        ("category_id", "caption", "no annotations with a category_id"),
    ],
)
def test_a_faulty_coco_file_is_refused(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        read(make(tmp_path, FILES, labels_json=coco([[7], [0], [3], [0]]).replace(old, new)))


def answer(*choices, question="choice", **fields):
    result = {"from_name": question, "type": "choices", "value": {"choices": choices}}
    return {"result": [result], **fields}


def export(root, *annotations):
    tasks = [
        {
            "id": n,
            "annotations": own,
            "predictions": [answer("guess")],
            "data": {"image": f"/data/upload/3/0a1b2c3{n}-{file}"},
        }
        for n, (file, own) in enumerate(zip(FILES, annotations))
    ]
    return make(root, FILES, **{"project-3-at-2024-05-01_json": json.dumps(tasks)})


def test_label_studio_leaves_out_predictions_and_skipped_tasks(tmp_path):
    skipped = answer("dog", was_cancelled=True)
    root = export(tmp_path, [answer("cat"), skipped], [answer("dog")], [], [skipped])
    assert contents(read(root)) == [("a.jpg", "train", ["cat"]), ("b.jpg", "train", ["dog"])]


def test_label_studio_with_several_choices(tmp_path):
    root = export(tmp_path, [answer("cat", "dog")], [answer("dog")], [{"result": []}], [])
    assert labels(root) == ["cat+dog", "dog", ""]


def test_annotations_that_disagree_give_no_label_without_a_ground_truth(tmp_path):
    cat, dog = answer("cat"), answer("dog")
    root = export(tmp_path, [cat, cat], [cat, dog], [cat, dog | {"ground_truth": True}], [dog])
    assert labels(root) == ["cat", "dog", "dog"]
    assert "disagree give no label, in 1 of 4 tasks" in notices(root)


@pytest.mark.parametrize("first", ["animal", "label"])
def test_of_several_questions_a_key_chooses_one(tmp_path, first):
    def both(animal, light):
        answers = answer(animal, question=first), answer(light, question="light")
        return [{"result": [each["result"][0] for each in answers]}]

    pairs = ("cat", "day"), ("dog", "day"), ("cat", "night"), ("dog", "night")
    root = export(tmp_path, *(both(*pair) for pair in pairs))
    if first == "animal":
        with pytest.raises(UserError, match=r"(?s)label_column=animal.*label_column=light"):
            read(root)
    assert labels(root, f"label_column={first}") == ["cat", "dog", "cat", "dog"]
    assert labels(root, "label_column=light") == ["day", "day", "night", "night"]


def test_label_studio_with_boxes(tmp_path):
    def boxes(*names):
        values = ({"x": 1, "y": 2, "rectanglelabels": [name]} for name in names)
        return [{"result": [{"from_name": "label", "value": value} for value in values]}]

    root = export(tmp_path, boxes("cat", "dog"), boxes("dog"), boxes(), boxes("cat", "cat"))
    with pytest.raises(UserError, match="labels boxes"):
        read(root)
    assert labels(root, "multi_label=true") == ["cat+dog", "dog", "", "cat"]


def test_json_min(tmp_path):
    choices = ["cat", {"choices": ["cat", "dog"]}, "dog", None]
    records = [
        {"image": f"/data/local-files/?d=pets/{file}", "id": n}
        | ({"choice": choice} if choice else {})
        | {"annotator": 1, "annotation_id": n, "lead_time": 1.5}
        for n, (file, choice) in enumerate(zip(FILES, choices))
    ]
    root = make(tmp_path, FILES, export_json=json.dumps(records))
    assert labels(root) == ["cat", "cat+dog", "dog"]
