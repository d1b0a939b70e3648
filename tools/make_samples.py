#!/usr/bin/env python3
"""Draws small sample datasets, so that the guides in docs/guides/ can be followed without data."""

import argparse
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 128
CORNERS = {"circle": 48, "square": 4, "triangle": 3, "star": 10}
PLATES = ("good", "scratched")


def draw_shape(name: str, rng: random.Random) -> Image.Image:
    """A dark shape of random colour, size, place and angle on a light background."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.randint(170, 255) for _ in range(3)))
    x, y, radius = rng.uniform(54, 74), rng.uniform(54, 74), rng.uniform(28, 44)
    rotation = rng.uniform(0, math.tau)
    points = []
    for corner in range(CORNERS[name]):
        angle = rotation + math.tau * corner / CORNERS[name]
        distance = radius * 0.45 if name == "star" and corner % 2 else radius
        points.append((x + distance * math.cos(angle), y + distance * math.sin(angle)))
    ImageDraw.Draw(image).polygon(points, fill=tuple(rng.randint(0, 120) for _ in range(3)))
    return image


def draw_plate(name: str, rng: random.Random) -> Image.Image:
    """A brushed metal plate. A scratched one has a dark line, which may lie near the edge."""
    image, grey = Image.new("L", (SIDE, SIDE)), rng.randint(150, 200)
    canvas = ImageDraw.Draw(image)
    for row in range(SIDE):
        canvas.line([(0, row), (SIDE, row)], fill=grey + rng.randint(-6, 6))
    if name == "scratched":
        x, y, angle = rng.uniform(12, 116), rng.uniform(12, 116), rng.uniform(0, math.tau)
        dx, dy = 16 * math.cos(angle), 16 * math.sin(angle)
        canvas.line([(x - dx, y - dy), (x + dx, y + dy)], fill=grey - rng.randint(50, 100), width=2)
    return image


def write_samples(root: Path, classes: list[str], count: int, seed: int) -> None:
    """Writes `count` images into the folder of each class. Each seed gives other files."""
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        draw = draw_plate if name in PLATES else draw_shape
        for number in range(count):
            stem = f"{name}_{seed}_{number:03d}"
            draw(name, random.Random(stem)).save(root / name / f"{stem}.jpg", quality=92)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder that gets a subfolder for each class")
    parser.add_argument("classes", nargs="+", choices=[*CORNERS, *PLATES], help="what to draw")
    parser.add_argument("--count", type=int, default=20, help="the number of images of each class")
    parser.add_argument("--seed", type=int, default=0, help="another seed draws other images")
    write_samples(**vars(parser.parse_args()))
