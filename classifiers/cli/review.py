"""Writes a page for reviewing a run's likely wrong labels, which saves a file of corrections."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.cli.arguments import add_overwrite_argument, positive
from classifiers.utils.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder of a run or of a cross-validation")
    add("--count", type=positive, default=60, metavar="N", help="how many images (default: 60)")
    add("--output", type=Path, metavar="FILE", help="the page (default: review.html in RUN)")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from classifiers.labelling.page import MAX_IMAGES
    from classifiers.labelling.review import write_review_page

    require(args.count <= MAX_IMAGES, f"A page holds at most {MAX_IMAGES:,} images.")
    page = args.output or args.run / "review.html"
    count = write_review_page(args.run, args.count, page, args.overwrite)
    print(f"Review the {count:,} most suspect labels in a browser at {page}.")
    print("Then train with dataloader.train.dataset.corrections=FILE, for the file that it saves.")
