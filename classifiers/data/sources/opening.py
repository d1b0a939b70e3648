"""From a root to its catalog."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from contextvars import ContextVar

from classifiers.data.sources import storage
from classifiers.data.sources.catalog import Catalog
from classifiers.data.sources.groups import groups_by_pattern
from classifiers.data.sources.index_cache import cached_scan
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.published import download_food101, is_food101
from classifiers.device.distributed import on_main
from classifiers.errors import require

_opened: ContextVar[dict[tuple, Catalog] | None] = ContextVar("opened", default=None)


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
    root: str | os.PathLike[str],
    download: bool = False,
    options: ReadOptions | None = None,
    group_pattern: str | None = None,
) -> Catalog:
    path, options, opened = resolve_root(root), options or ReadOptions(), _opened.get()
    if opened and (path, options, group_pattern) in opened:
        return opened[path, options, group_pattern]
    if group_pattern is None:
        catalog = _scan(path, download, options)
    else:
        require(options.group_column is None, "Give group_column or group_pattern, not both.")
        catalog = open_catalog(path, download, options)
        groups = groups_by_pattern(catalog, path, group_pattern)
        catalog = dataclasses.replace(catalog, groups=groups)
    if opened is not None:
        opened[path, options, group_pattern] = catalog
    return catalog


def _scan(path: str, download: bool, options: ReadOptions) -> Catalog:
    if download:
        on_main(lambda: None if is_food101(path) else download_food101(path))
    fetch = (
        " dataloader.train.dataset.download=true fetches it." if path.endswith("food-101") else ""
    )
    require(
        os.path.exists(path) or storage.is_folder(path) or storage.is_file(path),
        f"There is no dataset at {path}. To train, set dataloader.train.dataset.root=PATH, or "
        f"DETECTRON2_DATASETS to the folder that holds your datasets.{fetch}",
    )
    return cached_scan(path, options)
