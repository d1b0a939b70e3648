"""A folder without labels, in which a file's name starts with the colour of its image."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import encode, photo, read_rows, write, write_hf_model

COLOURS = {"red": (170, 0, 0), "green": (0, 170, 0), "blue": (0, 0, 170)}


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return write_hf_model(tmp_path_factory.mktemp("network"), "resnet")


def write_colours(folder, counts=(20, 12, 4)):
    for number, ((name, colour), count) in enumerate(zip(COLOURS.items(), counts)):
        for index in range(count):
            pixels = np.asarray(photo(64, 64, 100 * number + index)) // 3 + np.uint8(colour)
            write(folder / f"{name} {index}.png", encode(Image.fromarray(pixels), "PNG"))
    return folder


def colour_of(path):
    return Path(path).name.split()[0]


def fill_in(table, label=colour_of):
    """Labels a round as someone would in a spreadsheet."""
    rows = [row | {"label": label(row["path"])} for row in read_rows(table)]
    with open(table, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
