"""Times `fewshot`, with an empty cache, against one plain pass of its network over the same images.

Each is a process of its own, from its start to its end. Other arguments go to the recipe.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NETWORK = "facebook/dinov2-small"
BATCH = 16


def plain_pass(root: Path) -> None:
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(NETWORK)
    network = AutoModel.from_pretrained(NETWORK).eval()
    files = [file for file in root.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
    with torch.inference_mode():
        for start in range(0, len(files), BATCH):
            images = [Image.open(file).convert("RGB") for file in files[start : start + BATCH]]
            network(**processor(images, return_tensors="pt"))


def seconds(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        environment, start = os.environ | {"CLASSIFIERS_CACHE": folder}, time.perf_counter()
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=lambda path: Path(path).resolve())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="make only the plain pass")
    arguments, overrides = parser.parse_known_args()
    if arguments.plain:
        return plain_pass(arguments.root)
    recipe = ["--config-file", "fewshot", f"dataloader.train.dataset.root={arguments.root}"]
    ratios = []
    for _ in range(arguments.rounds):
        ours = seconds("-m", "classifiers", "train", *recipe, *overrides)
        plain = seconds(__file__, str(arguments.root), "--plain")
        ratios.append(ours / plain)
        print(f"fewshot {ours:.1f} s, a plain pass {plain:.1f} s")
    print(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
