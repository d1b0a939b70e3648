"""Finds files that lie in several class folders, and makes each one image with several labels."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import islice

from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.evidence import SharedImages

Labelled = Mapping[tuple[str, ...], list[str]]  # the images of one split, by their labels
_Copies = list[tuple[str, tuple[str, ...]]]  # each with its labels
_MANY, _MANY_SHARE = 10, 0.05  # fewer shared images are mistakes, which `check` lists
_MAX_CLASSES = 100  # that are searched for them without being asked
_SAMPLE = 20


def join_copies(builder: ScanBuilder, labelled: Labelled) -> Labelled:
    """Files with the same bytes and different labels become one image, under the first name."""
    images = [(name, labels) for labels, names in labelled.items() for name in names]
    joined, dropped = {}, set()
    for copies in _identical(builder, images):
        first, *others = sorted(name for name, _ in copies)
        joined[first] = tuple(sorted({label for _, labels in copies for label in labels}))
        dropped.update(others)
        for name, _ in copies:
            builder.watch(os.path.join(builder.base, name))
    if not joined:
        return labelled
    result = defaultdict(list)
    for name, labels in sorted(images):
        if name not in dropped:
            result[joined.get(name, labels)].append(name)
    return result


def shared_images(builder: ScanBuilder, labelled: Labelled) -> Iterator[SharedImages]:
    """Looks for many copies of the same name. Only a sample of the files is opened."""
    if len(labelled) > _MAX_CLASSES:
        return
    file_names = [name.rpartition("/")[2] for names in labelled.values() for name in names]
    if len(file_names) - len(set(file_names)) < _MANY:
        return
    by_name = defaultdict(list)
    for labels, names in labelled.items():
        for name in names:
            by_name[name.rpartition("/")[2]].append((name, labels))
    shared = [files for files in by_name.values() if len({labels for _, labels in files}) > 1]
    many = max(_MANY, _MANY_SHARE * len(by_name))
    if not many <= len(shared) < 0.9 * len(by_name):  # or each class counts its images from 0
        return
    sample = shared[:: len(shared) // _SAMPLE + 1]
    confirmed = [copies for files in sample for copies in islice(_identical(builder, files), 1)]
    if len(shared) * len(confirmed) >= many * len(sample):
        example = tuple(name for name, _ in confirmed[0][:2])
        yield SharedImages(example, choices=({"multi_label": True}, {"multi_label": False}))


def _identical(builder: ScanBuilder, images: _Copies) -> Iterator[_Copies]:
    def digest(path: str) -> bytes:
        return hashlib.sha256(builder.storage.read(path)).digest()

    for same_size in _alike(builder.base, images, builder.storage.file_size):
        yield from _alike(builder.base, same_size, digest)


def _alike(base: str, images: _Copies, key: Callable[[str], Hashable]) -> Iterator[_Copies]:
    """The sets of images with one `key` and several labels. An empty file is like no other."""
    sets = defaultdict(list)
    for name, labels in images:
        with contextlib.suppress(OSError):  # it will be reported as unreadable
            if value := key(os.path.join(base, name)):
                sets[value].append((name, labels))
    return (files for files in sets.values() if len({labels for _, labels in files}) > 1)
