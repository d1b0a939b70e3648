"""A table of tiny images with a number, a class and a 0/1 column, some of which are unknown."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers import Runs, encode, read_rows, write

NET = ["model.model.options.width=8", "dataloader.image_size=16", "train.max_iter=60"]
NET += ["optimizer.lr=0.1", "train.eval_period=60"]
DATASET = "dataloader.train.dataset"


@pytest.fixture(scope="session")
def shades(tmp_path_factory):
    """Red gives the `weight`, green the `kind`, and blue the `spot`."""
    root, rng = tmp_path_factory.mktemp("shades"), np.random.default_rng(0)
    for split, count in (("train", 96), ("val", 60)):
        lines = ["file,weight,kind,spot"]
        for number in range(count):
            red, green, blue = rng.random(), rng.integers(3), rng.integers(2)
            pixels = rng.integers(0, 60, (16, 16, 3)) + [190 * red, 90 * green, 150 * blue]
            name = f"images/{split}{number}.png"
            write(root / name, encode(Image.fromarray(pixels.astype(np.uint8)), "PNG"))
            cells = [f"{5000 + 900 * red + rng.normal(0, 40):.1f}", "abc"[green], str(blue)]
            if number % 6 < 3:
                cells[number % 6] = ""
            lines.append(",".join([name, *cells]))
        write(root / f"{split}.csv", "\n".join(lines))
    return root


def train_on(root, folder, *keys):
    run = Runs(root, folder).new("run", "demo").train(*NET, *(f"{DATASET}.{key}" for key in keys))
    return run.folder / "model_final.pth"


def known_rows(root, column):
    """The validation images whose `column` is known, and its cells."""
    rows = [row for row in read_rows(root / "val.csv") if row[column]]
    return [str(root / row["file"]) for row in rows], [row[column] for row in rows]
