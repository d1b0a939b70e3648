"""Grouping images that show the same picture, in close to linear time and memory.

A perceptual hash proposes pairs, and their thumbnails decide.
"""

from collections.abc import Iterator

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SIDE = 16  # of the thumbnails
# Two thumbnails match if their RMS difference in brightness is within this share of their contrast
# plus one level. A quarter-size copy at JPEG quality 30 typically needs 0.02, and the nearest
# unrelated photographs 0.5. Colour, which JPEG treats worse, only has to be roughly the same.
_TOLERANCE, _COLOUR_TOLERANCE = 0.07, 12
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_TABLES, _NEIGHBOURS, _MAX_BITS_APART = 40, 12, 14
_CHUNK = 2048


def group_duplicates(thumbnails: np.ndarray, rows: np.ndarray) -> list[list[int]]:
    """Groups among `rows` of `thumbnails` (N x 3 x SIDE x SIDE, uint8), each of two or more."""
    if len(rows) < 2:
        return []
    codes = np.concatenate([_hash(thumbnails[part]) for part in _chunks(rows)])
    count = len(rows)
    components = np.arange(count)
    tried = np.zeros(8 * count + 1, np.int64)  # remembers most pairs, since the tables repeat them
    for first, second in _candidates(codes):
        pairs = first * count + second
        places = pairs % len(tried)
        is_open = (components[first] != components[second]) & (tried[places] != pairs)
        tried[places[is_open]] = pairs[is_open]
        first, second = first[is_open], second[is_open]
        parts = zip(_chunks(rows[first]), _chunks(rows[second]))
        matches = [_match(thumbnails[a], thumbnails[b]) for a, b in parts]
        if matches and (same := np.concatenate(matches)).any():
            ends = components[first[same]], components[second[same]]
            links = coo_array((same[same], ends), shape=(count, count))
            components = connected_components(links, directed=False)[1][components]
    groups: dict[int, list[int]] = {}
    for position in np.flatnonzero(np.bincount(components)[components] > 1):
        groups.setdefault(components[position], []).append(int(rows[position]))
    return list(groups.values())


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK)]


def _hash(thumbnails: np.ndarray) -> np.ndarray:
    """64 bits an image: the signs of its lowest frequencies. Next to nothing counts as negative,
    or the noise in a symmetric or blank picture would decide."""
    grey = thumbnails.mean(1, dtype=np.float32)
    low = dctn(grey, axes=(1, 2), norm="ortho")[:, :8, :8].reshape(-1, 64)
    return np.packbits(low > 2, axis=1).view(np.uint64)[:, 0]


def _candidates(codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The lower and higher positions of pairs that agree on some random subset of the bits, fewer
    than N at a time.

    The subsets grow with N and each image meets only a few neighbours, so the pairs grow as N does.
    """
    rng, count = np.random.default_rng(0), len(codes)
    by_code = np.argsort(codes, kind="stable")
    for table in range(_TABLES):
        bits = rng.choice(64, min(count.bit_length() + 3, 26), replace=False)
        mask = np.uint64(sum(1 << int(bit) for bit in bits))
        order = by_code[np.argsort(codes[by_code] & mask, kind="stable")]
        ordered = codes[order]
        for gap in range(1, min(_NEIGHBOURS + 1, count)):
            differing = ordered[:-gap] ^ ordered[gap:]
            shared = differing & mask == 0
            if table:  # equal codes are the same neighbours in every table
                shared &= differing != 0
            at = np.flatnonzero(shared)
            apart = np.unpackbits(differing[at].view(np.uint8)).reshape(-1, 64).sum(1, np.uint8)
            at = at[apart <= _MAX_BITS_APART]
            a, b = order[at], order[at + gap]
            yield np.minimum(a, b), np.maximum(a, b)


def _match(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    a, b = one.astype(np.float32), other.astype(np.float32)
    grey_a, grey_b = (np.einsum("c,nchw->nhw", _LUMA, pixels) for pixels in (a, b))
    contrast = np.minimum(grey_a.std((1, 2)), grey_b.std((1, 2)))
    same_shapes = np.sqrt(np.square(grey_a - grey_b).mean((1, 2))) <= _TOLERANCE * contrast + 1
    return same_shapes & (np.sqrt(np.square(a - b).mean((1, 2, 3))) <= _COLOUR_TOLERANCE)
