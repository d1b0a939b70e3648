"""From a root to its catalog."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from classifiers.credentials import NOT_IN_A_ROOT, has_credentials
from classifiers.data.sources import storage
from classifiers.data.sources.catalog import Catalog
from classifiers.data.sources.fetching import fetching_once, local_copy, with_urls
from classifiers.data.sources.groups import groups_by_pattern
from classifiers.data.sources.index_cache import cached_scan
from classifiers.data.sources.layouts import scan
from classifiers.data.sources.mount import Mount
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.published import download_food101, is_food101
from classifiers.data.sources.store import is_url
from classifiers.data.sources.survey import LooseInStore
from classifiers.device.distributed import on_main
from classifiers.errors import UserError, require

_opened: ContextVar[dict[tuple, Catalog] | None] = ContextVar("opened", default=None)
_mounts: ContextVar[dict[str, Mount] | None] = ContextVar("mounts", default=None)


def name_root(root: str | os.PathLike[str]) -> str:
    """As a run records it: an absolute path, or a URL."""
    require(not has_credentials(root := os.fspath(root)), NOT_IN_A_ROOT)
    root = root.removeprefix("file://").removeprefix("local://")
    return root.rstrip("/") if is_url(root) else os.path.abspath(os.path.expanduser(root))


def resolve_root(root: str | os.PathLike[str]) -> str:
    """The path at which it is read. A URL is fetched for that."""
    return local_copy(name) if is_url(name := name_root(root)) else name


@contextlib.contextmanager
def reading_in_stores() -> Iterator[None]:
    """Within it, loose images in a store are a dataset too, at a request for each."""
    token = _mounts.set({})
    try:
        yield
    finally:
        _mounts.reset(token)


def mount_of(root: str) -> Mount | None:
    return (_mounts.get() or {}).get(root)


@contextlib.contextmanager
def scanning_once() -> Iterator[None]:
    """Within it each root is scanned once, so that all of its splits come from one listing."""
    token = _opened.set({})
    try:
        with fetching_once():
            yield
    finally:
        _opened.reset(token)


def open_catalog(
    root: str | os.PathLike[str],
    download: bool = False,
    options: ReadOptions | None = None,
    group_pattern: str | None = None,
) -> Catalog:
    path, options, opened = name_root(root), options or ReadOptions(), _opened.get()
    if opened and (path, options, group_pattern) in opened:
        return opened[path, options, group_pattern]
    if group_pattern is None:
        catalog = _scan_url(path, options) if is_url(path) else _scan(path, download, options)
    else:
        require(options.group_column is None, "Give group_column or group_pattern, not both.")
        catalog = open_catalog(path, download, options)
        groups = groups_by_pattern(catalog, path, group_pattern)
        catalog = dataclasses.replace(catalog, groups=groups)
    if opened is not None:
        opened[path, options, group_pattern] = catalog
    return catalog


def _scan_url(url: str, options: ReadOptions) -> Catalog:
    try:
        path = local_copy(url)
    except LooseInStore:
        if (mounts := _mounts.get()) is None:
            raise
        mount = mounts[url] = Mount(url)
        with storage.mounted(mount):
            return _renamed(lambda: scan(mount.root, options), mount.with_urls)
    return _renamed(lambda: _scan(path, False, options), with_urls)


def _renamed(read: Callable[[], Catalog], rename: Callable[[str], str]) -> Catalog:
    """What users see and runs record must not depend on where this machine has the files."""
    try:
        catalog = read()
    except UserError as error:
        error.args = (rename(str(error)),)
        raise
    return dataclasses.replace(
        catalog,
        base=rename(catalog.base),
        warnings=list(map(rename, catalog.warnings)),
        problems={split: rename(text) for split, text in catalog.problems.items()},
    )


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
