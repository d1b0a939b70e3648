"""Prints by how many megabytes each job raises the peak resident memory of a process of its own."""

import json
import os
import resource
import sys
import traceback
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from classifiers import build_data_loader
from classifiers.audit import Audit, duplicates
from classifiers.data import EvalTransform, ImageDataset, TrainTransform
from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.data.images import budget
from classifiers.data.loading import gpu_pipeline, threaded
from classifiers.data.packing.write import pack_dataset
from classifiers.runtime.images import memory

WORKERS = 8


def shrink_the_budget():
    budget.TOTAL, memory.ALLOWANCE = 30_000_000, 5_000_000
    threaded._WAITING_BYTES = gpu_pipeline._BYTES_PER_BATCH = 10_000_000


def read_all(images):
    images.transform = EvalTransform(32)
    batches = build_data_loader(images, 8, WORKERS, training=False)
    assert sum(len(labels) for _, labels in batches) == len(images)


def train(root, pipeline="cpu"):
    dataset = ImageDataset(root, "all", TrainTransform(32, scale=(0.9, 1)))
    loader = build_data_loader(dataset, 8, WORKERS, seed=0, pipeline=pipeline)
    assert not next(islice(loader, 1)).unreadable


def copies(root):
    thumbnails = np.random.default_rng(0).integers(0, 256, (500, 3, 16, 16), np.uint8)
    groups = duplicates.group_duplicates(thumbnails.repeat(100, 0), np.arange(50_000))
    assert groups == np.arange(50_000).reshape(500, 100).tolist()


JOBS = {
    "predict": lambda root: read_all(LooseImages(root)),
    "pillow": lambda root: read_all(LooseImages(map(Image.open, Path(root).glob("*/*")))),
    "train": train,
    "hybrid": lambda root: train(root, "gpu"),
    "check": lambda root: Audit(ImageDataset(root, "all"), WORKERS),
    "pack": lambda root: pack_dataset(root, f"{root}-pack", raw=True, workers=WORKERS),
    "copies": copies,
}


def growth(job, root):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            JOBS[job](root)
            os.write(writer, b"%d" % (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    return int(os.read(reader, 100)) * 1024 / 1e6


if __name__ == "__main__":
    giants, large, progressive = sys.argv[1:]
    found = {"giants": growth("predict", giants), "copies": growth("copies", None)}
    shrink_the_budget()
    found["progressive"] = growth("predict", progressive)
    found |= {job: growth(job, large) for job in JOBS if job != "copies"}
    print(json.dumps(found))
