import contextlib
import itertools
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from classifiers.data import ImageDataset
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.tables.formats.registry import open_table
from classifiers.data.tables.table import parse_table
from classifiers.utils.errors import UserError
from tests.helpers import write

CLEAN = "path,label,split\nim/a.jpg,cat,train\nim/b b.jpg,big dog,train\nim/é.jpg,cat,val\n"
EXPECTED = {"train": [("b b.jpg", "big dog"), ("a.jpg", "cat")], "val": [("é.jpg", "cat")]}
ROWS = CLEAN.partition("\n")[2]


@pytest.fixture
def table(tmp_path):
    for name in ("a", "b b", "é"):
        write(tmp_path / f"im/{name}.jpg", b"")

    def read(content):
        write(tmp_path / "labels.csv", content)
        parts = {split: ImageDataset(tmp_path, split) for split in EXPECTED}
        return {
            split: [
                (part.path(i).split("/")[-1], part.classes[n]) for i, n in enumerate(part.labels)
            ]
            for split, part in parts.items()
        }

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        ROWS,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " ", ", ")),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n", "\n,,\n\n", "  \n")),
        "Pets, May 2024\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# made by hand\n" + CLEAN + "Total,3,\n",
        "File_Name,Class,SET\n" + ROWS,
        "Datei,Klasse,Teil\n" + ROWS,
        CLEAN + CLEAN,
        CLEAN.replace("/", "\\"),
        CLEAN.replace("im/", "./im/"),
        CLEAN.replace("im/", ""),
        CLEAN.replace(".jpg", ""),
        CLEAN.replace("val", "Validation"),
        CLEAN.replace("val", "dev"),
        CLEAN.replace("split", "is_train").replace(",train", ",1").replace(",val", ",0"),
        CLEAN.replace("split", "is_valid").replace(",train", ",False").replace(",val", ",True"),
        CLEAN.replace("big dog", '"big dog"'),
        CLEAN + "im/._a.jpg,cat,train\n",
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_variants_give_the_clean_result(table, content):
    assert table(content) == EXPECTED


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "no rows"),
        ("path,label\n", "no rows"),
        (CLEAN.replace("cat", "c\0t"), "is not text"),
        ("path\nim/a.jpg\n", "has no labels"),
        ("path,split\nim/a.jpg,train\nim/é.jpg,val\n", "has no labels"),
        ("im/a.jpg,cat,red\nim/b b.jpg,dog,blue\n", "several columns"),
        (CLEAN.replace("cat,val", "Cat,val"), "'cat' in line 2 and 'Cat' in line 4"),
        (CLEAN.replace("val", "later"), "line 4: the split is 'later'"),
        (CLEAN.replace("cat,val", "cat,"), "line 4: the split is ''"),
        (CLEAN.replace(".jpg", "x.jpg"), "line 2: there is no image 'im/ax.jpg'"),
        (CLEAN.replace("big dog", "dog, big"), "line 3 has more cells"),
        ("path,label\n" + ROWS, "line 2 has more cells"),
        (
            "file,class,category\nim/a.jpg,cat,pet\nim/b b.jpg,dog,pet\n",
            "group the images differently",
        ),
    ],
)
def test_what_is_ambiguous_is_named(table, content, message):
    with pytest.raises(UserError) as error:
        table(content)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_short_tables_keep_every_letter(tmp_path, encoding):
    """Too short for statistics to tell the encoding, and some begin as a BMP or an MP3 does."""
    labels = ["cat", "café", "Größe", "açaí", "ÉTÉ", "œuf", "5€", "it’s", "20°C", "©me"]
    labels += ["猫", "玫瑰", "кот", "قطة", "고양이", "żółw", "🐱"]
    paths = ["{n}.jpg", "{label}/{n}.jpg", "BMW/{n}.jpg", "ID3{n}.png", "n01440764_1002{n}.JPEG"]
    for label, path, count, header, end in itertools.product(
        labels, paths, (1, 2, 9), ([], [("path", "label")]), ("", "\r\n")
    ):
        rows = [(path.format(n=n, label=label), label) for n in range(count)]
        text = "\r\n".join(map(",".join, header + rows)) + end
        file, options = str(write(tmp_path / "labels.csv", text.encode(encoding))), ReadOptions()
        if encoding in ("utf-16-le", "utf-16-be") and ord(text[0]) > 255:  # nothing marks it
            with pytest.raises(UserError, match="holds NUL bytes"):
                open_table(FolderStorage(), file, options)
            options = ReadOptions(encoding=encoding)
        found = parse_table(open_table(FolderStorage(), file, options), options)
        assert [(row.path, row.label) for row in found.rows] == rows


@pytest.mark.parametrize("three", ["3.0", "3.0E+00", "３"])
def test_numbers_keep_their_identity(table, three):
    numbered = (
        CLEAN.replace("cat,train", f"{three},train").replace("cat", "3").replace("big dog", "03")
    )
    assert table(numbered)["train"] == [("b b.jpg", "03"), ("a.jpg", "3")]


PIECES = [
    *"\n\r,;\t \"'\\/#\0.",
    "..",
    "path",
    "label",
    "split",
    "train",
    "im/a.jpg",
    "é",
    "1",
    "x" * 300,
]


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(0, 90), st.integers(0, 20), st.sampled_from(PIECES)))
    | st.binary()
)
def test_fuzzed_tables_are_read_or_refused(table, edits):
    content = edits if isinstance(edits, bytes) else CLEAN
    for at, length, piece in () if isinstance(edits, bytes) else edits:
        content = content[:at] + piece + content[at + length :]
    with contextlib.suppress(UserError):
        for name, label in table(content)["train"]:
            assert name and label
            if isinstance(content, str):  # nothing is invented
                assert set(label) <= set(content) and "\n" not in label
