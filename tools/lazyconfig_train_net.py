#!/usr/bin/env python3
"""Runs `classifiers train` from this checkout, under the name of the script in detectron2."""

from _run import run

if __name__ == "__main__":
    run("train")
