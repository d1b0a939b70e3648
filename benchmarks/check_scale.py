"""How the dataset check's time grows, on distinct small crops of the given photos."""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from classifiers.audit import Audit
from classifiers.device import default_workers


def write_collages(root: Path, photos: list[np.ndarray], numbers: range) -> None:
    """Each is four random patches, so that no two are the same picture."""
    for number in numbers:
        rng = random.Random(number)
        patches = [
            rng.choice(photos)[(y := rng.randrange(64)) : y + 32, (x := rng.randrange(64)) : x + 32]
            for _ in range(4)
        ]
        file = root / f"{number % 100}/{number}.jpg"
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(np.vstack([np.hstack(patches[:2]), np.hstack(patches[2:])])).save(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of class folders")
    files = sorted(parser.parse_args().photos.glob("*/*"))
    photos = [np.asarray(Image.open(file).convert("RGB").resize((96, 96))) for file in files]
    with tempfile.TemporaryDirectory() as root:
        for numbers in (range(10_000), range(10_000, 100_000)):
            write_collages(Path(root), photos, numbers)
            start = time.perf_counter()
            groups = Audit(root, default_workers()).groups
            seconds = time.perf_counter() - start
            print(f"{numbers.stop:,} images: {seconds:.1f} s, {len(groups)} groups")


if __name__ == "__main__":
    main()
