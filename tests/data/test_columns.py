"""What a table's columns and cells mean: read rightly, or refused with the keys that settle it."""

import csv
import io
import itertools
import json

import pytest

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.read_options import format_keys
from classifiers.data.tables.separators import Verdict, find_separator
from classifiers.utils.errors import UserError
from tests.data.reading import contents, labels, make, read


def dataset(root, header, *rows):
    """A table with a path before each row's cells. A row is CSV text, or a list of cells."""
    names = [f"im/{number:02}.jpg" for number in range(len(rows))]
    stream = io.StringIO()
    stream.write(header and f"{header}\n")
    csv.writer(stream).writerows(
        [name, *(row.split(",") if isinstance(row, str) else row)] for name, row in zip(names, rows)
    )
    return make(root, names, labels_csv=stream.getvalue())


def readings(root, keys=""):
    """The labels under each choice of the refusal, by its keys."""
    refusal = pytest.raises(Ambiguous, read, root, keys).value
    offered = list(map(format_keys, refusal.choices))
    assert all(choice in str(refusal) for choice in offered)
    return {choice: labels(root, f"{keys} {choice}") for choice in offered}


@pytest.mark.parametrize(
    "header, rows, expected",
    [
        ("path,label", [["desert,trees"], ["desert"], ["trees"]], "desert+trees desert trees"),
        ("path,label", [["b; a"], ["a"], ["b"]], "a+b a b"),
        ("path,label", [["(1, 2)"], ["(1)"], ["(2)"], ["()"]], "1+2 1 2 "),
        ("path,tags", [["a"], ['{"choices": ["a", "b"]}'], [""], ["b"]], "a a+b b"),
        ("path,a,b", ["1,-1", "1,1", "-1,-1"], "a a+b "),
        ("path,a,b", ["1.0,-1.0", "-1.0,1.0", ","], "a b"),
        ("path,a,b", ["1,", "1,1", ",1", ","], "a a+b b"),
        ("path,a,b", ["1,0", "1,1", "NaN,NaN"], "a a+b"),
        ("path,a,b,notes", ["1,0,", "1,1,dark", "0,1,dark"], "a a+b b"),
        ("path,a,b,Reviewer comment", ["1,0,ok", "1,1,ok", "0,1,"], "a a+b b"),
        ("path,a,b,description", ["1,0,ok", "1,1,ok", "0,1,"], "a a+b b"),
        ("path,a,b,Bemerkung", ["1,0,", "1,1,zu dunkel", "0,1,"], "a a+b b"),
        ("path,coin,note", ["1,0", "1,1", "0,1"], "coin coin+note note"),
        ("path,bus,car,train", ["1,0,0", "0,1,0", "0,0,1"], "bus car train"),
        ("path,bus,car,train", ["1,1,0"] * 4 + ["0,1,1"], "bus+car " * 4 + "car+train"),
        ("path,bus,train,split", ["1,1,train", "0,1,val", "1,0,val"], "bus+train train bus"),
        ("path,a,b,train,test", ["1,1,1,0", "0,1,0,1", "1,0,1,0"], "a+b b a"),
        (
            "path,dx,dx_type,sex",
            ["nv,histo,male", "mel,histo,male", "nv,other,female"],
            "nv mel nv",
        ),
        ("path,label", ["-1", "1", "0"], "-1 1 0"),
        ("path,label", ["-1", "-2", "2"], "-1 -2 2"),
        ("path,label", ["-", "+", "-"], "- + -"),
    ],
)
def test_what_the_cells_settle(tmp_path, header, rows, expected):
    assert " ".join(labels(dataset(tmp_path, header, *rows))) == expected


