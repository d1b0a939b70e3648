"""`ImageDataset`: one split of whatever lies at a root."""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.checkpoint.card import MULTI_LABEL
from classifiers.data.images import Picture, read_file
from classifiers.data.labels import class_name, map_classes
from classifiers.data.sources.catalog import SPLITS, TEST, TRAIN, VAL, Catalog, split_named
from classifiers.data.sources.index_cache import cached_scan
from classifiers.data.sources.memory_cache import MemoryCache
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.published import download_food101, is_food101
from classifiers.data.sources.shards import ShardReader
from classifiers.data.sources.source import ImageSource
from classifiers.data.transforms import Transform
from classifiers.device.distributed import on_main
from classifiers.errors import UserError, require

logger = logging.getLogger(__name__)
DEFAULT_HOLDOUT = 0.2
_SIZES_IN_FINGERPRINT = 4096
_opened: ContextVar[dict[tuple[str, ReadOptions], Catalog] | None] = ContextVar(
    "opened", default=None
)


def resolve_root(root: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(root))


@contextlib.contextmanager
def scanning_once() -> Iterator[None]:
    """Within it each root is scanned once, so that all of its splits come from one listing."""
    token = _opened.set({})
    try:
        yield
    finally:
        _opened.reset(token)


def open_catalog(
    root: str | os.PathLike[str], download: bool = False, options: ReadOptions | None = None
) -> Catalog:
    options = options or ReadOptions()
    path, opened = resolve_root(root), _opened.get()
    if opened and (path, options) in opened:
        return opened[path, options]
    if download:
        on_main(lambda: None if is_food101(path) else download_food101(path))
    fetch = (
        " dataloader.train.dataset.download=true fetches it." if path.endswith("food-101") else ""
    )
    require(
        os.path.exists(path),
        f"There is no dataset at {path}. To train, set dataloader.train.dataset.root=PATH, or "
        f"DETECTRON2_DATASETS to the folder that holds your datasets.{fetch}",
    )
    catalog = cached_scan(path, options)
    for warning in catalog.warnings:
        _warn_once(warning)
    if opened is not None:
        opened[path, options] = catalog
    return catalog


@functools.lru_cache(64)
def _warn_once(message: str) -> None:
    logger.warning(message)


