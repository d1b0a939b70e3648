"""From a Pillow image of any mode to 8-bit RGB, a tile at a time: whole copies would be large."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

Region = tuple[int, int, int, int]  # left, top, right, bottom

BACKGROUND = (255, 255, 255)  # shows through transparent pixels
_TILE_PIXELS = 1 << 20
_BITS_PER_SAMPLE_TAG = 258


class RgbView:
    """A loaded image, whose regions are converted as they are asked for."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self._is_deep = image.mode.startswith("I") or image.mode == "F"
        if self._is_deep:
            tiles = (_values(self._crop(box)) for box in _tiles((0, 0, *image.size), 1))
            spans = np.array([(values.min(), values.max()) for values in tiles])
            self._low, self._high = float(spans.min()), float(spans.max())
            self._white = _white_level(image, self._low, self._high)

    def region(self, region: Region, reduction: int = 1) -> np.ndarray:
        """H x W x 3 bytes of the image shrunk by `reduction`, each the mean of a square."""
        left, top, right, bottom = region
        width, height = self.image.size
        if region == (0, 0, width, height) and reduction == 1 and width * height <= _TILE_PIXELS:
            return np.asarray(self._rgb(self.image))
        pixels = np.empty((bottom - top, right - left, 3), np.uint8)
        for x0, y0, x1, y1 in _tiles(region, reduction):
            ends = min(x1 * reduction, width), min(y1 * reduction, height)
            tile = self._rgb(self._crop((x0 * reduction, y0 * reduction, *ends)))
            tile = tile.reduce(reduction) if reduction > 1 else tile
            pixels[y0 - top : y1 - top, x0 - left : x1 - left] = np.asarray(tile)
        return pixels

    def _crop(self, box: Region) -> Image.Image:
        return self.image if box == (0, 0, *self.image.size) else self.image.crop(box)

    def _rgb(self, tile: Image.Image) -> Image.Image:
        if self._is_deep:
            tile = self._deep_grey_to_bytes(tile)
        if tile.has_transparency_data:
            white = Image.new("RGBA", tile.size, BACKGROUND)
            tile = Image.alpha_composite(white, tile.convert("RGBA"))
        return tile if tile.mode == "RGB" else tile.convert("RGB")

    def _deep_grey_to_bytes(self, tile: Image.Image) -> Image.Image:
        """Scales what Pillow's `convert` would clip at 255."""
        values, low, high, white = _values(tile), self._low, self._high, self._white
        scaled = (values / white).clip(0, 1) if white else (values - low) / (high - low or 1)
        grey = Image.fromarray(np.rint(scaled * 255).astype(np.uint8))
        if isinstance(key := tile.info.get("transparency"), int):
            grey.putalpha(Image.fromarray((values != key).astype(np.uint8) * 255))
        return grey


def _tiles(region: Region, reduction: int) -> Iterator[Region]:
    left, top, right, bottom = region
    area = max(_TILE_PIXELS // reduction**2, 1)
    width = max(min(right - left, area), 1)
    height = area // width
    for y in range(top, bottom, height):
        for x in range(left, right, width):
            yield x, y, min(x + width, right), min(y + height, bottom)


def _values(tile: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(tile, np.float32), posinf=0, neginf=0)


def _white_level(image: Image.Image, low: float, high: float) -> int | None:
    """The least usual range that holds the values of a deep grey image, if any does."""
    if image.mode == "F":
        ranges, slack = [1, 255, 65535], 0.25  # resampling overshoots a little
    else:
        twelve_bit = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG) == (12,)
        is_32_bit = image.mode == "I" and image.format != "PPM"  # which says nothing of its range
        ranges, slack = [255, 65535] if is_32_bit else [4095 if twelve_bit else 65535], 0
    return next((n for n in ranges if low >= -slack * n and high <= n + slack * n), None)
