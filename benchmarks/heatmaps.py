"""Measures how often a heatmap peaks on a photo that is pasted into a quarter of a blank canvas.

With one photo, the heatmap is for the most likely class. With two photos of different classes,
there is a heatmap for each photo's class. A heatmap that only finds objects, whatever their class,
gets half of those right.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from classifiers.data import ImageDataset
from classifiers.data.images import Picture
from classifiers.data.preprocessing import eval_transform
from classifiers.deploy.restore import restore
from classifiers.inference.heatmaps import explain, overlay
from classifiers.modeling import ClassificationNet, build_network
from classifiers.modeling.providers import provider_named
from classifiers.runtime.images.picture import DecodedPicture
from classifiers.utils.sizes import shape_of

SIDE = 224  # of a quarter
COLOURS = ("white", "black", "grey", "royalblue", "wheat")


def canvas(colour: str, photos: dict[int, Image.Image]) -> Picture:
    """Pastes photos into a canvas. Its quarters are numbered from 0, in reading order."""
    image = Image.new("RGB", (2 * SIDE, 2 * SIDE), colour)
    for quarter, photo in photos.items():
        image.paste(photo.resize((SIDE, SIDE)), (quarter % 2 * SIDE, quarter // 2 * SIDE))
    return DecodedPicture(np.asarray(image))


def peak_quarter(heat: np.ndarray) -> int:
    row, column = divmod(int(heat.argmax()), heat.shape[1])
    return row // SIDE * 2 + column // SIDE


def alone(
    model: Any, transform: Any, photos: Sequence[Image.Image], out: Path | None
) -> list[bool]:
    hits = []
    for n, photo in enumerate(photos):
        picture = canvas(COLOURS[n % len(COLOURS)], {n % 4: photo})
        heat = explain(model, picture, transform)
        hits.append(peak_quarter(heat) == n % 4)
        if out:
            overlay(picture, heat).save(out / f"alone-{n}.jpg")
    return hits


def paired(
    model: Any, transform: Any, photos: Sequence[Image.Image], out: Path | None
) -> list[bool]:
    """Tests pairs of photos. A photo's class is the one that the model predicts for it alone."""
    images = np.empty((len(photos), 3, *shape_of(transform.size)), np.uint8)
    for photo, image in zip(photos, images):
        transform.draw(DecodedPicture(np.asarray(photo)), 0, image)
    with torch.no_grad():
        classes = model.logits(torch.from_numpy(images)).argmax(1).tolist()
    hits = []
    for n, pair in enumerate(zip(range(0, len(photos), 2), range(1, len(photos), 2))):
        if classes[pair[0]] == classes[pair[1]]:
            continue
        places = dict(zip((n % 4, 3 - n % 4), pair))
        picture = canvas(COLOURS[n % len(COLOURS)], {q: photos[i] for q, i in places.items()})
        for quarter, index in places.items():
            heat = explain(model, picture, transform, classes[index])
            hits.append(peak_quarter(heat) == quarter)
            if out:
                overlay(picture, heat).save(out / f"paired-{index}.jpg")
    return hits


def load(name: str) -> tuple[Any, Any]:
    """Returns the model and evaluation transform of a checkpoint or a pretrained network."""
    if Path(name).is_file():
        restored = restore(name)
        return restored.model, restored.transform
    published = provider_named(name).preprocessing(name, True)
    model = ClassificationNet(build_network(name, True), published.mean, published.std)
    return model.eval(), eval_transform(published)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a checkpoint, or the name of a pretrained network")
    parser.add_argument("data", help="a dataset, whose validation images are pasted")
    parser.add_argument("--split", default="val")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0, help="chooses the images")
    parser.add_argument("--overlays", type=Path, help="a folder to save them in")
    args = parser.parse_args()
    (model, transform), dataset = load(args.model), ImageDataset(args.data, args.split)
    chosen = random.Random(args.seed).sample(range(len(dataset)), min(args.images, len(dataset)))
    photos = [Image.fromarray(dataset.open(index).upright()) for index in chosen]
    if args.overlays:
        args.overlays.mkdir(parents=True, exist_ok=True)
    for trial in (alone, paired):
        hits = trial(model, transform, photos, args.overlays)
        print(f"{trial.__name__}: {sum(hits)} of {len(hits)} peaks are on the photo", flush=True)


if __name__ == "__main__":
    main()