class ImageDataset(ImageSource):
    """The images of one split of `root`, whose layout is recognised by itself.

    Args:
        split: `train`, `val`, `test` or `all`. `val` and `test` stand in for each other where only
            one exists, and mean the hold-out where neither does. None is `val`.
        transform: one of ours for the fast path, or any callable that takes a Pillow image.
        classes: the names to number the labels by. By default, those of the training images.
        holdout: the share of an unsplit root that is kept for validation. By default, 0.2.
        download: fetch Food-101 into `root` if it is not there.
        cache_mb: keep decoded images in memory, up to this many megabytes in each process.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str | None = "train",
        transform: Transform | Callable | None = None,
        classes: Sequence[str] | None = None,
        holdout: float | None = None,
        download: bool = False,
        cache_mb: float = 0,
        *,
        layout: str = "auto",
        label_pattern: str | None = None,
        path_column: str | int | None = None,
        label_column: str | int | Sequence[str | int] | None = None,
        split_column: str | int | None = None,
        group_column: str | int | None = None,
        multi_label: bool | None = None,
        label_separator: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.root, self.transform = resolve_root(root), transform
        self.holdout = DEFAULT_HOLDOUT if holdout is None else holdout
        require(0 <= self.holdout < 1, f"holdout is a share, from 0 to below 1, not {holdout}.")
        is_one = label_column is None or isinstance(label_column, str | int)
        columns: Any = (
            path_column,
            label_column if is_one else tuple(label_column),
            split_column,
            group_column,
        )  # type: ignore[arg-type]
        self.options = ReadOptions(
            layout, label_pattern, *columns, multi_label, label_separator, encoding
        )  # type: ignore
        self.catalog = catalog = open_catalog(root, download, self.options)
        self.split, mask = select_split(catalog, split or "val", self.holdout)
        self.rows = np.flatnonzero(mask).astype(np.int32)
        labels = catalog.labels[self.rows]
        if (sets := catalog.label_sets) is None:
            if classes is None:
                trained = catalog.labels[catalog.splits == TRAIN]
                own = labels if self.split == "all" or not len(trained) else trained
                classes = [catalog.classes[label] for label in _distinct(own)]
            self.classes = [class_name(str(name)) for name in classes]
            self.labels = map_classes(catalog.classes, self.classes, _distinct(labels))[labels]
        else:
            self.task = MULTI_LABEL
            self.classes = [class_name(str(name)) for name in classes or catalog.classes]
            used = sorted({label for n in _distinct(labels) for label in sets[n]})
            positions = map_classes(catalog.classes, self.classes, used)
            rows = np.zeros((len(sets), len(self.classes)), np.uint8)
            for n in _distinct(labels):
                rows[n, positions[sets[n]]] = 1
            self.labels = rows[labels]
        self._base = os.fsencode(os.path.join(catalog.base, ""))
        self._shards = ShardReader(catalog) if catalog.shards else None
        self.cache = MemoryCache(int(cache_mb * 1e6)) if cache_mb > 0 else None

    def __str__(self) -> str:
        part = "all of it" if self.split == "all" else f"split {self.split}"
        if self.catalog.is_unsplit and self.split != "all":
            part = (
                f"{'the' if self.split != 'train' else 'all but the'} {self.holdout:.0%} hold-out"
            )
            part = part if self.holdout else "all of it"
        if self.task == MULTI_LABEL:
            counts = f"{len(self):,} images with any of {len(self.classes):,} labels"
        else:
            counts = f"{len(self):,} images in {len(_distinct(self.labels)):,} classes"
        return f"{counts} from {self.root} ({self.catalog.layout}; {part})"

    def path(self, index: int) -> str:
        return self.catalog.path(self.rows[index])

    def surrounds(self, path: str | os.PathLike[str]) -> bool:
        """Whether `path` is inside the root or, for a table, inside a folder of its images."""
        folders = {self.root}
        if os.path.isfile(self.root):
            above = Path(self.root).parents
            folders = {
                f
                for f in set(map(os.path.dirname, self.catalog.image_files()))
                if Path(f) not in above
            }
        return any(Path(path).resolve().is_relative_to(os.path.realpath(f)) for f in folders)

    def read(self, index: int) -> bytes:
        if self._shards:
            return self._shards.read(self.rows.item(index))
        return read_file(self._file(index))

    def open(self, index: int) -> Picture:
        return self.cache.get(index, super().open) if self.cache else super().open(index)

    def _file(self, index: int) -> bytes:
        name = self.catalog.name(self.rows.item(index))
        return name if name.startswith(b"/") else self._base + name

    def stored_size(self, index: int) -> int:
        if self._shards:
            return int(self.catalog.places[self.rows[index], 2])
        try:
            return os.path.getsize(self._file(index))
        except OSError:
            return 0

    def fingerprint(self) -> str:
        """Changes with any name or label, and with the sizes of an even sample of the files."""
        digest = hashlib.sha256(repr(self.classes).encode())
        digest.update(self.labels.data)
        digest.update(self.catalog.draws[self.rows].data)
        sample = range(0, len(self), -(-len(self) // _SIZES_IN_FINGERPRINT))
        digest.update(repr([self.stored_size(index) for index in sample]).encode())
        return digest.hexdigest()[:16]


def _distinct(labels: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bincount(labels)).tolist()


def select_split(catalog: Catalog, name: str, holdout: float) -> tuple[str, np.ndarray]:
    """The split that `name` stands for in this catalog, and a mask of its images."""
    if name == "all":
        return name, np.ones(len(catalog), bool)
    wanted = split_named(name)
    if wanted is None:
        raise UserError(f"split must be train, val, test or all, not {name!r}.")
    if SPLITS[wanted] in catalog.problems:
        raise UserError(catalog.problems[SPLITS[wanted]])
    if catalog.is_unsplit:
        held = catalog.held_out(holdout)
        require(
            wanted == TRAIN or held.any(),
            f"{catalog.base} has no validation split, and a hold-out of {holdout:.0%} of its "
            f"{len(catalog)} images is empty. Add images, raise dataloader.train.dataset.holdout, "
            "or set dataloader.test.dataset.root.",
        )
        return ("train", ~held) if wanted == TRAIN else ("val", held)
    for split in [wanted] if wanted == TRAIN else [wanted, VAL, TEST]:
        if (mask := catalog.splits == split).any():
            return SPLITS[split], mask
    raise UserError(catalog.problems.get("val") or f"{catalog.base} has no {name} split.")
