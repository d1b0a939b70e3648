"""Draws what the network will see in training and in evaluation, as a page."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.cli import add_overwrite_argument, positive
from classifiers.errors import require
from classifiers.outputs import claim


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", required=True, metavar="FILE", help="a config, or a shipped recipe's name")
    default = Path("output/preview.html")
    add("--output", type=Path, default=default, metavar="FILE", help=f"default: {default}")
    add("--count", type=positive, default=24, metavar="N", help="images of each (default: 24)")
    add_overwrite_argument(parser)
    add("opts", nargs="*", metavar="key=value", help="overrides of the config")


def run(args: argparse.Namespace) -> None:
    require(
        args.output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp", ".pdf"),
        f"The preview is a web page. Give --output a name such as {args.output.stem}.html.",
    )
    from classifiers.checkpoint import open_checkpoint
    from classifiers.data.contrast import warn_of_lost_contrast
    from classifiers.data.splits import inputs_of
    from classifiers.engine.job import read_config
    from classifiers.engine.resolve import resolve
    from classifiers.evaluation.preview import views_of
    from classifiers.evaluation.report import class_in_words
    from classifiers.logs import log_to_console
    from classifiers.pages import write_page

    with log_to_console():
        given = read_config(args.config_file, args.opts)
        initial = given.train.init_checkpoint
        resolved = resolve(given, open_checkpoint(initial) if initial else None)
        card, train, test = resolved.card, resolved.train, resolved.test
        files, images = inputs_of(train, test)
        claim({args.output: "preview"}, args.overwrite, [*files, args.config_file, initial], images)
        warning = warn_of_lost_contrast(train.dataset)
        seen = {"Training": (train, views_of(train, card, args.count, resolved.cfg.model))}
        if test:
            seen["Evaluation"] = test, views_of(test, card, args.count)
    write_page(args.output, "preview.html", seen=seen, warning=warning, words=class_in_words)
    print(f"Preview: {args.output}")
