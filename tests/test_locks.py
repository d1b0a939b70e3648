"""The locks on an output folder, a pack and the index cache, against real processes."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from classifiers.data import ImageDataset
from tests.helpers import ROOT, refused, succeeds, write

OUR_LOCK = """
from classifiers.utils.files import locked
with locked(Path(sys.argv[1])):
"""
LOCK_OF_RELEASE_0_1 = """
with open(sys.argv[1], "w") as file:
    fcntl.lockf(file, fcntl.LOCK_EX)
"""
FORK_A_WORKER_AND_WAIT = """
    if os.fork():
        print("locked", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@contextlib.contextmanager
def holder(path, lock=LOCK_OF_RELEASE_0_1):
    """A process that holds the lock. Its forked worker lives to the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    program = "import fcntl, os, sys; from pathlib import Path" + lock + FORK_A_WORKER_AND_WAIT
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, path], cwd=ROOT, **pipes) as process:
        assert process.stdout.readline() == b"locked\n"
        yield process


@pytest.mark.parametrize("lock", [OUR_LOCK, LOCK_OF_RELEASE_0_1], ids=["ours", "release 0.1"])
def test_a_folder_is_refused_until_its_job_is_killed(run, lock):
    with holder(run.folder / ".lock", lock) as job:
        assert "Another job is running" in run.refused()
        threading.Timer(1, job.kill).start()  # within the time that a new job waits
        run.train("train.max_iter=1")
        assert job.wait() == -signal.SIGKILL


def test_a_run_holds_its_lock_while_it_trains_and_no_longer(run, monkeypatch):
    def is_free():
        probe = (
            "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        )
        arguments = [sys.executable, "-c", probe, run.folder / ".lock"]
        return subprocess.run(arguments, capture_output=True).returncode == 0

    in_training = []
    monkeypatch.setattr("tests.parts.Faults.before_step", lambda _: in_training.append(is_free()))
    run.train("train.max_iter=1")
    assert in_training == [False] and is_free()


def test_a_second_packer_is_refused(digits, tmp_path):
    with holder(tmp_path / "pack/.packing/lock"):
        assert "Another process is packing" in refused("pack", digits, tmp_path / "pack")
    succeeds("pack", digits, tmp_path / "pack")


def test_a_scan_waits_for_the_one_under_way(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path))
    with holder(tmp_path / "lock") as scanner:
        started = time.monotonic()
        threading.Timer(0.5, scanner.kill).start()
        assert len(ImageDataset(digits, "val")) == 40 and time.monotonic() - started >= 0.5


def test_a_cache_that_cannot_be_written_is_done_without(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(write(tmp_path / "a file", "") / "cache"))
    assert len(ImageDataset(digits, "val")) == 40


def test_a_file_system_without_locks_only_warns(run, digits, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    assert run.train("train.max_iter=1").output.count("cannot be locked") == 1
    succeeds("pack", digits, tmp_path / "pack")
