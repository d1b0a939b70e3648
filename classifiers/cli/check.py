"""Checks a dataset: classes, sizes, unreadable files, duplicates, leaks and label conflicts."""

from __future__ import annotations

import argparse
import itertools
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from classifiers.cli import add_dataset_keys, add_overwrite_argument, positive
from classifiers.errors import require

if TYPE_CHECKING:
    from classifiers.data.sources import ImageDataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="DIR", help="the dataset")
    add_dataset_keys(parser)
    add("--json", type=Path, metavar="FILE", help="write all findings here")
    add(
        "--html",
        type=Path,
        metavar="FILE",
        help="the page with thumbnails (default: beside --json, or output/check_dataset.html)",
    )
    add(
        "--corrections",
        type=Path,
        metavar="FILE",
        help="the corrections that would settle the findings (default: beside the page)",
    )
    strict = "exit with 1 on unreadable files, leaks, conflicts or divided groups"
    add("--strict", action="store_true", help=strict)
    add("-j", "--workers", type=positive, metavar="N", help="default: the cores available")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    from classifiers.audit import Audit, remedies, views
    from classifiers.audit.check import FAULTS
    from classifiers.data.bare_keys import parse_keys
    from classifiers.data.sources import ImageDataset
    from classifiers.data.sources.opening import scanning_once
    from classifiers.device import default_workers
    from classifiers.files import write_json
    from classifiers.logs import log_to_console

    keys = parse_keys(args.keys)
    with log_to_console(), scanning_once():
        page, table = _claim_outputs(args, ImageDataset(args.root, "all", **keys))
        audit = Audit(args.root, args.workers or default_workers(), **keys)
    print(audit.summary())
    proposed = remedies.propose(audit)
    if table and (proposed or args.corrections or table.exists()):  # or it would be out of date
        remedies.write_corrections(table, audit, proposed)
    table = table if proposed else None
    if args.json:
        write_json(args.json, audit.findings | {"corrections": table and str(table.absolute())})
    audit.write_page(page, table)
    print(f"{'Page:':{views.INDENT}}{page}")
    if table:
        key = shlex.quote(f"dataloader.train.dataset.corrections={table}")
        print(
            f"{'Corrections:':{views.INDENT}}{len(proposed):,} proposed. Edit them, and add {key}"
        )
    faults = [f"{key} {len(audit.findings[key]):,}" for key in FAULTS if audit.findings[key]]
    if args.strict and faults:
        print(f"error: --strict, and the check found: {', '.join(faults)}.", file=sys.stderr)
    return int(args.strict and bool(faults))


def _claim_outputs(args: argparse.Namespace, dataset: ImageDataset) -> tuple[Path, Path | None]:
    """Where the page and the corrections go."""
    from classifiers.outputs import claim

    require(
        not args.json or (args.json.name and args.json.suffix != ".html"),
        "--json needs a file name of its own, such as check.json.",
    )
    page = args.html or (args.json or Path("output/check_dataset")).with_suffix(".html")
    if not (args.html or args.json) and dataset.surrounds(page):
        page = Path(tempfile.mkdtemp(), page.name)
    outputs = ({args.json: "check findings"} if args.json else {}) | {page: "check page"}
    table = args.corrections or _table_beside(page, dataset.corrections.file)
    places = [os.path.realpath(file) for file in (page, args.json, table) if file]
    require(
        len(set(places)) == len(places),
        "Each of --html, --json and --corrections needs a file name of its own.",
    )
    for file in filter(None, [*outputs, table]):
        require(
            not dataset.surrounds(file),
            f"{file} is inside the dataset, which is never changed. Choose another place.",
        )
    claim(outputs, args.overwrite, dataset.sources(), dataset.catalog.image_files())
    if table:
        advice = (
            f"If it holds your edits, pass it in with corrections={table}. Or name another file "
            "with --corrections, or add --overwrite."
        )
        images = dataset.catalog.image_files()
        claim({table: "corrections"}, args.overwrite, dataset.sources(), images, advice)
    return page, table


def _table_beside(page: Path, passed_in: str | None) -> Path | None:
    """In a later round, a name that neither the input nor an earlier round's edits have."""
    from classifiers.outputs import is_ours

    if page.exists() and not page.is_file():  # such as /dev/null
        return None
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(
        table
        for table in (page.parent / f"{page.stem}_corrections{end}.csv" for end in endings)
        if not (passed_in and table.exists())
        or (is_ours(table, "corrections") and not table.samefile(passed_in))
    )