@pytest.mark.parametrize(
    "header, rows, expected",
    [
        (
            "path,label",
            [["a|b"], ["c"], ["d"]],
            {"label_separator='|'": "a+b c d", "multi_label=false": "a|b c d"},
        ),
        (
            "path,label",
            [["a,b"], ["a"], ["b"], [""]],
            {
                """label_separator=',' label_map='{"": null}'""": "a+b a b",
                "label_separator=','": "a+b a b ",
            },
        ),
        (
            "path,tags",
            ["a", "a,b", "b"],
            {"label_separator=','": "a a+b b", "multi_label=false": "a a b"},
        ),
        ("path,label", ["a", "a,b", "b"], {"label_separator=','": "a a+b b"}),
        (
            "path,label,train",
            ["a,1", "b,1", "a,0"],
            {"split_column=train": "a b a", "split_column=false": "a b a"},
        ),
        (
            "path,a,b,train",
            ["1,0,1", "0,1,1", "1,0,0"],
            {"split_column=train": "a b a", "split_column=false": "a+train b+train a"},
        ),
        (
            "path,a,b",
            ["1,0", "-1,1", "0,1"],
            {
                """label_map='{"-1": null}'""": "a b b",
                """label_map='{"-1": "0"}'""": "a b b",
                """label_map='{"-1": "1"}'""": "a a+b b",
            },
        ),
        (
            "path,label",
            ["a", "NA", "b"],
            {"""label_map='{"NA": null}'""": "a b", """label_map='{"NA": "NA"}'""": "a NA b"},
        ),
        (
            "path,label",
            ["0", "-1", "2"],
            {"""label_map='{"-1": null}'""": "0 2", """label_map='{"-1": "-1"}'""": "0 -1 2"},
        ),
        (
            "path,label",
            ["a", "rose", "rose", "Rose"],
            {
                """label_map='{"Rose": "rose"}'""": "a rose rose rose",
                """label_map='{"rose": "rose", "Rose": "Rose"}'""": "a rose rose Rose",
            },
        ),
        (
            "path,label",
            ["1", "1.000", "5"],
            {
                """label_map='{"1.000": "1"}'""": "1 1 5",
                """label_map='{"1": "1", "1.000": "1.000"}'""": "1 1.000 5",
            },
        ),
        (
            "path,animal,light",
            ["cat,day", "dog,day", "cat,night"],
            {"label_column=animal": "cat dog cat", "label_column=light": "day day night"},
        ),
        (
            "path,fine,coarse",
            ["a,p", "b,q", "a,q"],
            {"label_column=fine": "a b a", "label_column=coarse": "p q q"},
        ),
    ],
)
def test_what_only_a_key_settles(tmp_path, header, rows, expected):
    found = readings(dataset(tmp_path, header, *rows))
    assert {keys: " ".join(own) for keys, own in found.items()} == expected


def test_a_column_titled_train_gives_the_split_only_when_it_is_named(tmp_path):
    root = dataset(tmp_path, "path,label,train", "a,1", "b,1", "a,0")
    for keys, last in [("split_column=train", "val"), ("split_column=false", "train")]:
        assert [split for _, split, _ in contents(read(root, keys))] == ["train", "train", last]


def test_full_width_letters_are_another_spelling(tmp_path):
    with pytest.raises(Ambiguous, match="may be one class or two"):
        read(dataset(tmp_path, "path,label", "cat", "ｃａｔ", "dog"))


def test_words_that_may_be_columns(tmp_path):
    text = "a.jpg  1.0  mono\nb.jpg  0.5  poly\nc.jpg  1.0  poly\n"
    found = readings(make(tmp_path, "a.jpg b.jpg c.jpg", labels_csv=text))
    assert found["label_column=1"] == ["1.0", "0.5", "1.0"]
    assert found["label_column=2"] == ["mono", "poly", "poly"]
    assert found["multi_label=false"] == ["1.0 mono", "0.5 poly", "1.0 poly"]


def test_a_last_word_that_may_be_the_split(tmp_path):
    text = "a.jpg toy train\nb.jpg steam train\n"
    assert readings(make(tmp_path, "a.jpg b.jpg", labels_txt=text)) == {
        "split_column=2": ["toy", "steam"],
        "split_column=false": ["toy train", "steam train"],
    }


def test_label_studios_csv(tmp_path):
    choices = ["cat", json.dumps({"choices": ["cat", "dog"]}), "dog", ""]
    stream = io.StringIO()
    stream.write("annotation_id,annotator,animal,created_at,id,image,lead_time,updated_at\n")
    for n, choice in enumerate(choices):
        time = f"2024-05-0{n + 1}T10:00:00Z"
        row = [n + 1, 1, choice, time, n + 7, f"im/{n}.jpg", 1.5 + n, time]
        csv.writer(stream).writerow(row)
    root = make(tmp_path, [f"im/{n}.jpg" for n in range(4)], export_csv=stream.getvalue())
    assert labels(root) == labels(root, "multi_label=true") == ["cat", "cat+dog", "dog"]
    assert labels(root, """label_map='{"": "[]"}'""") == ["cat", "cat+dog", "dog", ""]


