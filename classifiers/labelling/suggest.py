"""Picks the next images to label, and writes their table and its page."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from classifiers.audit.confirm import detail_of, same_picture
from classifiers.data import ImageDataset, ImageSource
from classifiers.data.datasets.corrections import read_corrections
from classifiers.data.datasets.intensity import choose_range, sample_extents
from classifiers.data.datasets.unlabelled import ImageFiles
from classifiers.data.loading.sampler import scramble
from classifiers.data.tables.cells import ROUND_TITLES
from classifiers.device import select_device
from classifiers.labelling.features import Extractor
from classifiers.labelling.guessing import MODEL, guess_classes
from classifiers.labelling.labelled import Labelled, Score
from classifiers.labelling.page import Question, write_labelling_page
from classifiers.labelling.picking import in_picking_order, weights_by_doubt
from classifiers.outputs import claim
from classifiers.runtime.results import LABEL_SEPARATOR
from classifiers.tasks import Classification, task_type
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import atomic_write, write_csv

logger = logging.getLogger(__name__)
_NEIGHBOURS, _ALIKE = 3, 0.7  # a pick is compared in detail with its nearest, if they are so alike


@dataclass(frozen=True)
class SuggestOptions:
    """The arguments of `classifiers.suggest`, which describes them."""

    folder: str
    labelled: Sequence[str]
    classes: Sequence[str]
    count: int
    output: Path
    network: str
    sample: int
    seed: int
    device: str
    overwrite: bool
    keys: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Suggested:
    """The result of `suggest`.

    Attributes:
        table, page: the CSV file, and the page on which to fill it in.
        paths: the images to label, with the most useful first.
        suggestions: a guess for each of them, or "" for none.
        metric, scores: how the cross-validated score has grown with the number of labels.
    """

    table: Path
    page: Path
    paths: list[str]
    suggestions: list[str]
    metric: str | None
    scores: list[Score]

    def __fspath__(self) -> str:
        return str(self.table)

    def __repr__(self) -> str:
        lines = []
        if self.scores:
            steps = ", ".join(f"{score:.0%} with {count:,} labels" for count, score in self.scores)
            lines += [
                f"Score:      cross-validated {self.metric} {steps}",
                "            Stop when more labels no longer raise it. Picked images are not a "
                "random sample, so it is no estimate for new images.",
            ]
        lines += [
            f"Picked:     {len(self.paths):,} images, in {self.table}",
            f"Label them in a browser at {self.page}, and save over that table.",
        ]
        return "\n".join(lines)


def suggest_images(options: SuggestOptions) -> Suggested:
    """Does the work of `classifiers.suggest`."""
    files, dataset = ImageFiles(options.folder), _open_labelled(options)
    table, page = options.output, options.output.with_suffix(".html")
    sources = dataset.sources() if dataset else []
    kinds = {table: "images to label", page: "labelling page"}
    outputs = claim(kinds, options.overwrite, [*options.labelled, *sources])
    pool = _sample(files, dataset, _skipped_paths(sources), options)
    device = select_device(options.device)
    files.intensity_range = choose_range(list(sample_extents(files).values()))
    extract = Extractor(options.network, device, files.intensity_range)
    pool, features = extract(files, pool)
    labelled = Labelled(dataset, *extract(dataset, np.arange(len(dataset)))) if dataset else None

    weights, guesses = None, dict[int, list[str]]()
    if labelled and labelled.can_teach and len(pool):
        task, names = labelled.task, labelled.dataset.classes
        probabilities = task.probabilities(labelled.fit()(features))
        per_class = len(labelled.indices) / len(names)
        weights = weights_by_doubt(task.confidence(probabilities), per_class)
        for index, row in zip(pool.tolist(), task.decisions(probabilities).tolist()):
            guesses[index] = list(itertools.compress(names, row))
    picks = _without_copies(files, pool, features, labelled, weights)
    picked = list(itertools.islice(picks, options.count))
    require(picked, f"{options.folder} has no readable image that is still to be labelled.")
    if not guesses and len(options.classes) > 1:
        logger.info(f"Guessing:   from the names of the classes, with {MODEL}")
        arguments = np.array(picked), options.classes, device, files.intensity_range
        guesses = {index: [name] for index, name in guess_classes(files, *arguments).items()}

    paths = list(map(files.path, picked))
    cells = [LABEL_SEPARATOR.join(guesses.get(index, ())) for index in picked]
    scores = labelled.growth() if labelled else []
    with atomic_write(outputs[table], text=True) as file:
        write_csv(file, ROUND_TITLES, ((path, "", cell) for path, cell in zip(paths, cells)))
    # Images with the same suggestion stand together, so that a wrong one catches the eye.
    questions = [Question(index, guesses.get(index)) for _, index in sorted(zip(cells, picked))]
    classes = list(dict.fromkeys([*options.classes, *(dataset.classes if dataset else ())]))
    is_multi_label = bool(labelled and not labelled.task.predicts_top_class(None))
    write_labelling_page(outputs[page], files, questions, classes, is_multi_label, table.name)
    metric = labelled.task.decision_metric if labelled else None
    return Suggested(table, page, paths, cells, metric, scores)


def _open_labelled(options: SuggestOptions) -> ImageDataset | None:
    if not options.labelled:
        return None
    root, keys = options.labelled[0], options.keys
    if len(options.labelled) > 1:
        tables = [os.path.abspath(os.path.expanduser(table)) for table in options.labelled]
        require(all(map(os.path.isfile, tables)), "Give one labelled dataset, or several tables.")
        root = os.path.commonpath(list(map(os.path.dirname, tables)))
        keys = keys | {"label_file": [os.path.relpath(table, root) for table in tables]}
    dataset = ImageDataset(root, "all", **keys)
    require(
        issubclass(task_type(dataset.task), Classification),
        f"suggest works with classes, but {root} has numbers or several outputs.",
    )
    logger.info(f"Labelled:   {dataset}")
    return dataset


def _skipped_paths(sources: Sequence[str]) -> set[str]:
    """Returns the images that earlier rounds offered, and that were left without a label."""
    paths = set()
    for source in (name for name in sources if name.lower().endswith(".csv")):
        with contextlib.suppress(UserError, OSError), open(source, "rb") as file:
            if ROUND_TITLES[-1].encode() in file.readline(200):
                paths |= {row.path for row in read_corrections(source).rows if not row.label}
    return paths


def _sample(
    files: ImageFiles, dataset: ImageDataset | None, skipped: set[str], options: SuggestOptions
) -> np.ndarray:
    """Returns a random sample of the different files still to label. It barely changes by round."""
    digests, firsts = np.unique(files.content_digests, return_index=True)
    # A table cannot hold a name that is not valid text.
    is_out = [path in skipped or not _is_text(path) for path in map(files.path, range(len(files)))]
    taken = [np.zeros(1, np.uint64), files.content_digests[is_out]]  # 0 is an unreadable file's
    is_new = ~np.isin(
        digests, np.concatenate([*taken, *([dataset.content_digests] if dataset else [])])
    )
    order = scramble(options.seed, digests[is_new]).argsort()[: max(options.sample, options.count)]
    part = f", of which a sample of {len(order):,} is used" if len(order) < is_new.sum() else ""
    logger.info(f"Unlabelled: {is_new.sum():,} different images in {options.folder}{part}")
    return firsts[is_new][order]


def _is_text(path: str) -> bool:
    return path.encode(errors="replace").decode() == path


def _without_copies(
    files: ImageFiles,
    pool: np.ndarray,
    features: torch.Tensor,
    labelled: Labelled | None,
    weights: torch.Tensor | None,
) -> Iterator[int]:
    """Yields the picks' indices, except for resized or recompressed copies of chosen images."""
    chosen = labelled.features if labelled else features[:0]
    images: list[tuple[ImageSource, int]] = (
        [(labelled.dataset, index) for index in labelled.indices.tolist()] if labelled else []
    )
    units = F.normalize(chosen)
    for row in in_picking_order(features, chosen, weights):
        image, unit = (files, pool.item(row)), F.normalize(features[row : row + 1])
        similarities, nearest = (units @ unit[0]).topk(min(_NEIGHBOURS, len(units)))
        if not any(_are_copies(image, images[n]) for n in nearest[similarities > _ALIKE]):
            images.append(image)
            units = torch.cat([units, unit])
            yield image[1]


def _are_copies(*images: tuple[ImageSource, int]) -> bool:
    one, other = (source.open(index).legible() for source, index in images)
    width, height = map(min, one.size, other.size)
    details = (detail_of(picture, (width, height)) for picture in (one, other))
    return same_picture(next(details), next(details), one.size != other.size)
