"""Writes the heatmap images of `predict --explain`."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.data.images.budget import within_budget
from classifiers.deploy.predictor import Predictor
from classifiers.inference.heatmaps import explain, overlay
from classifiers.utils.errors import require
from classifiers.utils.files import Place, atomic_write

_MAX_SIDE = 1024


def heatmap_files(folder: Path, paths: Sequence[str], inputs: Iterable[str]) -> list[Path]:
    """Returns a heatmap's file name under `folder` for each image in `paths`.

    The subfolders mirror those of the images, starting from their common parent folder.
    """
    for input_path in inputs:
        require(
            not folder.resolve().is_relative_to(Path(input_path).expanduser().resolve()),
            f"{folder} is within {input_path}, so its heatmaps would be taken for images. Give "
            "--explain another folder.",
        )
    paths = [f"/{path.lstrip('/')}" for path in paths]  # some may be URLs
    common_parent, files, used_names = (
        os.path.commonpath(list(map(os.path.dirname, paths))),
        [],
        set(),
    )
    for path in paths:
        stem = os.path.splitext(os.path.relpath(path, common_parent))[0]
        names = (f"{stem}_heatmap{n if n > 1 else ''}.jpg" for n in itertools.count(1))
        files.append(folder / (name := next(n for n in names if n.casefold() not in used_names)))
        used_names.add(name.casefold())
    return files


def write_heatmap(
    file: Place, predictor: Predictor, images: LooseImages, index: int, target: int
) -> None:
    """Draws the heatmap of the logit `target` over the image, and saves it."""

    def draw(index: int) -> None:
        picture, transform = images.open(index), predictor.restored.transform
        heat = explain(predictor.model, picture, transform, target, _MAX_SIDE)
        with atomic_write(file) as stream:
            drawn = overlay(picture, heat, _MAX_SIDE)
            drawn.save(stream, "JPEG", quality=90)

    within_budget(draw, index)
