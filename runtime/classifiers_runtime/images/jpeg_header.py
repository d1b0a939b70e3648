"""Reads the size, the orientation and the kind of a JPEG file, without decoding it."""

import struct
from typing import NamedTuple

ORIENTATION_TAG = 0x0112
_START_OF_SCAN, _EXIF, _PROGRESSIVE = 0xDA, 0xE1, 0xC2
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive


class Header(NamedTuple):
    width: int
    height: int
    orientation: int
    plain: bool  # complete, and 8-bit grey or colour, so the fast decoders can take it
    uneven: int  # how much coarser the colour is along one axis than the other: 2 for 4:2:2
    buffered: int  # the bytes of coefficients that a JPEG with several scans needs at any scale


def read_header(data: bytes) -> Header | None:
    """Parses the markers up to the first scan. Returns None unless it is a well-formed JPEG."""
    if not data.startswith(b"\xff\xd8"):
        return None
    position, last, frame, orientation, progressive = 2, len(data) - 12, None, 0, False
    while position < last and data[position] == 0xFF:
        marker = data[position + 1]
        if marker == 0xFF:  # padding
            position += 1
            continue
        end = position + 2 + (data[position + 2] << 8 | data[position + 3])
        if marker in _HUFFMAN_FRAMES:
            frame = struct.unpack_from(">BHHBxB", data, position + 4)
            progressive = marker == _PROGRESSIVE
        elif marker == _EXIF and not orientation and data.startswith(b"Exif\0", position + 4):
            orientation = _exif_orientation(data[position + 10 : end])
        elif marker == _START_OF_SCAN and frame:
            bits, height, width, channels, factors = frame
            smaller, larger = sorted(divmod(factors, 16))
            # Decoding a crop may never reach the point where a file is truncated, so check here
            # that the end marker is present.
            is_complete = data.rfind(b"\xff\xd9", position) > 0
            plain = is_complete and bits == 8 and channels in (1, 3) and width > 0 and height > 0
            uneven = larger // (smaller or 1) or 1
            several_scans = progressive or data[position + 4] < channels
            buffered = 2 * channels * width * height if several_scans else 0
            return Header(width, height, orientation or 1, plain, uneven, buffered)
        position = end
    return None


def _exif_orientation(tiff: bytes) -> int:
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
