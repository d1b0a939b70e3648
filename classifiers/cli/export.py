"""Exports a checkpoint to ONNX or torch.export, and checks the result."""

from __future__ import annotations

import argparse
from pathlib import Path

from classifiers.cli import add_checkpoint_arguments
from classifiers.outputs import claim
from classifiers.sizes import in_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help=".onnx or .pt2")


def run(args: argparse.Namespace) -> None:
    claim({args.output: "export"}, args.overwrite, [args.checkpoint, args.config_file])
    from classifiers.deploy.export import export
    from classifiers.deploy.restore import restore

    restored = restore(args.checkpoint, args.config_file, args.overrides, args.ema)
    error, size = export(restored, args.output), in_words(restored.transform.size)
    runtime = "ONNX Runtime" if args.output.suffix == ".onnx" else "torch.export"
    print(f"Wrote {args.output} from {restored}: N x 3 x {size} uint8 images to logits.")
    print(f"Checked with {runtime}: its logits are within {error:.1e} of the checkpoint's.")
