"""Confirms suspected duplicates by comparing them in detail.

Thumbnails cannot tell a copy from another picture of the same kind of object, such as a solar cell
with a crack and one without.
"""

import itertools
from collections.abc import Callable

import numpy as np
from scipy.ndimage import gaussian_filter, uniform_filter
from scipy.spatial import KDTree

from classifiers.audit.duplicates import LUMA
from classifiers.data.images import Crop, Picture
from classifiers.data.images.render import render

_SIDE = 256  # pictures are compared at up to this width and height
# The difference of two pictures is blurred, which evens out JPEG's artefacts. Each test is the
# blur in pixels, the grey levels that may remain at any place, and what is added to those for each
# level of local contrast. The first finds small, sharp marks, and the second faint, broad ones.
_TESTS = ((2.5, 4.0, 0.2), (4.0, 3.0, 0.05))
_FOR_NOISE = 2.0  # what is added for each level of the noise that resizing has left at a place
_NEIGHBOURS = 3  # how many of the most similar images each one is compared with, in a round
_DIMENSIONS, _SAMPLE = 12, 512  # of the principal components, and the images that they come from


def confirm_group(
    group: list[int],
    thumbnails: np.ndarray,
    digests: np.ndarray,
    sizes: np.ndarray,
    are_copies: Callable[[list[tuple[int, int]]], list[bool]],
) -> list[list[int]]:
    """Divides a group of suspected duplicates into the groups of two or more real ones.

    Identical files need no comparison. Any other image is compared only with those that have the
    most similar thumbnails, so the work is linear even if a whole dataset looks alike. Two groups
    are joined only if their largest images match, since a small copy may match different pictures.

    Args:
        group: the indices of the images, in rising order.
        thumbnails, digests, sizes: those of all images, by index.
        are_copies: says for each pair of indices whether `same_picture` holds.
    """
    identical: dict[int, list[int]] = {}
    for index in group:
        identical.setdefault(digests.item(index), []).append(index)
    parts = {files[0]: files for files in identical.values()}  # by their largest image
    compared: set[tuple[int, int]] = set()
    while pairs := sorted(_similar_pairs(sorted(parts), thumbnails) - compared):
        compared.update(pairs)
        matches = list(itertools.compress(pairs, are_copies(pairs)))
        if not matches:
            break
        matches.sort(key=lambda pair: np.ptp(thumbnails[list(pair)], axis=0).sum())
        for pair in matches:
            if all(index in parts for index in pair):
                smaller, larger = sorted(pair, key=lambda i: (sizes[i].prod(), len(parts[i])))
                parts[larger] += parts.pop(smaller)
    return [sorted(part) for part in parts.values() if len(part) > 1]


def _similar_pairs(indices: list[int], thumbnails: np.ndarray) -> set[tuple[int, int]]:
    """Pairs each image with its nearest neighbours, by the thumbnails' principal components."""
    if len(indices) <= _NEIGHBOURS + 1:
        return {(a, b) for a in indices for b in indices if a < b}

    def grey(part: list[int]) -> np.ndarray:
        return np.einsum("c,nchw->nhw", LUMA, thumbnails[part]).reshape(len(part), -1)

    sample = grey(indices[:: -(-len(indices) // _SAMPLE)])
    axes = np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][:_DIMENSIONS]
    starts = range(0, len(indices), _SAMPLE)
    points = np.concatenate([grey(indices[n : n + _SAMPLE]) @ axes.T for n in starts])
    # A tree cannot divide equal points, and would search all of them for each one.
    points = points + np.random.default_rng(0).normal(0, 0.01, points.shape)
    nearest = KDTree(points).query(points, _NEIGHBOURS + 1, eps=1)[1]
    pairs = ((a, indices[n]) for a, row in zip(indices, nearest.tolist()) for n in row)
    return {(min(a, b), max(a, b)) for a, b in pairs if a != b}


def detail_of(picture: Picture, smallest: tuple[int, int]) -> np.ndarray:
    """The picture's brightness, with no more detail than a copy of the size `smallest` has."""
    width, height = (min(side, _SIDE) for side in smallest)
    pixels = np.empty((3, height, width), np.uint8)
    render(picture, Crop((0, 0, *picture.size)), pixels)
    return np.einsum("c,chw->hw", LUMA, pixels)


def same_picture(one: np.ndarray, other: np.ndarray, resized: bool) -> bool:
    """Whether two results of `detail_of` differ nowhere by more than copying would explain.

    `resized` says that the files differ in size. Careless resizing leaves noise in fine textures.
    """
    difference = one - other
    difference -= difference.mean()
    contrast = np.minimum(_contrast(one), _contrast(other))
    noise = uniform_filter(np.abs(difference - gaussian_filter(difference, 1)), 15) * resized
    return all(
        np.all(
            np.abs(gaussian_filter(difference, blur))
            <= levels + for_contrast * contrast + _FOR_NOISE * noise
        )
        for blur, levels, for_contrast in _TESTS
    )


def _contrast(grey: np.ndarray) -> np.ndarray:
    """The standard deviation around each pixel."""
    variance = uniform_filter(grey * grey, 9) - uniform_filter(grey, 9) ** 2
    return np.sqrt(np.maximum(variance, 0))
