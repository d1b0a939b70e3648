import csv

import numpy as np
import pytest
from PIL import Image

from classifiers.auto import planning
from tests.helpers import encode, write, write_hf_model


@pytest.fixture(scope="session")
def networks(tmp_path_factory):
    """Two tiny "pretrained" networks. The first has one feature, and so is far weaker."""
    folder = tmp_path_factory.mktemp("networks")
    weak = write_hf_model(
        folder / "weak",
        "resnet",
        embedding_size=1,
        hidden_sizes=[4],
        depths=[1],
        layer_type="basic",
    )
    return [weak, write_hf_model(folder / "strong", "dinov2", hidden_size=32)]


@pytest.fixture
def brief(monkeypatch):
    """The minutes in these tests are ample, so the length of a run is set by these limits."""
    monkeypatch.setattr(planning, "_MAX_EPOCHS", 4)
    monkeypatch.setattr(planning, "_MIN_STEPS", 4)
    monkeypatch.setattr("classifiers.tasks.linear_heads._PENALTIES", (3,))
    monkeypatch.setattr("classifiers.inference.speed._SECONDS", 0)


def write_patches(root, count, seed=0):
    """Noisy patches of colour, with a table of each kind of label."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        colour = rng.uniform(40, 215, 3)
        pixels = (colour + rng.normal(0, 20, (32, 32, 3))).clip(0, 255).astype(np.uint8)
        write(root / f"images/{seed}-{number}.png", encode(Image.fromarray(pixels), "PNG"))
        strongest = ["red", "green", "blue"][colour.argmax()]
        rows.append(
            [
                f"images/{seed}-{number}.png",
                strongest,
                *(colour[:2] > 128).astype(int),
                round(colour[2], 2),
            ]
        )
    with open(root / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([["path", "hue", "has_red", "has_green", "blueness"], *rows])
    return root


TASK_KEYS = {
    "single_label": ["label_column=hue"],
    "multi_label": ["label_column=[has_red,has_green]"],
    "regression": ["number_column=blueness"],
    "multi_output": ["label_column=[hue,has_red]", "number_column=blueness"],
}
