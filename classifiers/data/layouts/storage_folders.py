"""Recognising folders that only store images, and so are not classes."""

import re
from collections.abc import Collection

from classifiers.data.layouts.image_index import IMAGE_FOLDER

_PART = re.compile(r"(.*[-_ .])?(part|batch|chunk|shard|images?|imgs?|folder)[-_ .]?\d+", re.I)
# Folders that are named by a camera, by the day, or by what was photographed or filmed in one go.
_ORIGIN = re.compile(
    r"1\d\d[A-Z_][A-Z\d_]{4}|(19|20)\d\d([-_.][01]\d[-_.][0-3]\d|[01]\d__)"
    r"|(?i:(patient|study|series|station|session|video)[-_ .]?\d+)"
)


def only_store_images(names: Collection[str]) -> bool:
    """Whether folders are parts, such as `part_1` or `100CANON`, or one is called `images`."""
    parts = [name for name in names if _PART.fullmatch(name) or _ORIGIN.fullmatch(name)]
    has_parts = 2 * len(parts) > len(names)
    return has_parts or (len(names) < 6 and any(map(IMAGE_FOLDER.fullmatch, names)))
