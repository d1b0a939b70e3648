"""A known table, written in many ways, reads back as it was."""

import csv
import io
import json
import random

import pytest

from tests.data.reading import contents, make, read
from tests.helpers import write

VOCABULARIES = [
    ["cat", "dog", "eel"],
    ["golden retriever", "golden doodle", "great golden dane", "pug"],
    ["golden retriever", "golden doodle"],
    ["bullet train", "steam train"],
    ["bullet train", "blood test", "car"],
    ["1", "1,000", "5", "5,000"],
    ["0", "1", "2", "10"],
    ["007", "7", "1.5"],
    ["crème brûlée", "açaí", "it's", "no"],
    ["train", "bus", "dev"],
]
HEADERS = [("path", "label"), ("id", "breed"), ("File Name", "Class"), ("Filenames", "labels")]
SPLIT_FORMS = {
    "split": ("train", "val"),
    "Set": ("Training", "dev"),
    "is_train": ("1", "0"),
    "is_valid": ("False", "True"),
}
TITLES = ["", "", "My dog list\n", "My dog list\n\n", "# made by hand\n", "Pets, May 2024\n"]


def known_table(rng, form):
    """(path, split, labels) of each image, and whether it has a column of splits."""
    words, has_splits = rng.choice(VOCABULARIES), rng.random() < 0.5
    stem = rng.choice(["im/{}", "im/photo_{}", "{}", "im/n01_{}"])
    images = []
    for n in range(rng.randint(2, 4) * len(words) * 2):
        own = {words[n // 2 % len(words)]}
        if form != "one" and (n < 2 or rng.random() < 0.3):
            own = set(rng.sample(words, rng.choice([2] if n < 2 else [0, 1, 2])))
        split = "val" if has_splits and n % 2 else "train"
        images.append((stem.format(100 + n) + ".jpg", split, sorted(own)))
    rng.shuffle(images)
    return images, words, has_splits


def write_table(rng, form):
    """The images, the table's bytes, and the keys that it needs."""
    images, words, has_splits = known_table(rng, form)
    separator = rng.choice(",;\t|  " if form == "one" else ",;\t|")
    has_suffix = rng.random() < 0.6
    has_header = form != "one" or not has_suffix or rng.random() < 0.7
    path_title, label_title = rng.choice(HEADERS[:2] if separator == " " else HEADERS)
    columns = {path_title: [name if has_suffix else name[:-4] for name, _, _ in images]}
    keys = ""
    if form == "flags":
        no, yes = rng.choice([("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE")])
        columns |= {w: [yes if w in own else no for _, _, own in images] for w in words}
        keys = "split_column=false" if "train" in words and not has_splits else ""
    elif form == "lists":
        columns[label_title] = list(map(rng.choice([repr, json.dumps]), (i[2] for i in images)))
    else:
        between = rng.choice([";", "|", " ; "])
        columns[label_title] = [between.join(own) for _, _, own in images]
        keys = f"label_separator='{between.strip()}'" if form == "joined" else ""
    if has_splits:
        title = rng.choice(list(SPLIT_FORMS) if has_header else ["split"])
        columns[title] = [SPLIT_FORMS[title][split == "val"] for _, split, _ in images]
    if has_header and separator != " " and rng.random() < 0.4:
        columns["notes"] = [f"seen on day {n}" for n in range(len(images))]
    order = list(columns)
    if has_header and separator != " " and rng.random() < 0.3:
        rng.shuffle(order)
    rows = [list(row) for row in zip(*(columns[title] for title in order))]

    style = rng.choice(["plain", "plain", "quoted", "R" if has_header else "plain"])
    if style == "R":
        rows = [[str(n), *row] for n, row in enumerate(rows, 1)]
    rows = [order, *rows] if has_header else rows
    if separator == " " and style == "plain":
        gap, mark = rng.choice([" ", "   "]), rng.choice(["", "# "]) if has_header else ""
        text = mark + "".join(gap.join(row) + "\n" for row in rows)
    else:
        quoting = csv.QUOTE_MINIMAL if style == "plain" else csv.QUOTE_ALL
        writer = csv.writer(
            stream := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n"
        )
        writer.writerows(rows)
        text = stream.getvalue()
    text = (rng.choice(TITLES) + text).replace("\n", rng.choice(["\n", "\r\n"]))
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    if encoding == "cp1252" and not text.isascii():
        keys += " encoding=cp1252"
    return images, text.encode(encoding), keys


@pytest.mark.parametrize("form", ["one", "joined", "lists", "flags"])
def test_a_known_table_reads_back(tmp_path, form):
    for seed in range(150 if form == "one" else 50):
        images, data, keys = write_table(random.Random(seed), form)
        root = make(tmp_path / str(seed), [name for name, _, _ in images])
        write(root / "labels.txt", data)
        assert contents(read(root, keys)) == sorted(images), data
