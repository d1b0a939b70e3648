"""Finding the images in a folder."""

import os
from collections.abc import Callable
from typing import NamedTuple

from classifiers.data import limits
from classifiers.data.storage.base import Storage
from classifiers.runtime.images.file_names import IMAGE_SUFFIXES, OTHER_SUFFIXES, is_hidden
from classifiers.runtime.images.general import SIGNATURE_BYTES, has_image_signature
from classifiers.utils.errors import UserError


class Entries(NamedTuple):
    folders: list[str]
    images: list[str]
    others: list[str]


def list_folder(storage: Storage, folder: str) -> Entries:
    """Sorted names, without hidden and system entries.

    A file with an image's suffix counts unopened, so that a damaged one is reported rather than
    dropped. A file with an unknown suffix, or none, counts if it starts like an image.
    """
    entries = Entries([], [], [])
    for name, is_folder in storage.children(folder):
        if is_hidden(name):
            continue
        if (lower := name.lower()).endswith(IMAGE_SUFFIXES) and not is_folder:
            entries.images.append(name)
            continue
        path = os.path.join(folder, name)
        if is_folder or (is_folder is None and os.path.isdir(path)):
            entries.folders.append(name)
        elif not lower.endswith(OTHER_SUFFIXES) and _starts_like_image(storage, path):
            entries.images.append(name)
        elif is_folder is None and not os.path.exists(path):
            raise UserError(f"{path} is a link to nothing. Mend it or remove it.")
        else:
            entries.others.append(name)
    for names in entries:
        names.sort()
    return entries


def _starts_like_image(storage: Storage, path: str) -> bool:
    try:
        return storage.is_file(path) and has_image_signature(
            storage.read_start(path, SIGNATURE_BYTES)
        )
    except OSError:
        return False


def holds_images(
    storage: Storage, folder: str, depth: int = 4, searched: dict[str, int] | None = None
) -> bool:
    """Looks `depth` folders down. Links can lead to one folder in very many ways, so `searched`
    keeps the depth to which each has been looked into."""
    searched = {} if searched is None else searched
    if searched.get(real := os.path.realpath(folder), -1) >= depth:
        return False
    searched[real] = depth
    entries = list_folder(storage, folder)
    below = (os.path.join(folder, name) for name in entries.folders if depth)
    return bool(entries.images) or any(
        holds_images(storage, path, depth - 1, searched) for path in below
    )


def find_images(
    storage: Storage,
    root: str,
    folder: str,
    visit: Callable[[str], None] = lambda path: None,
    seen: set[str] | None = None,
    others: list[str] | None = None,
) -> list[str]:
    """The images under `root/folder`, as paths from `root`.

    Links are followed, but not upwards, and not to a folder that was already searched. The paths
    of the files that are no images are added to `others`.
    """
    limits.check_depth(root, folder)
    path = os.path.join(root, folder)
    real = os.path.realpath(path)
    seen = set() if seen is None else seen
    upwards = folder and (os.path.realpath(root) + os.sep).startswith(real.rstrip(os.sep) + os.sep)
    if real in seen or upwards:
        return []
    if not seen and folder:
        seen.add(os.path.realpath(os.path.dirname(path)))
    seen.add(real)
    visit(path)
    entries, prefix = list_folder(storage, path), f"{folder}/" if folder else ""
    images = [prefix + name for name in entries.images]
    if others is not None:
        others += [prefix + name for name in entries.others]
    for name in entries.folders:
        images += find_images(storage, root, prefix + name, visit, seen, others)
    return sorted(images) if entries.folders else images
