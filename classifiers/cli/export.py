"""Exports a checkpoint to ONNX or torch.export, and checks the result."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.api.exporting import export_checkpoint
from classifiers.cli import add_checkpoint_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help=".onnx or .pt2")


def run(args: argparse.Namespace) -> None:
    given = args.checkpoint, args.output, args.config_file, args.overrides
    print(export_checkpoint(*given, ema=args.ema, overwrite=args.overwrite))
