"""Checks a dataset: classes, sizes, unreadable files, duplicates, leaks and label conflicts."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from classifiers.cli import add_overwrite_argument, positive
from classifiers.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="DIR", help="the dataset")
    add("--json", type=Path, metavar="FILE", help="write all findings here")
    add(
        "--html",
        type=Path,
        metavar="FILE",
        help="the page with thumbnails (default: beside --json, or output/check_dataset.html)",
    )
    add("-j", "--workers", type=positive, metavar="N", help="default: the cores available")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from classifiers.audit import Audit
    from classifiers.data.sources.dataset import ImageDataset
    from classifiers.data.sources.opening import scanning_once
    from classifiers.device import default_workers
    from classifiers.files import write_json
    from classifiers.logs import log_to_console
    from classifiers.outputs import claim

    require(
        not args.json
        or (args.json.name and args.json.suffix != ".html" and args.json != args.html),
        "--json needs a file name of its own, such as check.json.",
    )
    with log_to_console(), scanning_once():
        dataset = ImageDataset(args.root, "all")
        page = args.html or (args.json or Path("output/check_dataset")).with_suffix(".html")
        if not (args.html or args.json) and dataset.surrounds(page):
            page = Path(tempfile.mkdtemp(), page.name)
        outputs = ({args.json: "check findings"} if args.json else {}) | {page: "check page"}
        for file in outputs:
            require(
                not dataset.surrounds(file),
                f"{file} is inside the dataset, which is never changed. Choose another place.",
            )
        claim(outputs, args.overwrite, dataset.catalog.sources(), dataset.catalog.image_files())
        audit = Audit(args.root, args.workers or default_workers())
    print(audit.summary())
    if args.json:
        write_json(args.json, audit.findings)
    audit.write_page(page)
    print(f"{'Page:':12}{page}")
