"""Finds groups of suspected duplicates, in close to linear time and memory.

A perceptual hash proposes candidate pairs, and their thumbnails are compared. `confirm.py` then
compares those that match in detail.
"""

from collections.abc import Iterator

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SIDE = 16  # the width and height of a thumbnail, in pixels
# Two thumbnails match if their RMS difference in brightness is at most this fraction of their
# contrast, plus one grey level. A quarter-size copy at JPEG quality 30 typically differs by 0.02,
# and the closest unrelated photographs by 0.5. JPEG distorts colour more, so it only has to match
# roughly.
_TOLERANCE, _COLOUR_TOLERANCE = 0.07, 12
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_TABLES, _NEIGHBOURS, _MAX_BITS_APART = 40, 12, 14
_CHUNK = 2048


def group_duplicates(thumbnails: np.ndarray, rows: np.ndarray) -> list[list[int]]:
    """Returns the groups of two or more matching images, as lists of row numbers.

    Args:
        thumbnails: an N x 3 x SIDE x SIDE uint8 array.
        rows: the rows of `thumbnails` to compare.
    """
    if len(rows) < 2:
        return []
    codes = np.concatenate([_hash(thumbnails[part]) for part in _chunks(rows)])
    count = len(rows)
    components = np.arange(count)
    # The hash tables propose many pairs repeatedly. This cache remembers most that were tried.
    tried = np.zeros(8 * count + 1, np.int64)
    for first, second in _candidates(codes):
        pairs = first * count + second
        slots = pairs % len(tried)
        is_untested = (components[first] != components[second]) & (tried[slots] != pairs)
        tried[slots[is_untested]] = pairs[is_untested]
        first, second = first[is_untested], second[is_untested]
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
    """Returns a 64-bit hash for each image, from the signs of its lowest DCT frequencies.

    Values near zero count as negative. Otherwise noise would decide the bits of a symmetric or
    blank image.
    """
    grey = thumbnails.mean(1, dtype=np.float32)
    low = dctn(grey, axes=(1, 2), norm="ortho")[:, :8, :8].reshape(-1, 64)
    return np.packbits(low > 2, axis=1).view(np.uint64)[:, 0]


def _candidates(codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of candidate pairs, whose hashes agree on a random subset of the bits.

    A batch is two arrays, with the lower and the higher position of fewer than N pairs. The subsets
    grow with N and each image is paired with only a few neighbours, so the total is linear in N.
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
            if table:  # equal hashes were already paired in the first table
                shared &= differing != 0
            at = np.flatnonzero(shared)
            apart = np.unpackbits(differing[at].view(np.uint8)).reshape(-1, 64).sum(1, np.uint8)
            at = at[apart <= _MAX_BITS_APART]
            a, b = order[at], order[at + gap]
            yield np.minimum(a, b), np.maximum(a, b)


def _match(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns a mask of the pairs of thumbnails that show the same picture."""
    a, b = one.astype(np.float32), other.astype(np.float32)
    grey_a, grey_b = (np.einsum("c,nchw->nhw", LUMA, pixels) for pixels in (a, b))
    contrast = np.minimum(grey_a.std((1, 2)), grey_b.std((1, 2)))
    same_shapes = np.sqrt(np.square(grey_a - grey_b).mean((1, 2))) <= _TOLERANCE * contrast + 1
    return same_shapes & (np.sqrt(np.square(a - b).mean((1, 2, 3))) <= _COLOUR_TOLERANCE)
