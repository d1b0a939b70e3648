"""Turns a dataset's root, which is a path or a URL, into its catalog."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from omegaconf import flag_override

from classifiers.config.nodes import parameters_of, target_of, walk
from classifiers.data.datasets.digest_cache import catalog_digests
from classifiers.data.datasets.groups import groups_by_pattern
from classifiers.data.datasets.index_cache import cached_scan
from classifiers.data.datasets.patients import read_with_patients
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.index.relabel import relabel
from classifiers.data.layouts.published import download_food101, is_food101
from classifiers.data.layouts.registry import layouts_named
from classifiers.data.layouts.scan import scan
from classifiers.data.storage.base import Storage
from classifiers.data.storage.kinds import storage_at, storage_of
from classifiers.data.storage.pack_paths import with_source_paths
from classifiers.data.storage.remote.copies import Copy, with_urls
from classifiers.data.storage.remote.fetching import fetch_together, local_copy
from classifiers.data.storage.remote.mount import Mount
from classifiers.data.storage.remote.survey import LooseInStore
from classifiers.device.distributed import on_main
from classifiers.utils.credentials import NOT_IN_A_ROOT, has_credentials
from classifiers.utils.errors import UserError, require
from classifiers.utils.links import is_link, public_name
from classifiers.utils.urls import is_url


def name_root(root: str | os.PathLike[str]) -> str:
    """Returns the root as a run records it: an absolute path, or a URL without any secret."""
    require(not has_credentials(root := os.fspath(root)), NOT_IN_A_ROOT)
    if is_link(root):
        return public_name(root)
    root = root.removeprefix("file://").removeprefix("local://")
    return root.rstrip("/") if is_url(root) else os.path.abspath(os.path.expanduser(root))


class RemoteDatasetError(UserError):
    """A fault in a remote dataset. It names the URL, where its cause names a local copy."""

    def __init__(self, cause: UserError | str, to_urls: Callable[[str], str] = str) -> None:
        super().__init__(to_urls(str(cause)))


class DatasetOpener:
    """Opens roots for one job, and remembers them.

    Datasets that are given the same opener scan each root once and fetch each URL once. So all
    splits come from one listing and one version, even if the dataset changes in the meantime.

    Args:
        mount_stores: accept loose images in a remote store, which cost a request each to read.
    """

    def __init__(self, mount_stores: bool = False) -> None:
        self._mount_stores = mount_stores
        self._catalogs: dict[tuple[str, ReadOptions, str | None], Catalog] = {}
        self._scans: dict[tuple[str, ReadOptions], Catalog] = {}
        self._digests: dict[tuple[str, str], np.ndarray] = {}
        self._copies: dict[str, Copy] = {}
        self._mounts: dict[str, Mount] = {}

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return DatasetOpener, (self._mount_stores,)  # a worker process needs none of the catalogs

    def local_path(self, root: str | os.PathLike[str]) -> str:
        """Returns the path at which `root` is read. A URL is fetched first."""
        return local_copy(name, self._copies) if is_url(name := name_root(root)) else name

    def fetch_together(self, roots: Iterable[str | os.PathLike[str]]) -> None:
        """Gives all ranks the same version of each URL among `roots`. All ranks must call it."""
        fetch_together(map(name_root, roots), self._copies)

    def open_catalog(
        self,
        root: str | os.PathLike[str],
        download: bool = False,
        options: ReadOptions | None = None,
        group_pattern: str | None = None,
    ) -> Catalog:
        """Returns the catalog of `root`. The arguments are those of `ImageDataset`."""
        name, options = name_root(root), options or ReadOptions()
        layouts_named(options.layout)  # refuses an unknown layout before anything is fetched
        if (key := (name, options, group_pattern)) in self._catalogs:
            return self._catalogs[key]
        if group_pattern is not None:
            require(
                "group_column" not in dict(options.columns()),
                "Give group_column or group_pattern, not both.",
            )
            catalog = self._read(name, download, options)
            groups = groups_by_pattern(catalog, name, group_pattern)
            chosen = {k: value for k, value in catalog.chosen.items() if k != "group_column"}
            catalog = dataclasses.replace(catalog, groups=groups, chosen=chosen)
        else:
            read = functools.partial(self._read, name, download)
            catalog = read_with_patients(read, options, name, self.storage_of)
        self._catalogs[key] = catalog
        return catalog

    def storage_of(self, root: str, catalog: Catalog) -> Storage:
        """Returns the storage that holds the images of a catalog that was opened from `root`."""
        return self._mounts.get(root) or storage_of(catalog)

    def with_digests(self, catalog: Catalog, root: str, read: Callable[[int], bytes]) -> Catalog:
        """Returns the catalog with the digest of each file. All splits get the same digests."""
        if len(catalog.digests):
            return catalog
        if (key := (root, catalog.fingerprint)) not in self._digests:
            self._digests[key] = catalog_digests(catalog, root, np.arange(len(catalog)), read)
        return dataclasses.replace(catalog, digests=self._digests[key])

    def _read(self, root: str, download: bool, options: ReadOptions) -> Catalog:
        """Returns the catalog with only those groups that the layout gives."""
        if (key := (root, options)) not in self._scans:
            if is_url(root):
                catalog = self._scan_url(root, options)
            else:
                catalog = _scan_path(root, download, options)
            self._scans[key] = relabel(catalog, options.label_map)
        return self._scans[key]

    def _scan_url(self, url: str, options: ReadOptions) -> Catalog:
        try:
            path = self.local_path(url)
        except LooseInStore:
            if not self._mount_stores:
                raise
        else:
            return _under_url(lambda: _scan_path(path, False, options), with_urls)
        mount = self._mounts[url] = Mount(url)
        try:
            return _under_url(lambda: scan(mount.root, options, mount), mount.with_urls)
        finally:
            if mount.failure:  # a layout may have taken it for a missing file
                raise mount.failure


@contextlib.contextmanager
def sharing_opener(config: Any, opener: DatasetOpener | None = None) -> Iterator[None]:
    """Makes `opener` an argument of each dataset in `config` that takes one.

    By default, a new opener is used. The argument is removed again at the end, so that it never
    reaches a saved config.
    """
    opener = opener or DatasetOpener()
    datasets = [node for _, node in walk(config) if _takes_opener(target_of(node))]
    for dataset in datasets:
        with flag_override(dataset, "allow_objects", True):
            dataset.opener = opener
    try:
        yield
    finally:
        for dataset in datasets:
            dataset.pop("opener", None)


def _takes_opener(target: Any) -> bool:
    """Whether it is a class with that argument, or one that passes `**keys` to such a parent."""
    for parent in target.__mro__[:-1] if isinstance(target, type) else ():
        parameters = parameters_of(parent)
        if "opener" in parameters:
            return parameters["opener"].annotation == DatasetOpener | None
        if "**" not in parameters:
            break
    return False


def _under_url(read: Callable[[], Catalog], to_urls: Callable[[str], str]) -> Catalog:
    """Reads a catalog and names it by its URL, so that runs do not record the cache's paths."""
    try:
        catalog = read()
    except UserError as error:
        raise RemoteDatasetError(error, to_urls) from error
    return dataclasses.replace(
        catalog,
        base=to_urls(catalog.base),
        warnings=list(map(to_urls, catalog.warnings)),
        problems={split: to_urls(text) for split, text in catalog.problems.items()},
    )


def _scan_path(path: str, download: bool, options: ReadOptions) -> Catalog:
    storage = storage_at(path, options)
    if download:
        on_main(lambda: None if is_food101(storage, path) else download_food101(path))
    can_download = path.endswith("food-101")
    hint = " dataloader.train.dataset.download=true fetches it." if can_download else ""
    require(
        os.path.exists(path) or storage.is_folder(path) or storage.is_file(path),
        lambda say: f"There is no dataset at {path}. To train, set {say.root}, or "
        f"DETECTRON2_DATASETS to the folder that holds your datasets.{hint}",
    )
    return with_source_paths(cached_scan(path, options))
