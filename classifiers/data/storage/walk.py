"""Finding the images in a folder."""

import os
from collections.abc import Callable
from typing import NamedTuple

from classifiers.data import limits
from classifiers.data.images.general import SIGNATURE_BYTES, has_image_signature
from classifiers.data.storage.base import Storage
from classifiers.utils.errors import UserError

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".jpe", ".jfif", ".mpo", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".jp2", *DICOM_SUFFIXES),
)
# Never opened to look for an image. Camera raw files look like TIFFs, but give only a thumbnail.
_OTHER_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".xml", ".xmp", ".md", ".tar", ".gz", ".zip"),
    *(".dng", ".cr2", ".nef", ".arw"),
)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"),
    *("$recycle.bin", "system volume information", "lost+found", "dicomdir"),
}


class Entries(NamedTuple):
    folders: list[str]
    images: list[str]
    others: list[str]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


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
        elif not lower.endswith(_OTHER_SUFFIXES) and _starts_like_image(storage, path):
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
