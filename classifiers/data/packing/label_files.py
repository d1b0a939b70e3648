"""The small files that hold an image's labels in a pack, for other WebDataset readers."""

import json
import math

import numpy as np

from classifiers.checkpoint import Target
from classifiers.data.datasets.image_dataset import ImageDataset


def label_members(dataset: ImageDataset, index: int, name: str) -> dict[str, bytes]:
    """Their contents, by suffix. Only an image with a single label gets a `.cls` file."""
    label = dataset.labels[index]
    if dataset.targets:
        values = dataset.catalog.values[dataset.catalog.final_labels[dataset.rows[index]]]
        outputs = dict(map(_output, dataset.catalog.targets, values.tolist()))
        return {"json": json.dumps({"path": name, "outputs": outputs}).encode()}
    if label.ndim:
        classes = [dataset.classes[number] for number in np.flatnonzero(label == 1)]
        flags = [None if math.isnan(flag) else int(flag) for flag in label.tolist()]
        facts = {"path": name, "classes": classes, "targets": flags}
        return {"json": json.dumps(facts).encode()}
    facts = {"path": name, "class": dataset.classes[label]}
    return {"cls": b"%d" % label, "json": json.dumps(facts).encode()}


def _output(target: Target, value: float) -> tuple[str, str | float | None]:
    if math.isnan(value):
        return target.name, None
    return target.name, target.classes[int(value)] if target.classes else value
