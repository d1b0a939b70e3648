"""Reading the labels of ImageNet's validation images from its development kit."""

import gzip
import io
import os
import re
import tarfile
import zlib
from typing import IO

from classifiers.data import limits
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.storage.base import Storage
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.zip_archive import archive_file
from classifiers.utils.errors import UserError

_DEVKIT_FILES = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")


def labels_from_devkit(
    builder: ScanBuilder, folders: list[str], stems: list[str]
) -> tuple[str, dict[str, str]] | None:
    """Returns the path of a devkit in `folders`, and the WordNet id of each image, by its stem.

    The devkit's class numbers are not positions among the sorted ids, so `meta.mat` is needed.
    """
    from scipy.io import loadmat

    names = ((f, name) for f in folders for name, _ in sorted(builder.storage.children(f)))
    kits = [os.path.join(f, name) for f, name in names if "devkit_t12" in name and name[0] != "."]
    if not kits:
        return None
    builder.watch(kit := kits[0])
    storage = storage_at(kit) if archive_file(kit) == kit else builder.storage
    try:
        meta, truth = (_devkit_file(storage, kit, name) for name in _DEVKIT_FILES)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset[0]): str(synset[1]) for synset in synsets}
        answers = [wnids[int(number)] for number in truth.split()]
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        tarfile.TarError,
        zlib.error,
        RecursionError,
    ) as error:
        if isinstance(error, limits.OverLimit):
            raise
        raise UserError(f"The devkit {kit} is damaged ({error!r}). Download it again.") from error
    # By the number in each name rather than by position, so that a missing file shifts nothing.
    numbers = {
        stem: int(match[0]) for stem in stems if (match := re.search(r"(?<!\d)\d{1,18}$", stem))
    }
    return kit, {stem: answers[n - 1] for stem, n in numbers.items() if 1 <= n <= len(answers)}


def _devkit_file(storage: Storage, kit: str, name: str) -> bytes:
    if storage.is_folder(kit):
        with storage.open_file(os.path.join(kit, "data", name)) as file:
            return _read_at_most(file, limits.MAX_DEVKIT_FILE_BYTES, f"{name} in {kit}")
    with storage.open_file(kit) as file:
        data = _read_at_most(file, limits.MAX_DEVKIT_BYTES, kit)
    if data.startswith(b"\x1f\x8b"):
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as unpacked:
            data = _read_at_most(unpacked, limits.MAX_DEVKIT_BYTES, kit)
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            if member.name.endswith(f"/{name}") and (content := archive.extractfile(member)):
                return _read_at_most(content, limits.MAX_DEVKIT_FILE_BYTES, f"{name} in {kit}")
    raise KeyError(name)


def _read_at_most(stream: IO[bytes] | gzip.GzipFile, limit: int, name: str) -> bytes:
    data = stream.read(limit + 1)
    limits.check_limit(len(data), limit, name, "bytes", "It is not ImageNet's devkit.")
    return data
