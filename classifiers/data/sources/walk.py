"""Finding the images in a folder."""

import os
from collections.abc import Callable
from typing import NamedTuple

from classifiers.data.images.general import has_image_signature
from classifiers.data.sources import storage
from classifiers.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".jpe", ".jfif", ".mpo", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".jp2"),
)
# Never opened to look for an image. Camera raw files look like TIFFs, but give only a thumbnail.
_OTHER_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".xml", ".xmp", ".md", ".tar", ".gz", ".zip"),
    *(".dng", ".cr2", ".nef", ".arw"),
)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"),
    *("$recycle.bin", "system volume information", "lost+found"),
}


class Entries(NamedTuple):
    folders: list[str]
    images: list[str]
    others: list[str]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def list_folder(folder: str) -> Entries:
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
        elif not lower.endswith(_OTHER_SUFFIXES) and _starts_like_image(path):
            entries.images.append(name)
        elif is_folder is None and not os.path.exists(path):
            raise UserError(f"{path} is a link to nothing. Mend it or remove it.")
        else:
            entries.others.append(name)
    for names in entries:
        names.sort()
    return entries


def _starts_like_image(path: str) -> bool:
    try:
        return storage.is_file(path) and has_image_signature(storage.read_start(path, 64))
    except OSError:
        return False


def holds_images(folder: str, depth: int = 4) -> bool:
    entries = list_folder(folder)
    below = (os.path.join(folder, name) for name in entries.folders if depth)
    return bool(entries.images) or any(holds_images(path, depth - 1) for path in below)


def find_images(
    root: str,
    folder: str,
    visit: Callable[[str], None] = lambda path: None,
    seen: set[str] | None = None,
) -> list[str]:
    """The images under `root/folder`, as paths from `root`.

    Links are followed, but not upwards, and not to a folder that was already searched.
    """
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
    entries, prefix = list_folder(path), f"{folder}/" if folder else ""
    found = [prefix + name for name in entries.images]
    for name in entries.folders:
        found += find_images(root, prefix + name, visit, seen)
    return sorted(found) if entries.folders else found
