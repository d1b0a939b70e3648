"""Arguments that several commands share."""

import argparse
from pathlib import Path


def add_overwrite_argument(parser: argparse.ArgumentParser, what: str = "") -> None:
    what = what or "an existing file that this command did not write, or that was edited"
    parser.add_argument("--overwrite", action="store_true", help=f"replace {what}")


def add_dataset_keys(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "keys",
        nargs="*",
        metavar="KEY=VALUE",
        help="options of the dataset, such as label_column=1 or corrections=FILE",
    )


def positive(text: str) -> int:
    """Parses a positive whole number, as an argparse `type`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def add_timing_arguments(parser: argparse.ArgumentParser, seconds: float) -> None:
    add = parser.add_argument
    add(
        "--rounds",
        type=positive,
        default=3,
        metavar="N",
        help="how often each is timed (default: 3)",
    )
    add(
        "--seconds",
        type=float,
        default=seconds,
        help=f"the minimum length of each timing (default: {seconds})",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")
    add_overwrite_argument(parser)


def add_checkpoint_arguments(parser: argparse.ArgumentParser, replaces: str = "") -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a trained model, such as model_final.pth")
    add("--ema", action="store_true", help="use the EMA weights instead of the live ones")
    add(
        "--config-file",
        metavar="FILE",
        help="the model's config, needed only for a custom network or transform",
    )
    add(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an override of that config (may be repeated)",
    )
    add_overwrite_argument(parser, replaces)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", required=True, metavar="FILE", help="a config file, or a recipe's name")
    add("opts", nargs="*", metavar="key=value", help="overrides of the config")