def test_json_objects_never_become_classes(tmp_path):
    boxes = [[json.dumps([{"x": n, "rectanglelabels": ["cat"]}])] for n in range(3)]
    with pytest.raises(UserError, match="holds JSON objects"):
        read(dataset(tmp_path, "image,label", *boxes))


def test_celebas_attributes(tmp_path):
    text = "3\n5_o_Clock_Shadow Male Young \n1.jpg -1  1  1\n2.jpg  1  1 -1\n3.jpg -1 -1 -1\n"
    root = make(tmp_path, "img/1.jpg img/2.jpg img/3.jpg", list_attr_celeba_txt=text)
    assert labels(root) == ["Male+Young", "5_o_Clock_Shadow+Male", ""]
    assert labels(root, "label_column=Male") == ["1", "1", "-1"]


def test_chexperts_uncertain_and_blank_cells(tmp_path):
    root = dataset(
        tmp_path,
        "Path,Sex,Age,No Finding,Edema,Fracture",
        *("Female,68,1.0,,", "Male,41,,-1.0,1.0", "Male,41,,1.0,0.0", "Male,20,,0.0,1.0"),
    )
    found = readings(root)
    columns = "label_column='[No Finding,Edema,Fracture]'"
    for flag, second in [("null", "Fracture"), ('"0"', "Fracture"), ('"1"', "Edema+Fracture")]:
        keys = f"""{columns} label_map='{{"-1": {flag}}}'"""
        assert found[keys] == ["No Finding", second, "Edema", "Fracture"]
    assert labels(root, """label_column=Edema label_map='{"-1": null}'""") == ["1", "0"]
    assert not read(root, f"""{columns} label_map='{{"-1": 0, "": 0}}'""").targets


def test_a_total_does_not_make_signs_doubtful(tmp_path):
    text = "id,a,b\nx,1,-1\ny,1,1\nz,-1,-1\nw,1,1\nTotal,2,0\n"
    root = make(tmp_path, "x.jpg y.jpg z.jpg w.jpg", labels_csv=text)
    assert labels(root) == ["a+b", "a", "a+b", ""]


def product(*parts, between=" "):
    return [between.join(filter(None, words)) for words in itertools.product(*parts)]


@pytest.mark.parametrize(
    "cells, verdict",
    [
        (["Effusion|Mass", "Mass", "Effusion", "No Finding", "Hernia|Mass", "Hernia"], "SEVERAL"),
        (["sea, sunset", "sea", "sunset", "trees"], "SEVERAL"),
        (["16 0", "0", "7 1 2 0", "5", "25 2", "1 0", "2 0", "5 0"], "SEVERAL"),
        (
            ["cloudy", *product(["clear", "haze"], ["primary"], *(["", w] for w in "abc"))],
            "SEVERAL",
        ),
        (["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"], "ONE"),
        (["cat (small, black)", "cat (large, black)", "dog"], "ONE"),
        (["1,0", "2,0"], "ONE"),
        (["golden retriever", "golden doodle", "pug"], "ONE"),
        (["joker", *product(["ace", "two", "six", "ten", "jack"], ["of"], "abcd")], "ONE"),
        (["empty", *product(["black", "white"], ["king", "queen", "rook", "pawn"])], "ONE"),
        (["haze wood", "haze wood water", "clear wood", "farm clear wood", "cloudy"], "UNCLEAR"),
        (["apple", "pie", "juice", "apple pie", "apple juice"], "UNCLEAR"),
        (["Pepper,_bell_healthy", "Pepper,_bell_spotted", "Tomato_healthy"], "UNCLEAR"),
        (["soil", *product(["apple", "corn"], ["scab", "healthy"], between=", ")], "UNCLEAR"),
        (["animal|cat", "animal|dog", "plant|fern"], "UNCLEAR"),
        (["a;b", "b,c", "a", "b", "c"], "UNCLEAR"),
        (["0,5", "1,5", "1"], "UNCLEAR"),
    ],
)
def test_names_with_marks_are_told_from_several_labels(cells, verdict):
    assert find_separator(cells).verdict is Verdict[verdict]
