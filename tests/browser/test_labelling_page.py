from pathlib import Path

import pytest

import classifiers
from classifiers.data import ImageDataset
from tests.helpers import read_rows, succeeds
from tests.labelling.colours import colour_of, fill_in, network, write_colours  # noqa: F401

pytestmark = pytest.mark.browser
MARKUP = '</script><img src=x onerror="fail()">'


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def type_class(page, name):
    press(page, "n")
    page.keyboard.type(name)
    press(page, "Enter")


def shown_paths(page):
    return [figure.get_attribute("title") for figure in page.locator("figure").all()]


def save(page, file):
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == file.name
    download.value.save_as(file)


def labels_in(root, split="all", **keys):
    dataset = ImageDataset(root, split, **keys)
    return {
        dataset.path(n): [name for name, is_set in zip(dataset.classes, label) if is_set]
        if label.ndim
        else dataset.classes[label]
        for n, label in enumerate(dataset.labels)
    }


def test_two_rounds_and_then_several_labels(page, network, tmp_path):  # noqa: F811
    photos, labels = write_colours(tmp_path / "photos"), tmp_path / "labels"
    for file in list(photos.iterdir()):
        file.rename(file.with_stem(f'{file.stem} "é", <b>'))

    def suggest(number, **options):
        output = labels / f"round{number}.csv"
        return classifiers.suggest(photos, count=7, output=output, network=network, **options)

    fill_in(suggest(1))
    expected, second = labels_in(labels), suggest(2, labelled=labels)
    page.goto(second.page.as_uri())
    paths = shown_paths(page)
    assert Path(paths[0]).name in page.inner_text("figure")
    assert page.inner_text("figure b") == f"{colour_of(paths[0])}?"
    press(page, "Enter", "2", "u", "3", "s")
    type_class(page, MARKUP)
    page.reload()
    type_class(page, "+")
    assert "5 of 7" in page.inner_text("#progress") and MARKUP in page.inner_text("#classes")
    save(page, second.table)
    expected |= {paths[0]: colour_of(paths[0]), paths[1]: "red", paths[3]: MARKUP, paths[4]: "+"}
    assert labels_in(labels) == expected

    third = suggest(3, labelled=labels)
    assert paths[2] not in third.paths  # it was skipped
    page.goto(third.page.as_uri())
    paths = shown_paths(page)
    page.check("#multi")
    for name in ("RED", "+", "blue", "blue"):
        type_class(page, name)
    press(page, "Enter", "0", "s")
    save(page, third.table)
    expected = {path: [label] for path, label in expected.items()}
    assert labels_in(labels) == expected | {paths[0]: ["+", "red"], paths[1]: []}
    assert suggest(4, labelled=labels).metric == "micro F1"


def test_a_review_saves_corrections(page, trained, digits, tmp_path):
    succeeds("review", trained.folder, "--count", 5, "--output", tmp_path / "review.html")
    rows, expected = read_rows(trained.folder / "suspects.csv"), labels_in(digits, "val")
    page.goto((tmp_path / "review.html").as_uri())
    assert shown_paths(page) == [row["path"] for row in rows[:5]]
    other = str((int(rows[3]["label"]) + 1) % 10)
    press(page, "Enter", "s", "x")
    type_class(page, "eleven")
    assert "no class" in page.inner_text("#problem")
    page.fill("#name", other)
    press(page, "Enter")
    save(page, file := tmp_path / "corrections.csv")
    expected |= {rows[0]["path"]: rows[0]["prediction"], rows[3]["path"]: other}
    del expected[rows[2]["path"]]
    assert labels_in(digits, "val", corrections=file) == expected
