"""`predict --explain`: a picture with its heatmap for each image."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from classifiers.data.images.budget import within_budget
from classifiers.data.sources.files import LooseImages
from classifiers.deploy.predictor import Predictor
from classifiers.deploy.results import Prediction
from classifiers.errors import require
from classifiers.evaluation.heatmaps import explain, overlay
from classifiers.files import atomic_write

_MAX_SIDE = 1024


def heatmap_files(folder: Path, paths: Sequence[str], inputs: Iterable[str]) -> list[Path]:
    """One for each of `paths`, in the tree that they have below the folder that holds them all."""
    for given in inputs:
        require(
            not folder.resolve().is_relative_to(Path(given).expanduser().resolve()),
            f"{folder} is within {given}, so its heatmaps would be taken for images. Give "
            "--explain another folder.",
        )
    paths = [f"/{path.lstrip('/')}" for path in paths]  # some may be URLs
    top, files, taken = os.path.commonpath(list(map(os.path.dirname, paths))), [], set()
    for path in paths:
        stem = os.path.splitext(os.path.relpath(path, top))[0]
        names = (f"{stem}_heatmap{n if n > 1 else ''}.jpg" for n in itertools.count(1))
        files.append(folder / (name := next(n for n in names if n.casefold() not in taken)))
        taken.add(name.casefold())
    return files


def write_heatmap(
    file: Path, predictor: Predictor, images: LooseImages, index: int, result: Prediction
) -> None:
    """For the likeliest of the predicted classes, or of all if none is predicted."""
    predicted = getattr(result, "labels", None) or result.classes
    target = predictor.number_of(next(name for name in result.classes if name in predicted))

    def draw(index: int) -> None:
        picture, transform = images.open(index), predictor.restored.transform
        heat = explain(predictor.model, picture, transform, target, _MAX_SIDE)
        with atomic_write(file) as stream:
            drawn = overlay(picture, heat, _MAX_SIDE)
            drawn.save(stream, "JPEG", quality=90, comment="classifiers heatmap")

    within_budget(draw, index)
