"""Checks a dataset: classes, sizes, unreadable files, duplicates, leaks and label conflicts."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from classifiers.cli import positive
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


def run(args: argparse.Namespace) -> None:
    from classifiers.audit import Audit
    from classifiers.device import default_workers
    from classifiers.files import explain_write_errors, write_json
    from classifiers.logs import log_to_console

    root = Path(args.root).expanduser().resolve()
    require(
        not args.json or (args.json.name and args.json.suffix != ".html"),
        "--json needs a file name, such as check.json.",
    )
    page = args.html or (args.json or Path("output/check_dataset")).with_suffix(".html")
    if not (args.html or args.json) and page.resolve().is_relative_to(root):
        page = Path(tempfile.mkdtemp(), page.name)
    for file in filter(None, [args.json, page]):
        require(
            not file.resolve().is_relative_to(root),
            f"{file} is inside the dataset, which the check never changes. Choose another place.",
        )
        with explain_write_errors(file):  # before the long part
            file.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=file.parent).close()
    with log_to_console():
        audit = Audit(args.root, args.workers or default_workers())
    print(audit.summary())
    if args.json:
        write_json(args.json, audit.findings)
    audit.write_page(page)
    print(f"{'Page:':12}{page}")
