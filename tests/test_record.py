"""The record of what was written: a file is ours only if we wrote it there and it is unchanged."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from classifiers.outputs import RECORD_NAME, claim, claim_model, is_ours
from classifiers.utils.errors import UserError
from classifiers.utils.files import atomic_write, write_text
from tests.helpers import ROOT, write

PROGRAM = """
import os, signal, sys
from pathlib import Path
from classifiers.utils.files import atomic_write, write_text
from classifiers.outputs import claim
def output(path):
    return claim({path: "table"}, False)[path]
path = Path(sys.argv[1])
"""


def start(program, *arguments, **options):
    command = [sys.executable, "-c", PROGRAM + program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, **options)


def output(path, overwrite=False, kind="table"):
    return claim({path: kind}, overwrite)[path]


@pytest.fixture
def table(tmp_path):
    write_text(output(path := tmp_path / "out/a.csv"), "first")
    return path


def test_only_an_unchanged_file_of_the_same_kind_at_the_same_place_is_replaced(table):
    write_text(output(table), "again")
    with pytest.raises(UserError, match="did not write it"):
        output(table, kind="page")
    with pytest.raises(UserError, match="did not write it"):
        output(write(table.with_name("copy.csv"), table.read_bytes()))
    times = table.stat()
    for edit in ("agaiN", "first"):  # nor is an older result that the user has put back
        table.write_text(edit)
        os.utime(table, ns=(times.st_atime_ns, times.st_mtime_ns))
        with pytest.raises(UserError, match="has been changed"):
            output(table)
    write_text(output(table, overwrite=True), "third")
    assert is_ours(table, "table")


def test_an_edit_while_the_command_runs_is_kept(table):
    claimed = output(table)
    table.write_text("mine")
    with pytest.raises(UserError, match="has been changed"):
        write_text(claimed, "second")
    assert table.read_text() == "mine" and not list(table.parent.glob("*.partial"))


def test_the_record_moves_with_its_folder_and_names_no_place(table, tmp_path):
    copy = shutil.copytree(table.parent, tmp_path / "copy")
    assert is_ours(copy / table.name, "table")
    assert tmp_path.name not in (copy / RECORD_NAME).read_text()


def test_a_hard_linked_copy_gets_a_record_of_its_own(table, tmp_path):
    copy = shutil.copytree(table.parent, tmp_path / "copy", copy_function=os.link) / table.name
    write_text(output(copy), "second")
    assert is_ours(copy, "table") and is_ours(table, "table")


def test_a_model_always_takes_overwrite(table):
    with pytest.raises(UserError, match="--overwrite"):
        claim_model(table, False)
    with pytest.raises(UserError, match="an input"):
        claim_model(table, True, [table])


@pytest.mark.parametrize("way", ["going back", "to the descriptor"])
def test_any_way_of_writing_gets_the_right_digest(table, way):
    with atomic_write(output(table)) as file:
        file.write(b"abcdef")
        file.flush()
        if way == "going back":
            file.seek(2)
            file.write(b"X")
        else:
            os.write(file.fileno(), b"X")
    assert b"X" in table.read_bytes() and is_ours(table, "table")


def test_a_large_file_is_not_read_back_until_it_is_touched(table, monkeypatch):
    table.unlink()
    with monkeypatch.context() as patch:
        patch.delattr("classifiers.outputs.record._digest")
        with atomic_write(output(table)) as file:
            file.write(bytes(1 << 24))
        assert is_ours(table, "table")
    os.utime(table, (1, 1))
    assert is_ours(table, "table")
    with open(table, "r+b") as file:
        file.write(b"X")
    assert not is_ours(table, "table")


def test_a_damaged_record_means_not_ours(table):
    record = table.parent / RECORD_NAME
    entry = json.loads(record.read_text().splitlines()[-1])
    wrong = [entry | {key: value} for key in entry for value in (None, [], {}, 1.5)]
    wrong += [entry | {"name": "../out/a.csv"}, entry | {"size": -1}, entry | {"more": 1}, [], 7]
    for text in [*map(json.dumps, wrong), "[" * 100_000, "\0\udcff", json.dumps(entry)[:-1]]:
        record.write_text(text, errors="surrogateescape")
        assert not is_ours(table, "table"), text
    write_text(output(table, overwrite=True), "second")
    assert is_ours(table, "table")


@pytest.mark.parametrize("form", ["link", "pipe", "folder"])
def test_a_record_that_is_no_file_is_left_alone(tmp_path, form):
    record, notes = tmp_path / RECORD_NAME, write(tmp_path / "notes", "mine")
    {"link": lambda path: path.symlink_to(notes), "pipe": os.mkfifo, "folder": os.mkdir}[form](
        record
    )
    write_text(output(table := tmp_path / "a.csv"), "first")
    assert (table.read_text(), notes.read_text()) == ("first", "mine")
    assert not is_ours(table, "table")


@pytest.mark.parametrize("renames, content", [(False, "first"), (True, "second")])
def test_a_kill_on_either_side_of_the_rename(table, renames, content):
    program = f"""
rename = os.replace
os.replace = lambda *paths: ({renames} and rename(*paths), os.kill(os.getpid(), signal.SIGKILL))
write_text(output(path), "second")
"""
    assert start(program, table).wait() == -signal.SIGKILL
    assert table.read_text() == content and is_ours(table, "table")
    assert len(list(table.parent.glob(".*.partial"))) == (not renames)
    write_text(output(table), "third")
    assert sorted(os.listdir(table.parent)) == [RECORD_NAME, table.name]


def test_the_partial_file_of_a_live_process_stays(table):
    program = """
with atomic_write(output(path)) as file:
    print(flush=True)
    file.write(sys.stdin.buffer.read())
"""
    with start(program, table, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_text(output(table), "second")
        writer.communicate(b"last")
    assert writer.returncode == 0 and table.read_text() == "last" and is_ours(table, "table")


def test_processes_that_write_into_one_folder_lose_no_entry(tmp_path):
    program = """
for number in range(150):
    write_text(output(path / f"{sys.argv[2]}{number % 10}"), str(number))
"""
    writers = [start(program, tmp_path, name) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert all(is_ours(tmp_path / f"{name}{n}", "table") for name in "abc" for n in range(10))
    assert len((tmp_path / RECORD_NAME).read_text().splitlines()) < 300  # of the 900 written


def test_standard_output_is_written_through_even_into_a_file(tmp_path):
    with open(log := write(tmp_path / "log", "before "), "a") as file:
        assert start('write_text(output(path), "after")', "/dev/stdout", stdout=file).wait() == 0
    assert log.read_text() == "before after" and os.listdir(tmp_path) == ["log"]
