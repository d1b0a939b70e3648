#!/usr/bin/env python3
"""Runs `classifiers train` from this checkout, without installing the package."""

from _run import run

if __name__ == "__main__":
    run("train")
