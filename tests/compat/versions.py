"""One version of the code, in a process of its own that lasts from test to test."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.compat import jobs


def build_release(commit, repository, folder):
    archive = folder / "release.tar"
    for command, place in (
        (["git", "archive", "--output", archive, commit], repository),
        (["tar", "-xf", archive], folder),
        ([sys.executable, "setup.py", "build_ext", "--inplace"], folder),
    ):
        done = subprocess.run(command, cwd=place, capture_output=True, text=True)
        assert not done.returncode, f"Cannot build {commit}. A shallow clone?\n{done.stderr}"
    return folder


class Version:
    def __init__(self, name, root, cache):
        self.name, self.root = name, root.resolve()
        self.environment = {
            "PYTHONPATH": str(self.root),
            "CLASSIFIERS_CACHE": str(cache),  # or one version would read what the other scanned
            "HF_HUB_OFFLINE": "1",
        }
        context = multiprocessing.get_context("spawn")
        self._executor = ProcessPoolExecutor(1, context, _enter, (self.root, self.environment))
        self._pid = self._executor.submit(os.getpid)

    def call(self, job, *arguments, **options):
        """Runs a function of `jobs` or `interface` on this version's code."""
        return self._executor.submit(_run, self.root, job, arguments, options).result(300)

    def succeeds(self, *arguments):
        code, output = self.call(jobs.command, arguments)
        assert code == 0, f"{self.name}: {output}"
        return output

    def train(self, run, *more):
        run.output = self.succeeds("train", *run.arguments(*more))
        return run

    def close(self):
        for process in multiprocessing.active_children():
            with contextlib.suppress(RuntimeError):  # it never started
                if process.pid == self._pid.result():
                    process.kill()
        self._executor.shutdown(cancel_futures=True)


def _enter(root, environment):
    os.environ.update(environment)
    sys.path.insert(0, str(root))
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _run(root, job, arguments, options):
    try:
        result = job(*arguments, **options)
    except ValueError as error:  # The caller's version may have this class in another module.
        raise ValueError(str(error)) from error
    # An editable install supplies any module that `root` lacks, without a word.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "classifiers":
            assert Path(module.__file__).is_relative_to(root), f"{module} is not from {root}"
    return result
