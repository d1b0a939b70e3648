import statistics
import subprocess
import sys
import time

import psutil
import pytest

from classifiers import get_config
from tests.helpers import ROOT, wait_for

pytestmark = pytest.mark.drill


@pytest.mark.slow
def test_memory_and_open_files_stay_flat_over_ten_demos(run, tmp_path):
    run.config, run.runs.data = "demo", tmp_path / "digits"
    subprocess.run([sys.executable, ROOT / "tools/make_digits.py", run.runs.data], check=True)
    epochs = 10 * get_config("demo").train.epochs
    process = run.start(f"train.epochs={epochs}", "model.model.options.width=16")
    wait_for(lambda: run.metrics)
    watched, samples = psutil.Process(process.pid), []
    while process.output.count("Evaluation:") < epochs - 1:
        assert process.popen.poll() is None, process.output
        samples.append(
            (watched.memory_info().rss / 2**20, watched.num_fds(), watched.num_threads())
        )
        time.sleep(0.2)
    assert process.wait().code == 0

    fifth = len(samples) // 5
    early, late = (
        list(map(statistics.median, zip(*part)))
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    print(f"MB, open files, threads: {early} early, {late} late")
    assert late[0] - early[0] < 15 and late[1] <= early[1] + 1 and late[2] <= early[2] + 1
