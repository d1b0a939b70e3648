"""Finds and reads the image files at a path on disk."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import UnreadableImage
from .file_names import IMAGE_SUFFIXES, OTHER_SUFFIXES, is_hidden
from .general import SIGNATURE_BYTES, has_image_signature
from .inputs import File
from .memory import ALLOWANCE


def absolute_path(place: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(place))


def files_at(path: str) -> Iterator[File]:
    """Yields a file, or a folder's images in sorted order."""
    for file in sorted(_images_under(path)) if os.path.isdir(path) else [path]:
        yield file, functools.partial(_read, file)


def _images_under(root: str) -> Iterator[str]:
    """Follows links, but not upwards, and not to a folder that was already searched."""
    seen = set(Path(root).resolve().parents)
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        paths = (os.path.join(folder, name) for name in names if not is_hidden(name))
        yield from filter(_is_image, paths)


def _raise(error: OSError) -> None:
    raise error


def _is_image(path: str) -> bool:
    if path.lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        return not path.lower().endswith(OTHER_SUFFIXES) and _starts_like_image(path)
    except OSError:
        return False


def _starts_like_image(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return has_image_signature(file.read(SIGNATURE_BYTES))


def _read(path: str) -> bytes:
    try:
        is_large = os.path.getsize(path) > ALLOWANCE
        if os.path.isfile(path) and (not is_large or _starts_like_image(path)):
            return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(error.strerror or str(error)) from error
    raise UnreadableImage("not an image")
