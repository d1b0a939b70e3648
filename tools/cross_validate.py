#!/usr/bin/env python3
"""`classifiers cross-validate`, from a checkout."""

from _run import run

if __name__ == "__main__":
    run("cross-validate")
