"""Exports a checkpoint to ONNX or torch.export and checks the result, or to safetensors."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from classifiers.api.exporting import MAX_LOSS, export_checkpoint
from classifiers.cli import add_checkpoint_arguments, add_dataset_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FILE", help=".onnx, .pt2 or .safetensors")
    add(
        "--int8",
        metavar="DATASET",
        help="quantise ONNX on its training images, and score that on its validation images",
    )
    add_dataset_keys(parser)
    add(
        "--max-loss",
        type=float,
        metavar="POINTS",
        help=f"the percentage points of accuracy that --int8 may lose (default: {MAX_LOSS:g})",
    )


def run(args: argparse.Namespace) -> None:
    keys: dict[str, Any] = {}
    if args.keys:  # otherwise a refusal does not wait for torch
        from classifiers.data.bare_keys import parse_keys

        keys = parse_keys(args.keys)
    names = ("config_file", "overrides", "ema", "overwrite", "int8", "max_loss")
    keys |= {name: getattr(args, name) for name in names}
    print(export_checkpoint(args.checkpoint, args.output, **keys))
