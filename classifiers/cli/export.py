"""Exports a checkpoint to ONNX, torch.export, safetensors, or a folder for timm or transformers."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from classifiers.api.exporting import MAX_LOSS, export_checkpoint
from classifiers.cli.arguments import add_checkpoint_arguments, add_dataset_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser, "the file at --output, even an earlier model")
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the file to write, ending in .onnx, .pt2 or .safetensors, or a folder with --format",
    )
    add(
        "--format",
        choices=["native"],
        help="write a folder that timm or transformers loads by itself (default: by the suffix)",
    )
    add(
        "--int8",
        metavar="DATASET",
        help="quantise the ONNX model with this dataset's training images, and score the "
        "result on its validation images",
    )
    add_dataset_keys(parser)
    add(
        "--max-loss",
        type=float,
        metavar="POINTS",
        help="the percentage points of accuracy, or of R² for a number, that --int8 may lose "
        f"(default: {MAX_LOSS:g})",
    )


def run(args: argparse.Namespace) -> None:
    keys: dict[str, Any] = {}
    if args.keys:  # otherwise a refusal does not wait for torch
        from classifiers.data.command_line_keys import parse_scoring_keys

        keys = parse_scoring_keys(args.keys)
    names = ("config_file", "overrides", "ema", "overwrite", "int8", "max_loss", "format")
    keys |= {name: getattr(args, name) for name in names}
    print(export_checkpoint(args.checkpoint, args.output, **keys))
