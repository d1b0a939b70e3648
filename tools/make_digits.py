#!/usr/bin/env python3
"""Writes the 1,797 handwritten digits that scikit-learn ships as a JPEG folder, for the demo."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def write_digits(root: Path, count: int | None = None) -> None:
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images[:count], digits.target)):
        file = root / ("val" if number % 5 == 4 else "train") / str(label) / f"{number:04d}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        image.resize((32, 32), Image.Resampling.BICUBIC).save(file, quality=92)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    write_digits(parser.parse_args().root)
