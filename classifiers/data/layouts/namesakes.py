"""The keys that settle which file a row means, where several have its name."""

import os
from collections.abc import Iterable
from typing import Any

from classifiers.data.layouts.image_index import DERIVED_FOLDER, IMAGE_FOLDER

_MAX_CHOICES = 4


def choices_among(names: list[str], of_other_rows: Iterable[list[str]]) -> list[dict[str, Any]]:
    """For each of one row's namesakes, the key that selects it and its like in the other rows.

    Masks and thumbnails are not offered where there are photos.
    """
    if len({os.path.dirname(name) for name in names}) == 1:
        suffixes = {os.path.splitext(name)[1].lower() for name in names}
        return [{"image_suffix": suffix} for suffix in sorted(suffixes)]
    matches = [names, *of_other_rows]
    disputes = [apart for each in matches if len(apart := _folders_apart(each)) > 1]
    disputed = {folder for apart in disputes for folder in apart}
    agreed = {_outermost_free(each[0], disputed) for each in matches} - {None}
    rivals = {_photos_first(apart) for apart in disputes}
    choices = []
    for rank in range(min(max(map(len, rivals)), _MAX_CHOICES)):
        chosen = {each[min(rank, len(each) - 1)] for each in rivals}
        folders = sorted(chosen.union(filter(None, agreed)))
        choices.append({"image_folder": folders[0] if len(folders) == 1 else folders})
    return choices


def _folders_apart(names: list[str]) -> dict[str, bool]:
    """The outermost folders that tell files apart, such as `images` and `masks`, and whether each
    holds images that were derived from others."""
    paths = [name.split("/")[:-1] for name in names]
    shared = len(os.path.commonprefix(paths))
    apart = {}
    for path in paths:
        depth = shared + 1 + (path[shared : shared + 1] == [".."])
        apart["/".join(path[:depth]) or "."] = any(map(DERIVED_FOLDER.search, path[shared:]))
    return apart


def _photos_first(apart: dict[str, bool]) -> tuple[str, ...]:
    photos = [folder for folder, is_derived in apart.items() if not is_derived] or list(apart)
    return tuple(sorted(photos, key=lambda f: (not IMAGE_FOLDER.fullmatch(f.split("/")[-1]), f)))


def _outermost_free(name: str, disputed: set[str]) -> str | None:
    """The outermost folder of an image that has no disputed one in it. None if it is in one."""
    path = name.split("/")[:-1]
    folders = ["/".join(path[: depth + 1]) for depth in range(len(path))]
    if disputed.intersection(folders or ["."]):
        return None
    free = (f for f in folders if not any(other.startswith(f"{f}/") for other in disputed))
    return next(free, None)
