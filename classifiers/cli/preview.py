"""Draws what the network will see in training and in evaluation, as a page."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.cli.arguments import add_config_arguments, add_overwrite_argument, positive
from classifiers.utils.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    default = Path("output/preview.html")
    add(
        "--output",
        type=Path,
        default=default,
        metavar="FILE",
        help=f"the page to write (default: {default})",
    )
    add(
        "--count",
        type=positive,
        default=24,
        metavar="N",
        help="how many images of each split to show (default: 24)",
    )
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    require(
        args.output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp", ".pdf"),
        f"The preview is a web page. Give --output a name such as {args.output.stem}.html.",
    )
    from classifiers.engine.preview import write_preview

    write_preview(args.config_file, args.opts, args.output, args.count, args.overwrite)
    print(f"Preview: {args.output}")
