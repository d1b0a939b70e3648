import subprocess
import sys

import pytest

from classifiers.cli import COMMANDS
from tests.helpers import ROOT


def without_packages(*arguments):
    """-S leaves out site-packages, and so torch and detectron2; -E does so for PYTHONPATH."""
    return subprocess.run(
        [sys.executable, "-S", "-E", *arguments], capture_output=True, text=True, cwd=ROOT
    )


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_needs_no_torch(name):
    result = without_packages("-m", "classifiers", *name.split(), "--help")
    assert result.returncode == 0 and result.stdout.startswith("usage: classifiers"), result.stderr


def test_without_detectron2_it_says_how_to_get_it():
    result = without_packages("tools/train_net.py", "--config-file", "configs/demo.py")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "make setup" in result.stderr and "conda-forge" in result.stderr
