"""Converts 8-bit Pillow images to RGB, one tile at a time so that no large copy is made."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

Region = tuple[int, int, int, int]  # left, top, right, bottom

BACKGROUND = (255, 255, 255)  # shows through transparent pixels
_TILE_PIXELS = 1 << 20


class RgbView:
    """A loaded Pillow image, whose regions are converted to RGB on demand."""

    def __init__(self, image: Image.Image) -> None:
        self.image, self.size = image, image.size

    def region(self, region: Region, reduction: int = 1) -> np.ndarray:
        """Returns a region of the image shrunk by `reduction`, as an H x W x 3 uint8 array.

        Each output pixel is the mean of a square of `reduction` x `reduction` pixels.
        """
        left, top, right, bottom = region
        width, height = self.size
        if region == (0, 0, width, height) and reduction == 1 and width * height <= _TILE_PIXELS:
            return np.asarray(self._rgb(self._tile(region)))
        pixels = np.empty((bottom - top, right - left, 3), np.uint8)
        for x0, y0, x1, y1 in tiles(region, reduction):
            ends = min(x1 * reduction, width), min(y1 * reduction, height)
            tile = self._rgb(self._tile((x0 * reduction, y0 * reduction, *ends)))
            tile = tile.reduce(reduction) if reduction > 1 else tile
            pixels[y0 - top : y1 - top, x0 - left : x1 - left] = np.asarray(tile)
        return pixels

    def _tile(self, box: Region) -> Image.Image:
        return self.image if box == (0, 0, *self.size) else self.image.crop(box)

    def _rgb(self, tile: Image.Image) -> Image.Image:
        if tile.has_transparency_data:
            white = Image.new("RGBA", tile.size, BACKGROUND)
            tile = Image.alpha_composite(white, tile.convert("RGBA"))
        return tile if tile.mode == "RGB" else tile.convert("RGB")


def tiles(region: Region, reduction: int) -> Iterator[Region]:
    """Splits a region into tiles of about a million pixels, counted before the reduction."""
    left, top, right, bottom = region
    area = max(_TILE_PIXELS // reduction**2, 1)
    width = max(min(right - left, area), 1)
    height = area // width
    for y in range(top, bottom, height):
        for x in range(left, right, width):
            yield x, y, min(x + width, right), min(y + height, bottom)
