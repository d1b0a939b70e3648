"""Runs a command from this checkout, whether or not the package is installed."""

import sys
from pathlib import Path


def run(command: str) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from classifiers.cli import main

    sys.exit(main([command, *sys.argv[1:]]))
