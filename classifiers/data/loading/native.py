"""Calls the C extension to read, decode, crop, resize and augment many images without the GIL.

This "native pass" handles ordinary JPEGs and raw pixels from files, shards and zip archives, with
the built-in transforms. Any image that it skips goes through `Transform.draw`, which gives the same
pixels, or reports what is wrong with the image.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable
from ctypes import c_double, c_int32, c_int64

import numpy as np

from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.images import inflate, jpeg, render
from classifiers.data.loading.sampler import Step
from classifiers.data.transforms import augment
from classifiers.data.transforms.geometry import EvalTransform, TrainTransform, Transform
from classifiers.runtime.images import general, memory
from classifiers.utils.sizes import shape_of

_CHOICES = len(augment.POLICY_OPERATIONS)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Settings(ctypes.Structure):
    """Mirrors the struct `Settings` in images/csrc/native.h."""

    _fields_ = (
        *_fields(c_int64, "training cubic oversampling pad squash resize_height resize_width"),
        *_fields(c_int64, "attempts shift"),
        *_fields(c_int32, "num_ops timm"),
        ("magnitude", c_int64),
        ("flip", c_double),
        *_fields(c_double * 2, "scale ratio log_ratio"),
        *_fields(c_double, "vertical_flip rotation color_jitter"),
        ("amounts", c_double * augment.BINS * _CHOICES),
        ("is_signed", c_int64 * _CHOICES),
        *_fields(c_int64, "allowance bytes_per_pixel max_pixels"),
        ("turbo", ctypes.c_void_p * 8),
        ("deflate", ctypes.c_void_p * 3),
    )


def native_pass(
    source: ImageSource, transform: Transform, step: Step, pixels: np.ndarray
) -> Callable[[range], Iterable[int]]:
    """Returns a function that fills a range of slots of `pixels` (N x 3 x h x w) in C.

    That function returns the slots that it could not fill, which the caller must load in Python.
    """
    settings = _settings(transform, *pixels.shape[2:]) if render.kernel else None
    if settings is None or (places := source.locate(step.indices)) is None:
        return lambda slots: slots
    seeds, done = np.array(step.seeds, np.uint64), bytearray(len(pixels))
    batch = (settings, places.base, places.names, places.table, seeds, pixels, done)

    def fill(slots: range) -> Iterable[int]:
        render.kernel.draw(*batch, slots.start, slots.step)
        if places.note_intact:
            places.note_intact(np.flatnonzero(done.copy()))  # other threads are still marking it
        complete = 0 not in done[slots.start :: slots.step]
        return () if complete else [slot for slot in slots if not done[slot]]

    return fill


def _settings(transform: Transform, height: int, width: int) -> _Settings | None:
    """Describes a transform for the C code. Returns None if the C code cannot reproduce it."""
    if transform.interpolation not in ("bilinear", "bicubic"):
        return None
    if {"crop", "augment", "window", "fitted", "draw"} & vars(transform).keys():
        return None
    settings = _Settings(
        cubic=transform.interpolation == "bicubic",
        oversampling=transform.oversampling,
        pad=transform.pad,
        allowance=memory.ALLOWANCE,
        bytes_per_pixel=memory.BYTES_PER_PIXEL,
        max_pixels=general.MAX_PIXELS,
        deflate=inflate.addresses(),
    )
    if turbo := jpeg.library():
        settings.turbo = turbo.addresses
    if type(transform) is EvalTransform:
        settings.squash, resize = transform.squash, shape_of(transform.resize)
        settings.resize_height, settings.resize_width = resize
        return settings if transform.pad or (resize[0] >= height and resize[1] >= width) else None
    if type(transform) is not TrainTransform:
        return None
    settings.training, settings.flip, settings.attempts = True, transform.flip, transform.attempts
    settings.scale, settings.ratio = transform.scale, transform.ratio
    settings.log_ratio = transform.log_ratio
    if transform.augments:
        settings.shift, settings.vertical_flip = transform.shift, transform.vertical_flip
        settings.rotation, settings.color_jitter = transform.rotation, transform.color_jitter
        if policy := transform.policy:
            if type(policy) not in (augment.Policy, augment.TimmPolicy):
                return None
            settings.num_ops = policy.num_ops
            settings.magnitude = -1 if policy.magnitude is None else policy.magnitude
            settings.timm = policy.name == "timm"
            if not settings.timm:
                settings.amounts, settings.is_signed = _choices(policy.name, height, width)
    return settings


@functools.lru_cache(64)
def _choices(policy: str, height: int, width: int) -> tuple[ctypes.Array, ctypes.Array]:
    _, amounts, signed = zip(*augment.choices(policy, height, width))
    return np.ctypeslib.as_ctypes(np.array(amounts)), (c_int64 * _CHOICES)(*signed)
