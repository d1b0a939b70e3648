"""Keeps this machine's paths out of a pack, which is made to be handed on.

In a pack's index a digest stands in for the dataset's folder. The real paths stay in this
machine's cache, so that predictions and corrections made here still name the original files.
Anywhere else, an image's path starts from the pack's folder, and the digest still recognises the
original paths in corrections.
"""

import dataclasses
import functools
import hashlib
import logging
import os
import re
from itertools import accumulate
from pathlib import Path

import numpy as np

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.index_file import BadIndex, read_index, write_index
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import UserError

logger = logging.getLogger(__name__)
_HASH_DIGITS = 16
_PLACEHOLDER = re.compile(r"dataset-([0-9a-f]{32})")  # a salt, and the salted hash of the folder
_FOLDERS_OF_A_PATH = re.compile(r"(?<!\S)(?:\w+:/)?/(?:[^\s/]+/)+")


def without_source_paths(catalog: Catalog) -> Catalog:
    """The catalog for a pack's index, in which no folder, name or message is an absolute path."""
    salt = _short_hash(catalog.fingerprint)
    names = _relative_names(catalog)
    return dataclasses.replace(
        catalog,
        base=f"dataset-{salt}{_short_hash(salt + catalog.base)}",
        names=np.frombuffer(b"".join(names), np.uint8),
        bounds=np.fromiter(accumulate(map(len, names), initial=0), np.int64),
        problems={
            split: _FOLDERS_OF_A_PATH.sub("", text.replace(catalog.base, "dataset"))
            for split, text in catalog.problems.items()
        },
    )


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:_HASH_DIGITS]


def name_in_source(catalog: Catalog, path: str) -> str | None:
    """Returns the rest of `path`, if it starts with the folder that has the `source_digest`."""
    salt, digest = catalog.source_digest[:_HASH_DIGITS], catalog.source_digest[_HASH_DIGITS:]
    for slash in re.finditer("/", path) if digest else ():
        if _short_hash(salt + path[: slash.start()]) == digest:
            return path[slash.end() :]
    return None


def _relative_names(catalog: Catalog) -> list[bytes]:
    """Returns the images' names without any absolute path.

    An image that a table names by an absolute path becomes `outside/N/FILE`, where N numbers the
    folders. So does an absolute path that is disguised by leading `../` or a missing first slash.
    """
    names: list[bytes] = []
    numbers: dict[bytes, int] = {}
    is_folder = functools.cache(os.path.isdir)
    for name in map(catalog.name, range(len(catalog))):
        folder, file = os.path.split(name)
        from_top = b"/" + re.sub(rb"^(\.\.(/|$))+", b"", folder)
        if os.path.isabs(name) or (is_folder(from_top) and os.path.exists(from_top + b"/" + file)):
            name = b"outside/%d/%s" % (numbers.setdefault(folder, len(numbers)), file)
        names.append(name)
    return names


def remember_source_paths(private: Catalog, public: Catalog) -> None:
    """Saves the catalog `private` in the cache, for the pack whose index is `public`."""
    try:
        write_index(_cache_file(public), private)
    except UserError as error:  # the pack works without it
        logger.debug(f"The paths of the pack's images are not cached: {error}")


def with_source_paths(catalog: Catalog) -> Catalog:
    """Undoes `without_source_paths` if the pack was made here. Returns other catalogs unchanged."""
    if not (placeholder := _PLACEHOLDER.fullmatch(catalog.base)):
        return catalog
    try:
        private = read_index(_cache_file(catalog))
    except BadIndex:
        private = None
    if private is None or len(private) != len(catalog):
        return dataclasses.replace(catalog, base=catalog.shard_folder, source_digest=placeholder[1])
    return dataclasses.replace(
        catalog, base=private.base, names=private.names, bounds=private.bounds
    )


def _cache_file(public: Catalog) -> Path:
    return cache_folder() / "pack_paths" / f"{public.base}.index"
