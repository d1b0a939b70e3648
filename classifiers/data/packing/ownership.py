"""Decides which files in a folder belong to a pack, and may be deleted when it is replaced."""

import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path

from classifiers.data.index.index_file import read_index
from classifiers.data.storage.pack import INDEX_NAME, OWNER
from classifiers.utils.errors import UserError


def files_of_pack(
    index: Path, sizes: Mapping[str, int], read: Callable[[str, int], bytes]
) -> set[str]:
    """Returns the name of the index, and of the files among `sizes` that are its shards.

    A user's copy of a shard is not included, nor is their own file under a shard's name. If the
    index is damaged or missing, no file is. `read` is as for `unfinished_shards`.
    """
    try:
        recorded = read_index(index).shards
    except UserError:
        return set()
    listed = {name: size for name, size in sizes.items() if recorded.get(name) == size}
    return {INDEX_NAME, *unfinished_shards(listed, read)}


def unfinished_shards(sizes: Mapping[str, int], read: Callable[[str, int], bytes]) -> set[str]:
    """Returns the files, among the names and `sizes` given, that an interrupted `pack` wrote.

    Such a pack has no index yet, so its shards are recognised by the owner in their first tar
    header. `read(name, count)` returns the first bytes of a file.
    """

    def has_pack_owner(name: str) -> bool:
        try:
            header = read(name, tarfile.BLOCKSIZE)
            return tarfile.TarInfo.frombuf(header, "utf-8", "replace").uname == OWNER
        except tarfile.TarError:
            return False

    return {
        name
        for name, size in sizes.items()
        if size <= 0 or (size >= tarfile.BLOCKSIZE and has_pack_owner(name))
    }
