"""The programs that time_to_accuracy.py measures, besides `classifiers` itself.

Each runs in a process of its own, as `workloads.py NAME ARGUMENTS`, and may write its figures to
result.json. They import on use, so that each pays only for what it needs.
"""

import json
import sys
import time
from pathlib import Path

BATCH = 16
FEATURES = 128


def plain_pass(network: str, root: str) -> None:
    """One float32 forward pass of transformers over every image under `root`."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(network)
    model = AutoModel.from_pretrained(network).eval()
    suffixes = (".jpg", ".jpeg", ".png")
    files = [file for file in Path(root).rglob("*") if file.suffix.lower() in suffixes]
    with torch.inference_mode():
        for start in range(0, len(files), BATCH):
            images = [Image.open(file).convert("RGB") for file in files[start : start + BATCH]]
            model(**processor(images, return_tensors="pt"))


def warm_up(network: str) -> None:
    """Downloads the network, so that no measurement includes that."""
    from transformers import AutoImageProcessor, AutoModel

    AutoImageProcessor.from_pretrained(network)
    AutoModel.from_pretrained(network)


def fit_head(tasks_module: str, classes: str, images: str, seed: str) -> None:
    """Fits a head on noisy class centres, and scores it on as many new ones.

    Args:
        tasks_module: the module that has `task_named`, which differs between releases.
    """
    import importlib

    import torch

    from classifiers.solver.heads import choose_head

    task = importlib.import_module(tasks_module).task_named("single_label")
    torch.manual_seed(int(seed))
    centres, labels = torch.randn(int(classes), FEATURES), torch.arange(int(images)) % int(classes)
    train, test = (centres[labels] + 2.5 * torch.randn(len(labels), FEATURES) for _ in range(2))
    targets = torch.eye(int(classes))[labels]
    start, cpu_start = time.perf_counter(), time.process_time()
    head = choose_head(train, targets, task)
    result = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
    result["accuracy"] = (head(test).argmax(1) == labels).float().mean().item()
    Path("result.json").write_text(json.dumps(result))


def describe_machine() -> None:
    import torch

    from classifiers.device import select_device
    from classifiers.runtime.cores import usable_cores

    device = select_device()
    result = {
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "torch": torch.__version__,
        "gpu": str(device) if device.is_gpu else None,
    }
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
