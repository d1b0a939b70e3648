"""Full-size inputs that a command must refuse or read within 2 GB and 20 CPU seconds."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import encode, photo, write

SLOW_PATTERN = r"^((?:[a-z]+_?)+)-\d"


def one_line_in_a_zip(folder):
    return _zip_of(folder, "labels.csv", b"", b"a,b" * 1_000_000, 300)


def many_lines_in_a_zip(folder):
    return _zip_of(folder, "labels.csv", b"path,label\n", b"a.jpg,cat\n" * 300_000, 300)


def zeros_posing_as_an_image(folder):
    return _zip_of(folder, "cat/huge.png", encode(photo(), "PNG"), bytes(3_000_000), 300)


def _zip_of(folder, name, start, block, count):
    with zipfile.ZipFile(folder / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("dog/a.jpg", encode(photo()))
        with archive.open(name, "w") as member:
            member.write(start)
            for _ in range(count):
                member.write(block)
    return [folder / "data.zip"]


def tiny_rows(folder):
    return _table_of(folder, b"a,b\n" * 25_000_000)


def repeated_short_rows(folder):
    return _table_of(folder, b"a.jpg,cat\nb.jpg,dog\n" * 5_000_000)


def short_rows_of_missing_images(folder):
    return _table_of(folder, b"".join(b"%07d.jpg,a\n" % n for n in range(7_200_000)))


def a_class_for_each_row(folder):
    return _table_of(folder, b"".join(b"a.jpg,%07d\n" % n for n in range(7_200_000)))


def _table_of(folder, rows):
    write(folder / "a.jpg", encode(photo(seed=1)))
    write(folder / "b.jpg", encode(photo(seed=2)))
    write(folder / "labels.csv", b"path,label\n" + rows)
    return [folder]


def repeated_parquet_cells(folder, size=50_000_000, count=32):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cells = pa.DictionaryArray.from_arrays([0] * count, pa.array([bytes(size)]))
    table = pa.table({"image": cells, "label": ["a", "b"] * (count // 2)})
    pq.write_table(table, folder / "train.parquet", compression="zstd", store_schema=False)
    return [folder / "train.parquet"]


def nested_folders(folder, depth=1100):
    for level in range(1, depth + 1):
        os.mkdir(f"{folder}{'/d' * level}")
    write(folder / ("d/" * depth) / "a.jpg", encode(photo()))
    return [folder]


def remove_nested_folders(folder):
    """They are too deep for `shutil.rmtree`, with which pytest tidies up."""
    subprocess.run(["rm", "-rf", folder / "d"], check=True)


def nested_folders_in_a_zip(folder, depth=1100):
    with zipfile.ZipFile(folder / "data.zip", "w") as archive:
        archive.writestr("d/" * depth + "a.jpg", encode(photo()))
    return [folder / "data.zip"]


def backtracking_pattern(folder, pattern=SLOW_PATTERN):
    write(folder / f"{'a' * 44}.jpg", encode(photo()))
    return [folder, f"label_pattern={pattern}"]


def endless_pattern(folder):
    return backtracking_pattern(folder, r"^((?:a|aa|a?a)+)+-\d|^((a|a)+)x")


# Each input, with what `check` says of it.
INPUTS = {
    one_line_in_a_zip: "more than 1,000,000 characters",
    many_lines_in_a_zip: "more than 20,000,000 lines",
    zeros_posing_as_an_image: "it would inflate",
    tiny_rows: "more than 20,000,000 lines",
    repeated_short_rows: "9,999,998 lines that repeat earlier ones",
    short_rows_of_missing_images: "there is no image",
    a_class_for_each_row: "more than 1,000,000 classes",
    repeated_parquet_cells: "expands too far",
    nested_folders: "nested more than 100 deep",
    nested_folders_in_a_zip: "nested more than 100 deep",
    backtracking_pattern: "finds no label",
    endless_pattern: "takes too long",
}

_CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2_000_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from classifiers.cli import main
sys.exit(main(sys.argv[1:]))
"""


def run_capped(*arguments):
    """A command's result in a process that the system holds to the cap."""
    command = [sys.executable, "-c", _CAPPED, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
