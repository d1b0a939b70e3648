#!/usr/bin/env python3
"""`classifiers calibrate`, from a checkout."""

from _run import run

if __name__ == "__main__":
    run("calibrate")
