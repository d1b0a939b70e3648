"""Public datasets are read rightly, or refused with the keys that read them rightly."""

import pytest

from classifiers.utils.errors import UserError
from tests.data import public_datasets as datasets
from tests.data.reading import contents, open_with


def assert_reads_as(truth, root, keys=""):
    catalog = open_with(root, keys).catalog
    found = [(f"{catalog.base}/{path}", split, labels) for path, split, labels in contents(catalog)]
    assert found == sorted((f"{root}/{p}", split or "train", labels) for p, split, labels in truth)


def refusal(root):
    with pytest.raises(UserError) as raised:
        open_with(root)
    return str(raised.value)


def offers(root):
    """The keys of each reading that the refusal lists."""
    lines = refusal(root).splitlines()
    return [line.strip() for line in lines if line.startswith("  ") and line[2] != " "]


def offer_with(root, *words):
    (keys,) = (keys for keys in offers(root) if all(word in keys for word in words))
    return keys


@pytest.mark.parametrize("build", [datasets.cassava, datasets.isic2019, datasets.places365])
def test_read_without_a_key(build, tmp_path):
    assert_reads_as(build(tmp_path), tmp_path)


@pytest.mark.parametrize(
    "build, word",
    [
        (datasets.dtd, "class_folders"),
        (datasets.fairface, "label_column=age"),
        (datasets.gtsrb, "GT-final_test.csv"),
        (datasets.planet, "label_separator"),
    ],
)
def test_the_refusal_lists_the_right_reading(build, word, tmp_path):
    truth = build(tmp_path)
    assert_reads_as(truth, tmp_path, offer_with(tmp_path, word))


def test_aircraft_offers_each_level_of_labels_unmixed(tmp_path):
    truth = datasets.aircraft(tmp_path)
    levels = "variant", "family", "manufacturer"
    assert all(sum(level in keys for level in levels) <= 1 for keys in offers(tmp_path))
    assert_reads_as(truth, tmp_path, offer_with(tmp_path, "variant_train.txt"))


def test_deep_weeds_offers_each_fold_unmixed(tmp_path):
    truth = datasets.deep_weeds(tmp_path)
    for fold in range(5):
        keys = offer_with(tmp_path, *(f"{s}_subset{fold}" for s in ("train", "val", "test")))
        found = contents(open_with(tmp_path, keys).catalog)
        assert [(path, None, labels) for path, _, labels in found] == truth
    assert_reads_as(truth, tmp_path, "label_file=labels/labels.csv")


def test_flowers102_names_the_matlab_file(tmp_path):
    datasets.flowers102(tmp_path)
    assert "imagelabels.mat is a MATLAB file" in refusal(tmp_path)


def test_indoor67_offers_its_lists_of_splits(tmp_path):
    listed = [image for image in datasets.indoor67(tmp_path) if image[1]]
    assert_reads_as(listed, tmp_path, offer_with(tmp_path, "layout=table"))


def test_mura_offers_the_findings(tmp_path):
    root = tmp_path / "MURA-v1.1"
    assert_reads_as(datasets.mura(root), root, offer_with(root, "label_pattern"))


def test_rows_find_their_image_among_very_many_of_its_name(tmp_path):
    truth = [(f"scans/patient{n}/study/image1.png", None, [f"grade{n % 3}"]) for n in range(50)]
    rows = [f"/elsewhere/{path},{label}" for path, _, (label,) in truth]
    datasets.lines(tmp_path / "labels.csv", ["path,label", *rows])
    assert_reads_as(datasets.with_images(tmp_path, truth), tmp_path)
