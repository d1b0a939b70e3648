"""`auto` and `suggest` keep their tensors on the right device."""

import pytest

import classifiers
from tests.auto.conftest import brief, networks  # noqa: F401
from tests.labelling.colours import fill_in, write_colours
from tests.standin import NAME

pytestmark = pytest.mark.standin


def test_from_unlabelled_images_to_a_model(networks, brief, tmp_path):  # noqa: F811
    photos, labels = write_colours(tmp_path / "photos", (12, 12, 12)), tmp_path / "labels"
    options = {"count": 15, "network": networks[1], "device": NAME}
    fill_in(classifiers.suggest(photos, output=labels / "1.csv", **options))
    second = classifiers.suggest(photos, labels, output=labels / "2.csv", **options)
    assert all(second.suggestions) and second.scores
    fill_in(second)
    keys = {"train.device": NAME, "dataloader.image_size": 32}
    run = classifiers.auto(labels, 30, output_dir=tmp_path / "a", overrides=keys, networks=networks)
    assert run.metrics["num_images"] == 30 and run.metrics["accuracy"] > 0.7
