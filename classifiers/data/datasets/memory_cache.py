"""Caches decoded images in memory, up to a limit, without changing any pixel of a sample."""

import threading
from collections.abc import Callable

import numpy as np

from classifiers.data.images.picture import TurboJpegPicture
from classifiers.runtime.images.colour import Region
from classifiers.runtime.images.picture import DecodedPicture, DeepPicture, JpegPicture, Picture

_OVERHEAD = 1000  # bytes of Python objects for each cached item


class MemoryCache:
    """Keeps the first images that it sees, until `limit` bytes are used.

    Nothing is evicted, because with shuffled data no image is more likely to be needed next.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._pictures: dict[int, Picture] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return MemoryCache, (self.limit,)

    def reserve(self, size: int) -> bool:
        """Counts `size` bytes as used if they fit, and returns whether they did."""
        with self._lock:
            fits = self.used + size + _OVERHEAD <= self.limit
            if fits:
                self.used += size + _OVERHEAD
            return fits

    def get(self, index: int, open_picture: Callable[[int], Picture]) -> Picture:
        """Returns the cached picture, or opens it and caches it if there is room."""
        if (picture := self._pictures.get(index)) is not None:
            return picture
        picture = open_picture(index)
        if isinstance(picture, JpegPicture) and self.reserve(len(picture.data)):
            picture = self._pictures[index] = _CachedJpeg(picture, self)
        elif isinstance(picture, DecodedPicture) and self.reserve(picture.pixels.nbytes):
            self._pictures[index] = picture
        elif isinstance(picture, DeepPicture):
            arrays = picture.view.values, picture.view.alpha
            if self.reserve(sum(array.nbytes for array in arrays if array is not None)):
                self._pictures[index] = picture
        return picture


class _CachedJpeg(TurboJpegPicture):
    """A JPEG that caches its whole decoded image at each reduction that a crop requests."""

    def __init__(self, picture: JpegPicture, cache: MemoryCache) -> None:
        super().__init__(picture.data, picture.header)
        self._uncached, self._cache = picture, cache
        self._frames: dict[int, np.ndarray] = {}

    def region(self, region: Region, reduction: int) -> np.ndarray:
        if reduction not in self._frames:
            size = 3 * -(-self.width // reduction) * -(-self.height // reduction)
            if not self._cache.reserve(size):
                return self._uncached.region(region, reduction)
            self._frames[reduction] = self._uncached.whole(reduction).copy()
        left, top, right, bottom = region
        return self._frames[reduction][top:bottom, left:right]
